"""Damaged copies of good input. A parser must take each, or refuse it with one of our errors, and must not hang."""

import contextlib
import copy
import json
import random
import re
import signal
import warnings
from pathlib import Path
from unittest import mock

import click
import pytest

import ckiree as ck
from ckiree import compilation, tuning
from ckiree.builder import Description
from ckiree.lowering.targets import find_target
from ckiree.tools import examples, running
from ckiree.tools.bench import cases
from ckiree.tools.cli import cli
from ckiree.tools.miopen import grammar, problems
from ckiree.tools.reading import read_json, read_tile, read_tile_fields
from tests.conftest import ROOT
from tests.lowering.drawing import EFFORT
from tests.tools.test_tile_text import GEMM, TEXTS

NUMBERS = [0, 1, 2, 3, 4, 7, 64, -1, -7, 65537, 2**31, 2**63, 10**400]
WORDS = [
    *map(str, NUMBERS), "9" * 5000, "", " ", "1.5", "1e3", "nan", "0x10", "²", "٣", "é", "\0", "\udcff", "\n", "\\",
    "all", "true", "-", "--", "-n", "=", "#", "'", '"', ",", "x", "<", ">", "S<", "S<>", "S<,>", "::", "/*", "//",
]  # fmt: skip
VALUES = [*NUMBERS, 1.5, 8.0, float("nan"), float("inf"), None, True, "", "8", "row", "\ud800", [], [[]], {}, {"a": 1}]
CONV = "2 4 8 32 16 3 3 28 28 1 1 1 1 1 1 1 1"
COMMANDS = [
    f"ck conv-bwd-weight 1 2 1 {CONV}",
    "ck grouped-gemm 1 2 10",
    "ck reduce -n=16 -c=256 -v=1 -prec=fp16",
    "ck profiler grouped_gemm 1 1 1 2 0 1 256,512 128,128 64,96 64,96 64,96 128,128 1 1 10",
    f"ck profiler grouped_conv_fwd 1 1 0 1 2 0 1 {CONV}",
    f"ck profiler grouped_conv_bwd_data 1 1 1 2 0 1 {CONV} all",
    "ck profiler grouped_conv_bwd_weight 1 2 1 2 0 1 1 4 8 32 16 3 28 1 1 1 1 -1",
    "ck profiler reduce -D 64,4,280 -R 0,1 -O 3 -I 1 -C 1 -S 1,0 --half -v 1 2 1",
    "describe grouped-gemm --form ragged_m --mnk 64,32,16 --groups 4 --tokens 7 --scales row --bias --alpha 2",
    "describe grouped-gemm --mnk 64,32,16 --mnk 8x8x8 --groups 3 --dtype f32 --compute-dtype fp8,bf8 --split-k 2",
    "describe conv-bwd-data --input-size 9x9 --stride 2 --padding 1,0 --dilation 1 -k 4 --layout NCHW --bias",
    "describe reduce --shape 4,5,6 --order 2,0,1 --axis 1 --op max --indices",
]
TILE_TEXTS = [
    GEMM,
    "DeviceGroupedGemmXdl<256, 256, 128, 4, 8, 32, 32, 4, 2>",
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<256, 128, 128, 64, Default, 32, 32, 2, 2, 8, 8, 8, 1, 1, "
    "BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v4>",
    "Reduce2dShape<sequence<4, 1>, sequence<128, 128>, sequence<32, 128>, sequence<8, 8>>",
    *TEXTS,
]
LOGS = [
    "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 8 -c 64 -k 64 -g 2 -F 1 -t 1\n# a note",
    "convbfp16 -n 2 -c 4 -_ 3 -! 5 -H 6 -@ 2 -# 2 -I NDHWC -z same -b 1\nMIOpenDriver bnorm -n 2",
    "convint8 -m trans -u 2 -v 2 -Y 1 -p 1 -l 2 -I CHWN -O NHWC --out_channels=8",
    "loss 3\nMIOpenDriver conv -n 2 \\\n -M 0 -g 0 --conv_stride_d 0 -I NWHC > out; pool -n 1",
]
GEMM_PROBLEM = ck.GroupedGemm(a=[(8, 8)], b=[(8, 8)])
PROBLEMS = [GEMM_PROBLEM, ck.Reduce(x=(4, 6)), ck.Conv(x=(1, 4, 4, 8), dy=(1, 4, 4, 8), filter_size=1)]


def damaged_text(text, rng):
    pieces = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([at for at, piece in enumerate(pieces) if piece != " "] or [0])
        new = rng.choice([str(rng.choice(NUMBERS)), rng.choice(WORDS), rng.choice(pieces or [""])])
        pieces[at : at + rng.choice([0, 1, 1, 1, 2, 5])] = [new] * rng.choice([0, 1, 1, 1, 1, 3, 40])
    return "".join(pieces)


def damaged_json(data, rng):
    """The text of `data`, with some of its values replaced, dropped or wrapped, or else with damaged syntax."""
    if rng.random() < 0.1:
        return damaged_text(json.dumps(data), rng)
    root = json.loads(json.dumps([data]))
    for _ in range(rng.randint(1, 2)):
        holder, key = root, 0
        while isinstance(inner := holder[key], list | dict) and inner and rng.random() < 0.9:
            holder, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if holder is not root and rng.random() < 0.15:
            del holder[key]
        else:
            holder[key] = [holder[key]] if rng.random() < 0.1 else copy.deepcopy(rng.choice(VALUES))
    return json.dumps(root[0])


@pytest.fixture
def fuzz(tmp_path, monkeypatch):
    """Feeds `parse` damaged samples, of which it must take some and refuse some."""
    monkeypatch.chdir(tmp_path)

    def run(parse, damage, samples, count=400):
        rng, outcomes = random.Random(None if EFFORT else 0), set()
        for _ in range(count * (EFFORT or 1)):
            text = damage(rng.choice(samples), rng)
            signal.alarm(60)
            try:
                parse(text)
                outcomes.add("taken")
            except (ck.CkireeError, click.ClickException):
                outcomes.add("refused")
            except Exception as error:
                error.add_note(f"the input was {text!a}")
                raise
        assert outcomes == {"taken", "refused"}

    before = signal.signal(signal.SIGALRM, mock.Mock(side_effect=RuntimeError("the parser hangs")))
    yield run
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


def as_file(text):
    Path("input.json").unlink(missing_ok=True)  # Some file systems wait for the disk when a file is truncated.
    with open("input.json", "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
    return "input.json"


def test_command_lines(fuzz, monkeypatch):
    class Parsed(Exception):
        pass

    def parse(line):
        with contextlib.suppress(Parsed):
            cli.main(line.split(" "), standalone_mode=False)

    monkeypatch.setattr(running, "trial", mock.Mock(side_effect=Parsed))
    monkeypatch.setattr(compilation, "compile", mock.Mock(side_effect=Parsed))
    fuzz(parse, damaged_text, COMMANDS, 1000)


def test_type_strings_and_template_arguments(fuzz):
    def parse(text):
        problem = PROBLEMS["Reduce" in text]
        Description.of(problem, text).detailed()
        problem.tile_class.parse(text)

    fuzz(parse, damaged_text, TILE_TEXTS, 1000)


def test_text_that_makes_patterns_backtrack(fuzz):
    def repeated(piece, rng):
        return GEMM.replace("GemmDefault", piece * (19_000 // len(piece)) + "!")

    fuzz(ck.Tile.parse, repeated, ["GemmFilter1x", "Pipeline", "a::", "S<1>", "Device", "BlkSize", "> ", "Seq(1"], 16)


def test_miopen_logs(fuzz):
    def parse(text):
        for command in grammar.parse_file(text, "log", {})[0]:
            for direction in problems.directions(command):
                problems.problem_of(command, direction)

    fuzz(parse, damaged_text, LOGS)


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.kind)
def test_tile_files(fuzz, problem):
    def parse(text):
        Description.of(problem, read_tile_fields(as_file(text), problem)).detailed()
        read_tile(as_file(text), problem)

    fuzz(parse, damaged_json, [examples.TILES[problem.kind].given()])


def test_workload_files(fuzz):
    def parse(text):
        cases.cases(read_json(as_file(text)), cases.Settings(target="cpu"))

    entries = json.loads((ROOT / "benchmarks/workloads.json").read_text()) + cases.CK_EXAMPLES
    fuzz(parse, damaged_json, [[entry] for entry in entries], 1000)


def test_tuning_files(fuzz, monkeypatch):
    def parse(text):
        as_file(text)
        with warnings.catch_warnings(action="ignore"):
            compilation.lowered(problem, None, cpu)  # A call goes on, whatever the file holds.
        tuning.store(GEMM_PROBLEM, cpu, {"schedules": []})

    monkeypatch.setenv(tuning.VARIABLE, "input.json")
    problem, cpu = PROBLEMS[1], find_target("cpu")
    tuning.store(problem, cpu, {"schedules": compilation.lowered(problem, None, cpu).manifest.schedules, "us": 1})
    fuzz(parse, damaged_json, [read_json("input.json")], 60)
