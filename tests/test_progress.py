import re
import sys
import time
from types import SimpleNamespace

import pytest

from jspec.runtime import progress


@pytest.fixture(autouse=True)
def _fast_clock(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.05)
    monkeypatch.setattr(progress, "SHORT_SECONDS", 0.01)
    monkeypatch.setattr(progress, "is_watched", lambda: False)


def run_as(name, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", SimpleNamespace(name=name))


def test_a_command_that_is_piped_prints_a_line_now_and_then(monkeypatch, capsys):
    run_as("jspec.train", monkeypatch)
    began = time.monotonic()
    with progress.bar("Training", 4) as update:
        update(completed=1, description="Training: update 7")
        time.sleep(0.5)
    out, err = capsys.readouterr()
    assert out == ""
    assert 2 <= len(err.splitlines()) <= 1 + (time.monotonic() - began) / progress.LINE_SECONDS
    assert re.fullmatch(r"\[\d+:\d\d:\d\d\] Training: update 7 \(25%\)", err.splitlines()[-1])


def test_a_short_step_and_the_library_are_silent(monkeypatch, capsys):
    run_as("my_program", monkeypatch)
    with progress.step("Compiling"):
        time.sleep(0.2)
    run_as("jspec.check", monkeypatch)
    monkeypatch.setattr(progress, "SHORT_SECONDS", 60)
    with progress.step("Compiling", 2) as advance:
        advance()
    assert capsys.readouterr() == ("", "")
