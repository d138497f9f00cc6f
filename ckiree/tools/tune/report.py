"""Tunes cases in turn, and reports each as it ends."""

import contextlib
import itertools
import json
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from ckiree import tuning
from ckiree.errors import CkireeError
from ckiree.lowering.targets import find_target
from ckiree.runtime.files import write_atomically
from ckiree.tools.bench.cases import Case, Settings
from ckiree.tools.bench.workers import worker_for
from ckiree.tools.tune.compilers import Compilers
from ckiree.tools.tune.search import Limits, Search

_HEADER = f"{'case':38} {'untuned us':>10} {'tuned us':>10} {'gain':>6} {'tried':>6} {'failed':>6} {'s':>4}  schedules"
_CASES_AHEAD = 2


def tune_cases(
    cases: list[Case], settings: Settings, limits: Limits, say: Callable[[str], None], json_path: str | None = None
) -> bool:
    """Whether every case was tuned."""
    records: list[dict[str, Any]] = []

    def save(device: str | None = None) -> None:
        if json_path:
            write_atomically(
                json_path,
                json.dumps({"device": device, "target": settings.target, "cases": records}, indent=1).encode(),
            )

    tuning.require_writable()
    save()
    target = find_target(settings.target)
    trials = f"ckiree.tools.tune.{'cpu' if target.is_cpu else 'gpu'}_trials"
    with (
        contextlib.closing(worker_for(trials, settings)) as judge,
        contextlib.closing(Compilers(settings)) as compilers,
    ):
        searches = deque(Search(case.problem, target, limits, compilers, judge) for case in cases)
        searches[0].compile_ahead()
        device = judge.started()
        say(f"{device}; winners go to {tuning.path()}\n{_HEADER}")
        for number, case in enumerate(cases, 1):
            # While a GPU runs one case, the CPU is free to compile for the next.
            for coming in itertools.islice(searches, 0 if target.is_cpu else 1 + _CASES_AHEAD):
                coming.compile_ahead()
            search, failure = searches.popleft(), {}
            title = f"{number}/{len(cases)} {case.label}"
            try:
                with tqdm(desc=title, total=limits.candidates, unit="schedule", leave=False, disable=None) as bar:
                    search.run(bar.update)
            except CkireeError as error:
                failure = {"failure": str(error)}
            finally:
                problem = tuning.subject(case.problem).to_dict()
                records.append(
                    {"family": case.family, "name": case.name, "problem": problem} | failure | search.record()
                )
                save(device)
                say("\n".join(_lines(case.label, records[-1])))
    if len(gains := [record["untuned_us"] / record["us"] for record in records if "us" in record]) > 1:
        mean = statistics.geometric_mean(gains)
        say(f"Gain over {len(gains)} cases: geometric mean {mean:.3f}x, most {max(gains):.2f}x")
    return not any("failure" in record for record in records)


def _lines(label: str, record: dict[str, Any]) -> list[str]:
    if "failure" in record or "us" not in record:
        return [f"{label:38} FAILED: {record.get('failure', 'stopped before any time was taken')}"]
    failed = [each for each in record["candidates"] if each["failure"]]
    times = f"{record['untuned_us']:10.1f} {record['us']:10.1f} {record['untuned_us'] / record['us']:6.2f}"
    counts = f"{len(record['candidates']):6} {len(failed):6} {record['seconds']:4.0f}"
    causes = dict.fromkeys(f"    {_names(each)}: {each['failure']}" for each in failed)
    return [f"{label:38} {times} {counts}  {_names(record)}", *causes]


def _names(record: dict[str, Any]) -> str:
    return " + ".join(each["schedule"] for each in record["schedules"]) or "unknown"
