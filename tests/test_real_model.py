import json
import subprocess
import sys

import pytest

import jspec
from tests.parity.make_text import FILE, MODEL, PROMPTS

pytestmark = pytest.mark.hub


def test_greedy_text_is_that_of_transformers():
    results = jspec.LLM(MODEL, "ngram", draft_tokens=3, dtype="float32").generate(PROMPTS, max_new_tokens=64)
    assert [{"tokens": r.tokens, "text": r.text} for r in results] == json.loads(FILE.read_text())


def test_the_command_streams_on_the_tuned_path():
    arguments = ["--model", MODEL, "--drafter", MODEL, "--draft-tokens", "3", "--max-new-tokens", "40", PROMPTS[1]]
    done = subprocess.run([sys.executable, "-m", "jspec.generate", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Rayleigh" in done.stdout
    [figures] = done.stderr.splitlines()
    assert float(figures.split(", ")[2].split()[0]) > 2, "a model's own int8 copy is a good drafter"
