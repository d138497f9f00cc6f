import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ckiree as ck
from ckiree import compilation, tuning
from ckiree.lowering.module import driver
from ckiree.lowering.planning import alternatives, choice
from ckiree.lowering.targets import find_target
from ckiree.ops import problem_from_dict
from ckiree.ops.gemm.classes import representative
from ckiree.runtime import devices

CPU = find_target("cpu")
GEMM = ck.GroupedGemm(a=[(40, 24)], b=[(24, 16)], dtype="f32")
TUNED_TILE = ck.Tile(m_per_block=48, n_per_block=64, k_per_block=256)  # One of those that the tuner tries.


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch, no_earlier_calls):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "new" / "tuning.json"))
    compilation._compiled.cache_clear()
    yield tuning.path()
    compilation._compiled.cache_clear()


def schedules_of(problem, tile=None):
    return compilation.lowered(problem, tile, CPU).manifest.schedules


def test_calls_use_the_stored_schedule_though_the_cache_has_another():
    problem = representative(GEMM)
    (untuned,) = ck.compile(problem).manifest.schedules
    (tuned,) = schedules_of(problem, TUNED_TILE)
    tuning.store(GEMM, CPU, {"schedules": [tuned]})
    compilation._compiled.cache_clear()
    a, b = np.arange(40 * 24, dtype="f4").reshape(40, 24), np.ones((24, 16), "f4")
    np.testing.assert_array_equal(ck.grouped_gemm([a], [b])[0], a @ b)
    assert ck.compile(problem).manifest.schedules == [tuned] != [untuned]
    assert compilation._compiled.cache_info().misses == 1
    assert schedules_of(problem, ck.Tile(n_per_block=64))[0]["rows"] != tuned["rows"]
    tuning.store(GEMM, CPU, None)
    assert schedules_of(problem) == [untuned]


def test_a_stale_entry_or_another_device_leaves_the_choice_to_the_cost_model(file):
    (untuned,) = schedules_of(GEMM)
    tuning.store(GEMM, CPU, {"schedules": [untuned | {"rows": 47}]})
    assert schedules_of(GEMM) == [untuned]
    tuning.store(GEMM, CPU, {"schedules": schedules_of(GEMM, TUNED_TILE)})
    file.write_text(file.read_text().replace("cores", "other cores"))
    assert schedules_of(GEMM) == [untuned]


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"version": 2}', "has version 2"), ('{"vers', "is damaged"), ('{"version": 1, "devices": [3]}', "is damaged")],
)
def test_an_unusable_file_is_left_alone(file, text, words):
    untuned = schedules_of(GEMM)
    file.parent.mkdir()
    file.write_text(text)
    with pytest.warns(UserWarning, match=words):
        assert schedules_of(GEMM) == untuned
    with pytest.raises(ck.CkireeError, match=words):
        tuning.store(GEMM, CPU, {"schedules": []})
    assert file.read_text() == text


def test_writers_keep_each_others_entries():
    problems = [ck.Reduce(x=(size,)) for size in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: tuning.store(each, CPU, {"schedules": [{"size": each.length}]}), problems))
    assert [tuning.schedules_for(each, CPU)[0]["size"] for each in problems] == list(range(1, 13))


@pytest.mark.parametrize(
    ("problem", "families"),
    [
        (ck.Conv(direction="fwd", x=(8, 14, 14, 256), w=(256, 3, 3, 8), groups=32), {"TiledGemm", "Direct"}),
        (ck.GroupedGemm(a=(4096, 512), b=(8, 512, 512), offsets=(8,)), {"TiledGemm", "HopperGemm"}),
        (ck.Reduce(x=(512, 4096), axis=1), {"GpuReduce"}),
    ],
)
def test_alternatives_cover_the_families_and_are_found_by_their_records(problem, families):
    def choose(spec, target):
        plans = list(itertools.islice(alternatives.alternatives(spec, target), 24))
        assert plans[0].records == choice.plan_for(spec, target).records
        assert len({plan.schedules for plan in plans}) == 24
        assert families <= {record["schedule"] for plan in plans for record in plan.records}
        found = alternatives.plan_with(json.loads(json.dumps(plans[-1].records)), spec, target)
        assert found.schedules == plans[-1].schedules
        return found

    assert driver.lower(compilation.linalg(problem), find_target("h100"), choose=choose).manifest.schedules


def test_every_entry_of_a_released_file_still_gives_its_schedules(monkeypatch):
    stored = Path(__file__).parent / "data" / "tuning_1.json"
    monkeypatch.setenv(tuning.VARIABLE, str(stored))
    monkeypatch.setattr(devices, "best_target", lambda: "sm_90a")
    monkeypatch.setattr(devices, "model", lambda driver: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(devices, "processors", lambda kind, target: 114)  # They were tuned for 132.
    (entries,) = json.loads(stored.read_text())["devices"].values()
    for entry in entries.values():
        schedules = compilation.lowered(
            problem_from_dict(entry["problem"]), None, find_target("h100")
        ).manifest.schedules
        assert json.loads(json.dumps(schedules)) == [
            each for each in entry["schedules"] if "specialization" not in each
        ]
