import sys
import warnings

import pytest

from jaxops import cli


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `jaxops ...` and gives what it printed, or the message with which it failed."""

    def run(*args, fails=False):
        monkeypatch.setattr(sys, "argv", ["jaxops", *map(str, args)])
        with pytest.raises(SystemExit) as ended, warnings.catch_warnings():
            cli.main()
        assert bool(ended.value.code) == fails, ended.value.code
        return ended.value.code if isinstance(ended.value.code, str) else capsys.readouterr().out

    return run
