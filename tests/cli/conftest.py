"""Runs the command in this process, in a folder of its own."""

import shlex
from types import SimpleNamespace

import pytest

from mlfc.cli import main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line, checks its exit status, and gives its `out` and `err`."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
