"""Runs a benchmark, and reports each case as it ends."""

import contextlib
import itertools
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ckiree.errors import DeviceError
from ckiree.runtime.files import write_atomically
from ckiree.tools.bench.cases import Case, Settings
from ckiree.tools.bench.workers import MEASURE, compile_all, worker_for

Record = dict[str, Any]
_HEADER = f"{'case':38} {'us':>9} {'wall':>9} {'host':>6} {'floor':>8} {'share':>5} {'ratio':>6}  peers, us"
_COLUMNS = {
    "us": "9.1f",
    "wall_us": "9.1f",
    "host_us": "6.1f",
    "floor_us": "8.1f",
    "share_of_floor": "5.0%",
    "ratio": "6.2f",
}


def benchmark(
    cases: list[Case],
    settings: Settings,
    say: Callable[[str], None],
    *,
    json_path: str | None = None,
    timeout: float = 120,
    verbose: bool = False,
) -> Record:
    """The results, as the JSON file has them. It is rewritten after each case, so an interrupted run keeps it."""
    records: list[Record] = []

    def save(device: str | None = None) -> Record:
        data = {"device": device, "settings": asdict(settings), "cases": records, "families": _families(records)}
        if json_path:
            write_atomically(json_path, json.dumps(data, indent=1).encode())
        return data

    results = save()
    with contextlib.closing(worker_for(MEASURE, settings)) as measurer:
        say(f"Compiling {len(cases)} cases for {settings.target}")
        if scaled := sum(bool(case.scaled_to) for case in cases):
            say(f"{scaled} of them are scaled down to fit a CPU; --verbose shows how, and --full-size prevents it")
        failures = compile_all(cases, settings)
        device = measurer.started()
        say(
            f"{device}; {'wall' if settings.target == 'cpu' else 'device'} time; ratio = fastest peer / ours\n{_HEADER}"
        )
        for case, failure in zip(cases, failures):
            record: Record = {"family": case.family, "name": case.name, "valid": False}
            record |= {"scaled_to": case.scaled_to} if case.scaled_to else {}
            try:
                record |= {"failure": failure} if failure else measurer.call("measure", case, settings, timeout=timeout)
            except DeviceError as error:
                record["failure"] = str(error)
            records.append(record)
            say("\n".join([_line(record), *(_details(record) if verbose else [])]))
            results = save(device)
    for family, summary in _families(records).items():
        figures = [f"{summary['valid']} of {summary['cases']} right"]
        if "ratio" in summary:
            figures.append("geometric mean {ratio:.2f}x, median {median:.2f}x, least {least:.2f}x".format_map(summary))
        figures += [f"{summary['share_of_floor']:.0%} of the floor's speed"] if "share_of_floor" in summary else []
        say(f"{family}: {'; '.join(figures)}")
    return results


def _line(record: Record) -> str:
    label = f"{record['family']}/{record['name']}"
    if "failure" in record:
        return f"{label:38} FAILED: {record['failure']}"
    cells = [format(record[key], spec) if key in record else "-".rjust(int(spec[0])) for key, spec in _COLUMNS.items()]
    notes = [f"{name} {time:.1f}" for name, time in record["peers_us"].items()]
    notes += [f"{name} failed ({cause[:80]})" for name, cause in record["peer_failures"].items()]
    if not record["valid"]:
        notes.append(f"WRONG by {record['error']:.3g} times the tolerance" if record["error"] else "WRONG")
    return f"{label:38} {' '.join(cells)}  {', '.join(notes)}".rstrip()


def _details(record: Record) -> list[str]:
    kernels = [f"    {time:9.1f}  {name[:80]}" for name, time in record.get("kernels_us", [])]
    scaled = [f"    scaled to {_fields(record['scaled_to'])}"] if "scaled_to" in record else []
    return scaled + kernels + [f"    {_fields(each)}" for each in record.get("schedules", [])]


def _fields(record: Record) -> str:
    return " ".join(f"{key}={value}" for key, value in record.items())


def _families(records: list[Record]) -> dict[str, Record]:
    """Each family's figures, over the cases that were right."""
    families = {}
    for family, group in itertools.groupby(records, key=lambda record: record["family"]):
        members = list(group)
        valid = [record for record in members if record["valid"]]
        summary: Record = {"cases": len(members), "valid": len(valid)}
        if ratios := [record["ratio"] for record in valid if "ratio" in record]:
            summary |= {
                "ratio": statistics.geometric_mean(ratios),
                "median": statistics.median(ratios),
                "least": min(ratios),
            }
        if shares := [record["share_of_floor"] for record in valid if "share_of_floor" in record]:
            summary["share_of_floor"] = statistics.geometric_mean(shares)
        families[family] = summary
    return families
