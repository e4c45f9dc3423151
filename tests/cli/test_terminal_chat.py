"""What `generate --chat` shows and refuses. `test_with_an_engine.py` has its conversations."""

import sys

import pytest

from jspec import generate
from jspec.cli.terminal_chat import DIM, NORMAL, Screen


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_thinking_is_set_apart_and_no_escape_code_gets_through(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    screen = Screen()
    screen.show("Hm\x1b]0;title\x07", "")
    screen.show(".", "Yes\x1b")
    screen.show("", "[2J\x9b")
    screen.end()
    out, err = capsys.readouterr()
    thinking = "Thinking: Hm\ufffd]0;title\ufffd.\n\n"
    answer = "Yes\ufffd[2J\ufffd\n"
    if is_terminal:
        assert out.replace(NORMAL + DIM, "") == DIM + thinking + NORMAL + answer + "\n"
    else:
        assert (out, err) == (answer, thinking)


@pytest.mark.parametrize(
    "flags",
    ["Hi", "--prompts x", "--out x", "--template {a}", "--json", "--color", "--raw", "--n 2", "--prompt-logprobs 0"],
)
def test_flags_that_conflict_with_a_chat_are_refused_before_the_model_loads(flags):
    with pytest.raises(ValueError, match=r"--chat|is for --prompts"):
        generate.main(["--chat", "--model", "./absent", *flags.split()])
