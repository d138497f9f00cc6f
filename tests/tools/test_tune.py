import contextlib
import itertools
import json
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

import ckiree as ck
from ckiree import compilation, tuning
from ckiree.lowering.planning.alternatives import alternatives
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.targets import find_target
from ckiree.runtime.devices import best_target
from ckiree.tools.bench.cases import Settings
from ckiree.tools.bench.workers import worker_for
from ckiree.tools.tune import compilers
from ckiree.tools.tune.compilers import Candidate, SearchSpace
from ckiree.tools.tune.search import Limits, Search
from tests.lowering.running import spec_of

CPU, PROBLEM = Settings(target="cpu"), ck.Reduce(x=(6, 50), axis=1, op="max", return_indices=True)


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tuning.json"))


class Script:
    """Compilers and a judge. Each candidate is its time, or the way in which it fails."""

    size = 4

    def __init__(self, fates):
        self.fates = fates

    def submit(self, space, number, seconds):
        earlier = [each["schedule"] for each in json.loads(space.earlier) or []]
        fates, job = list(dict.fromkeys([self.fates[0], *earlier, *self.fates])), Future()
        fate = fates[number] if number < len(fates) else None
        job.set_result(fate and Candidate([{"schedule": fate}], 1.0, fate, None, {"uncompiled": "no code"}.get(fate)))
        return job

    def call(self, function, problem, binaries=None, *, timeout):
        if function != "check":
            return binaries
        if error := {"hangs": ck.DeviceError("no result"), "interrupted": KeyboardInterrupt()}.get(binaries):
            raise error
        return {"wrong": "wrong by 3"}.get(binaries)


def search(*fates):
    script = Script(fates)
    found = Search(PROBLEM, find_target("cpu"), Limits(seconds=1e6, candidates=99), script, script)
    with contextlib.suppress(KeyboardInterrupt):
        found.run(lambda: None)
    return found.record(), tuning.schedules_for(PROBLEM, find_target("cpu"))


def test_the_fastest_right_candidate_wins_and_outlives_a_shorter_search():
    record, stored = search(10, "wrong", 9, "hangs", "uncompiled", 7, 8, 7.5)
    assert (record["untuned_us"], record["us"], stored) == (10, 7, [{"schedule": 7}])
    failures = [each["failure"][:10] for each in record["candidates"] if each["failure"]]
    assert failures == ["wrong by 3", "no result", "no code"]
    assert search(10, 9)[1] == [{"schedule": 7}]
    assert search(7.1, 9)[1] is None


def test_an_interruption_keeps_the_finished_rounds():
    assert search(10, 9, 8, 11, 5, "interrupted")[1] == [{"schedule": 8}]


def test_a_wrong_untuned_kernel_is_reported():
    with pytest.raises(ck.CkireeError, match="the untuned kernel failed: wrong by 3"):
        search("wrong", 9)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "problem",
    [PROBLEM, ck.GroupedGemm(a=[(9, 16)] * 2, b=[(16, 32)] * 2, bias=[(32,)] * 2, beta=1, dtype="int8")],
    ids=["argmax", "int8 list"],
)
def test_the_check_tells_a_wrong_kernel(problem, device):
    trials, target = pytest.importorskip(f"ckiree.tools.tune.{device}_trials"), "cpu" if device == "cpu" else "cuda"
    right, wrong = (ck.compile(replace(problem, alpha=alpha), target=target).binary for alpha in (1, 2))
    assert trials.check(problem, right) is None
    assert "wrong" in trials.check(problem, wrong)


def test_a_numbered_candidate_is_the_kernel_that_its_schedules_give():
    problem, target = ck.GroupedGemm(a=(512, 64), b=(4, 64, 128), offsets=(4,), activation="gelu"), find_target("cpu")
    third = compilers.listed(SearchSpace(problem, target, "null"), 2).schedules
    space = SearchSpace(problem, target, json.dumps(third))
    assert compilers.listed(space, 1).schedules == third != compilers.listed(space, 2).schedules
    assert compilers.compiled(space, 1) == compilation.build(problem, None, target, third)


def test_a_worker_outlives_a_hang_and_a_crash(tmp_path, monkeypatch):
    (tmp_path / "fates.py").write_text("from os import _exit\nfrom time import sleep\nstart = text = str")
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(worker_for("fates", CPU)) as worker:
        with pytest.raises(ck.DeviceError, match="no result in 0.1 s"):
            worker.call("sleep", 600, timeout=0.1)
        with pytest.raises(ck.DeviceError, match="terminated abruptly"):
            worker.call("_exit", 1, timeout=60)
        assert worker.call("text", 5, timeout=60) == "5"


def test_a_commands_file_is_tuned_without_pytorch_on_the_cpu(ckiree, tmp_path, monkeypatch):
    if best_target() == "cpu":
        (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
        monkeypatch.syspath_prepend(tmp_path)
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


def test_refit_finds_the_constants_behind_some_times(ckiree):
    truth = {record: dict(fields) for record, fields in FITTED.values.items()}
    truth["ReduceCosts"]["memory_speed"] /= 2
    cases, target = [], find_target("h100")
    for rows in (64, 4096, 1 << 17):
        problem = ck.Reduce(x=(rows, 2048), axis=1)
        plans = itertools.islice(alternatives(spec_of(problem), target), 12)
        times = [{"schedules": plan.records, "us": plan.estimate(Costs(truth))} for plan in plans]
        cases.append({"problem": problem.to_dict(), "candidates": times})
    Path("times.json").write_text(json.dumps({"target": "sm_90a", "cases": cases}))
    assert "Mean error over 36 times" in ckiree("refit times.json -o fitted.json")
    fitted = json.loads(Path("fitted.json").read_text())
    assert fitted["ReduceCosts"]["memory_speed"] == pytest.approx(truth["ReduceCosts"]["memory_speed"], rel=0.05)
    assert fitted["TiledCosts"] == FITTED.values["TiledCosts"]
    assert "was not written by" in ckiree("refit fitted.json", status=2)
