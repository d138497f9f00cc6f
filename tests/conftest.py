import hashlib
import math
import os
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

from ckiree import functions
from ckiree.runtime.caller import Caller
from ckiree.runtime.devices import best_target

ROOT = Path(__file__).parents[1]


def _outside_their_samples(items):
    """A test marked `sampled(n)` runs one in n of its cases that need no GPU, and always the same ones."""
    cases = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            cases[item.function, marker.args[0]].append(item)
    for (_, share), found in cases.items():
        found.sort(key=lambda item: hashlib.sha256(item.name.encode()).digest())
        yield from found[math.ceil(len(found) / share) :]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.option.keyword and "CKIREE_TEST_EFFORT" not in os.environ:
        left_out = set(_outside_their_samples(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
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
