"""Runs the examples of each page of the manual, in order and in one folder. docs/architecture.md has the rules."""

import contextlib
import re
import shlex
from pathlib import Path
from unittest import SkipTest

import numpy as np
import pytest
from sybil import Region, Sybil
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser, SkipParser

import ckiree as ck
from ckiree.runtime.devices import best_target
from ckiree.tools.cli import cli
from tests.conftest import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
COMMANDS = re.compile(r"(?:^    (?:\$ |.*&& )?ckiree .*\n)+", re.MULTILINE)
ONLY_PARSED = ("bench", "tune", "refit")  # These need kernels timed for minutes.


def commands(document):
    for match in COMMANDS.finditer(document.text):
        if "[" not in match[0]:
            yield Region(match.start(), match.end(), re.findall(r"\bckiree (.*)", match[0]), run_commands)


def run_commands(example):
    for name, *words in (shlex.split(line, comments=True) for line in example.parsed):
        if name in ONLY_PARSED:
            cli.commands[name].make_context(name, words)
        else:
            cli.main([name, *words], standalone_mode=False)


def save_module(example):
    Path("example.mlir").write_text(example.parsed)


MANUAL = Sybil([PythonCodeBlockParser(), CodeBlockParser("mlir", save_module), SkipParser(), commands])


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """What the examples take a reader to have."""
    monkeypatch.chdir(tmp_path)
    Path("miopen.log").write_text("MIOpenDriver convfp16 -n 2 -c 8 -k 8 -F 1\n")
    ck.compile(ck.GroupedGemm(a=(8, 8), b=(2, 8, 8), offsets=(2,))).save("k.vmfb")
    np.save("a.npy", np.ones((8, 8), np.float16))
    np.save("b.npy", np.ones((2, 8, 8), np.float16))
    np.save("offsets.npy", np.array([3, 8], np.int32))


@pytest.mark.parametrize("page", [page for page in PAGES if list(MANUAL.parse(ROOT / page))])
def test_the_examples_run(page, readers_files):
    document = MANUAL.parse(ROOT / page)
    if "\nimport torch" in document.text:
        pytest.importorskip("torch")
    document.namespace["no_gpu"] = best_target() == "cpu"
    for example in document:
        with contextlib.suppress(SkipTest):
            example.evaluate()  # It raises if the example does.


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
