import json
import os
import socket
import subprocess
import sys

import pytest

import jspec
from tests.parity.make_text import FILE, MODEL, PROMPTS
from tests.scheduling import priced

pytestmark = pytest.mark.hub


def test_greedy_text_is_that_of_transformers():
    results = jspec.LLM(MODEL, "ngram", draft_tokens=3, dtype="float32").generate(PROMPTS, max_new_tokens=64)
    assert [{"tokens": r.tokens, "text": r.text} for r in results] == json.loads(FILE.read_text())


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.exhaustive)])
def test_the_default_path_gives_the_tokens_of_plain_decoding(quantize):
    """The scheduler, a quantised drafter and bfloat16, in a batch."""
    target = jspec.load_model(MODEL)
    plain = jspec.LLM(target, quantize=quantize, batch_size=1).generate(PROMPTS, max_new_tokens=64)
    llm = jspec.LLM(target, f"ngram+{MODEL}", quantize=quantize)
    assert (llm.runner.limits.scheduled, target.dtype, target.placement.backend.is_native) == (True, "bfloat16", True)
    assert llm.drafter.inner.model.head.weight.values.dtype == "int8"
    # By the clock, a drafter of the target's own size would soon be switched off.
    results = priced(llm, token=0.3).generate(PROMPTS, max_new_tokens=64)
    assert [r.tokens for r in results] == [r.tokens for r in plain]
    assert min(r.stats.tokens_per_round for r in results) > 1.5


def test_the_command_streams_names_its_kernels_and_asks_the_hub_nothing():
    jspec.load_model(MODEL)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "NO_PROXY": "*"}
        command = [sys.executable, "-m", "jspec.generate", "--config", "small", "--max-new-tokens", "40", PROMPTS[1]]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert done.returncode == 0, done.stderr
    assert "Rayleigh" in done.stdout
    assert "on cpu, native" in done.stderr.splitlines()[-1]
