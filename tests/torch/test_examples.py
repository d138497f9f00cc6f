"""The examples at a small size. Each one exits with an error if its gradients or its losses are not PyTorch's."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["convnet.py", "experts.py"])
def test_the_small_command_of_an_example(name, monkeypatch, capsys, torch):
    command = (EXAMPLES / name).read_text().partition('\n"""')[0].splitlines()[-1].split()
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", command[1:])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(each) for each in printed.partition("ckiree losses:")[2].partition("\n")[0].split()]
    assert losses[-1] < losses[0] and "eager: stock" in printed
