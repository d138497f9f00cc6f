import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

import ckiree as ck
from ckiree import tuning
from ckiree.lowering.targets import find_target
from ckiree.tools.bench.cases import Settings
from ckiree.tools.bench.workers import Measurer
from ckiree.tools.tune.compilers import Candidate
from ckiree.tools.tune.search import Limits, Search

CPU, PROBLEM = Settings(target="cpu"), ck.Reduce(x=(6, 50), axis=1, op="max", return_indices=True)


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tuning.json"))


class Script:
    """Compilers and a measurer. Each candidate is its time, or the way in which it fails."""

    size = 4

    def __init__(self, fates):
        self.fates = fates

    def candidates(self, problem, most, seconds):
        return [Candidate([{"schedule": fate}], 1.0) for fate in self.fates]

    def compile(self, problem, candidates, seconds):
        for each in candidates:
            each.binary = each.schedules[0]["schedule"]
            each.failure = "no code" if each.binary == "uncompiled" else None

    def call(self, function, problem, settings, *binaries, timeout):
        if function.endswith("times"):
            return binaries[0]
        if error := {"hangs": ck.DeviceError("no result"), "interrupted": KeyboardInterrupt()}.get(binaries[1]):
            raise error
        return {"wrong": 3.0, "nan": float("nan")}.get(binaries[1], 0.5)


def search(*fates):
    script = Script(fates)
    found = Search(PROBLEM, CPU, Limits(seconds=1e6, candidates=99), script, script)
    with contextlib.suppress(KeyboardInterrupt):
        found.run(lambda: None)
    return found.record(), tuning.schedules_for(PROBLEM, find_target("cpu"))


def test_the_fastest_right_candidate_wins_and_outlives_a_shorter_search():
    record, stored = search(10, "wrong", 9, "hangs", "uncompiled", 7, "nan", 8, 7.5)
    assert (record["untuned_us"], record["us"], stored) == (10, 7, [{"schedule": 7}])
    failures = [each["failure"][:10] for each in record["candidates"] if each["failure"]]
    assert failures == ["wrong by 3", "no result", "no code", "wrong by n"]
    assert search(10, 9)[1] == [{"schedule": 7}]
    assert search(7.1, 9)[1] is None


def test_an_interruption_keeps_the_finished_rounds():
    assert search(10, 9, 8, 11, 5, "interrupted")[1] == [{"schedule": 8}]


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    "problem",
    [PROBLEM, ck.GroupedGemm(a=[(9, 16)] * 2, b=[(16, 32)] * 2, bias=[(32,)] * 2, beta=1, dtype="int8")],
    ids=["argmax", "int8 list"],
)
def test_the_check_tells_a_wrong_kernel(problem):
    from ckiree.tools.tune import trials

    right, wrong = (ck.compile(replace(problem, alpha=alpha)).binary for alpha in (1, 2))
    assert trials.error(problem, CPU, right, right) == 0
    assert trials.error(problem, CPU, right, wrong) > 1


@pytest.mark.usefixtures("torch")
def test_the_measurer_outlives_a_hang():
    with contextlib.closing(Measurer(CPU, 60)) as measurer:
        with pytest.raises(ck.DeviceError, match="no result in 0.1 s"):
            measurer.call("time:sleep", 600, timeout=0.1)
        assert measurer.call("operator:add", 2, 3, timeout=60) == 5


@pytest.mark.usefixtures("torch")
def test_a_commands_file_is_tuned(ckiree):
    Path("log").write_text("# a layer\nMIOpenDriver convfp16 -n 2 -c 8 -H 6 -W 6 -k 8 -F 1\n")
    assert "conv_fwd/line_2" in ckiree("tune --commands-file log --candidates 2 --seconds 600 --json all.json")
    (case,) = json.loads(Path("all.json").read_text())["cases"]
    assert [each["failure"] for each in case["candidates"]] == [None, None]
    assert case["untuned_us"] == case["candidates"][0]["us"] >= case["us"] > 0


@pytest.mark.parametrize(
    ("line", "words"),
    [("", "give one of"), ("conv", "nor an OP"), ("w.json --batch 2", "does not apply"), ("w.json", "cannot read")],
)
def test_bad_arguments(ckiree, line, words):
    assert words in ckiree(f"tune {line}", status=2)


def test_a_damaged_file_stops_the_search_before_it_starts(ckiree):
    tuning.path().write_text("[")
    assert "is damaged" in ckiree("tune reduce", status=1)
