import click
import pytest

import ckiree as ck
from ckiree.ops.problem import ACTIVATIONS
from ckiree.ops.reduce.problem import OPS
from ckiree.tools.bench import cases
from ckiree.tools.cli import bench, cli


def paths(command, path=""):
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from paths(child, f"{path} {name}")


@pytest.mark.parametrize("path", list(paths(cli)))
def test_help_has_an_example_that_parses(ckiree, path):
    examples = [
        line.split()[1:] for line in ckiree(f"{path} --help").splitlines() if line.startswith(f"    ckiree{path}")
    ]
    command, words = cli, examples[0]
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    assert not command.make_context("ckiree", words).args


def test_help_imports_nothing_slow(python):
    script = f"""
        import contextlib, io, sys
        from ckiree.tools.cli import main
        with contextlib.redirect_stdout(io.StringIO()):
            for path in {list(paths(cli))}:
                main([*path.split(), "--help"])
        print(sorted(sys.modules.keys() & {{"numpy", "ml_dtypes", "iree", "torch"}}))
    """
    assert python(script) == "[]"


def test_help_names_the_choices_of_modules_that_it_does_not_import(ckiree):
    text = ckiree("run --help")
    assert [name for name in (*ACTIVATIONS, *OPS) if name not in text] == []
    choices = {option.name: getattr(option.type, "choices", None) for option in bench.params}
    assert (choices["layout"], choices["routing"]) == (tuple(cases.LAYOUTS), cases.ROUTINGS)


def test_every_public_name_loads():
    assert [getattr(ck, name).__name__ for name in ck.__all__] == ck.__all__
    assert set(ck.__all__) <= set(dir(ck)) and not hasattr(ck, "absent")
