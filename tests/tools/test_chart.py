import json
from pathlib import Path

import pytest

from ckiree.tools.bench.chart import figure_of

RESULTS = {
    "device": "a GPU",
    "cases": [
        {"family": "conv_fwd", "valid": True, "ratio": 8.0},
        {"family": "conv_fwd", "valid": True, "ratio": 0.5},
        {"family": "conv_fwd", "valid": False, "ratio": 99.0},
        {"family": "reduce", "valid": True, "ratio": 1.5},
        {"family": "reduce", "valid": True},
    ],
}


def test_the_chart_has_the_right_cases_and_their_means():
    (axes,) = figure_of(RESULTS).axes
    assert [dots.get_offsets()[:, 0].round(6).tolist() for dots in axes.collections] == [[0.5, 8], [1.5], [2, 1.5]]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["conv_fwd (2)", "reduce (1)"]
    assert (axes.get_xscale(), list(axes.lines[0].get_xdata())) == ("log", [1, 1])


def test_saved_results_are_drawn(ckiree):
    Path("results.json").write_text(json.dumps(RESULTS))
    ckiree("bench --from results.json --chart chart.svg")
    assert "Speed-up on a GPU" in Path("chart.svg").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--from other.json --chart chart.svg", "ckiree bench --json"),
        ("--chart chart.txt", "must end in"),
        ("--chart chart.svg --no-peers", "needs the peers"),
        ("--from other.json", "--from takes --chart"),
    ],
)
def test_a_chart_that_cannot_be_drawn(ckiree, line, words):
    Path("other.json").write_text("[1]")
    assert words in ckiree(f"bench {line}", status=2)
