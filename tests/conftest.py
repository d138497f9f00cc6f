import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ckiree import functions
from ckiree.runtime.caller import Caller
from ckiree.runtime.devices import best_target

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    target = best_target()
    for item in items:
        if item.get_closest_marker("gpu") and target == "cpu":
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        elif item.get_closest_marker("nvidia") and not target.startswith("sm_"):
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CKIREE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CKIREE_TUNING_FILE", str(tmp_path_factory.mktemp("tuning") / "tuning.json"))
        yield


@pytest.fixture
def no_earlier_calls():
    """The public functions choose their kernels anew."""
    callers = [each for each in vars(functions).values() if isinstance(each, Caller)]
    for caller in callers:
        caller.forget()
    yield
    for caller in callers:
        caller.forget()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def python():
    """Runs a script in a new interpreter, which must end cleanly and silently, and returns what it printed."""

    def run(script):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
