import pytest

from ckiree.tools.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in a new folder, and returns its status, its output and its error stream."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CKIREE_DEBUG", raising=False)

    def run(line, *more):
        code = 0
        try:
            main([*line.split(), *more])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def ckiree(command):
    """Returns the command's output, or its one line of error if `status` is not 0."""

    def run(line, *more, status=0):
        code, out, err = command(line, *more)
        assert (code, err.count("\n")) == (status, bool(status)), err
        return err if status else out

    return run
