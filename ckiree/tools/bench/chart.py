"""A benchmark's ratios as a picture."""

import io
import math
import statistics
from pathlib import Path
from typing import Any

from ckiree.errors import INSTALL_ADVICE, ArgumentError, CkireeError
from ckiree.runtime.files import write_atomically

try:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise CkireeError(f"a chart needs {error.name}: {INSTALL_ADVICE}") from None

_FORMATS = ("svg", "png", "pdf")
_FASTER, _SLOWER, _INK = "#2166ac", "#d6604d", "#222222"
_LANES = 5  # Neighbouring ratios are drawn at different heights, so that they do not hide each other.


def format_of(path: str) -> str:
    if (suffix := Path(path).suffix[1:].lower()) not in _FORMATS:
        raise ArgumentError(f"the chart {path} must end in one of .{', .'.join(_FORMATS)}")
    return suffix


def draw(results: Any, path: str) -> None:
    """`results` is what `ckiree bench --json` writes."""
    picture = io.BytesIO()
    with rc_context({"svg.hashsalt": "ckiree"}):  # With no date either, the same results give the same SVG.
        metadata = {"Date": None} if format_of(path) == "svg" else None
        figure_of(results).savefig(picture, format=format_of(path), dpi=150, metadata=metadata)
    write_atomically(path, picture.getvalue())


def figure_of(results: Any) -> Figure:
    families = _ratios(results)
    figure = Figure(figsize=(9, 1.4 + 0.5 * len(families)), layout="constrained")
    axes = figure.subplots()
    means = [statistics.geometric_mean(ratios) for ratios in families.values()]
    for row, ratios in enumerate(families.values()):
        heights = [row + 0.12 * ((2 * number + 2) % _LANES - 2) for number in range(len(ratios))]
        colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.scatter(ratios, heights, s=26, c=colours, alpha=0.8, linewidths=0, zorder=3)
    rows = range(len(families))
    axes.scatter(means, rows, s=520, marker="|", c=_INK, linewidths=2, zorder=4)
    axes.axvline(1, color=_INK, linewidth=1)

    powers = [0, *(math.log2(ratio) for ratios in families.values() for ratio in ratios)]
    ticks = [2.0**power for power in range(math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1) + 1)]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlabel("Fastest peer's time over ours. A dot is a case; a bar is the geometric mean.")
    axes.set_yticks(rows, [f"{family} ({len(ratios)})" for family, ratios in families.items()])
    axes.set_ylim(len(families) - 0.5, -0.5)
    beside = axes.secondary_yaxis("right")
    beside.set_ticks(rows, [f"{mean:.2f}×" for mean in means], fontweight="bold")
    for each in (axes, beside):
        each.tick_params(length=0, pad=6)
        each.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dddddd")
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color="#f4f4f4", zorder=0)
    axes.set_title(f"Speed-up on {results['device']}", loc="left", parse_math=False)
    return figure


def _ratios(results: Any) -> dict[str, list[float]]:
    """Of the cases that were right and had a peer, from the least."""
    families: dict[str, list[float]] = {}
    try:
        for case in results["cases"]:
            if results["device"] and case["valid"] and 0 < case.get("ratio", 0) < math.inf:
                families.setdefault(case["family"], []).append(case["ratio"])
    except (KeyError, TypeError):
        raise ArgumentError("the results to draw must be a file that `ckiree bench --json` wrote") from None
    if not families:
        raise ArgumentError("no case has a right result and a peer's time, so there is no ratio to draw")
    return {family: sorted(ratios) for family, ratios in families.items()}
