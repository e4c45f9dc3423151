"""What the native kernels promise: the same bits in any pass, and one program for any size."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.engine.capacity import Capacity
from jspec.engine.compiler import Compiler
from jspec.engine.sizes import Demand
from jspec.methods.vanilla import Vanilla
from jspec.models.block import Block
from jspec.models.quantization import quantized
from jspec.parallel import kernels
from pallas_kernels.backend import XLA
from pallas_kernels.native import library
from tests.compiling import lower_program
from tests.helpers import assert_greedy, compilations, random_model, random_prompts
from tests.parallel.meshes import MOE

native = pytest.mark.skipif(not library.installed(), reason="the native kernels were not built")
WIDE = {"hidden_size": 192, "intermediate_size": 200, "vocab_size": 32}
FAMILIES = {
    "llama": ({}, None),
    "int8 experts": (MOE, "int8"),
    "gemma": ({"model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 48}, None),
    "gpt2": ({"model_type": "gpt2", "n_embd": 192, "n_layer": 2, "n_head": 4}, None),
}


@pytest.mark.slow
@native
@pytest.mark.smoke
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_have_the_same_bits_token_by_token_and_in_a_batch_of_blocks(family):
    changes, kind = FAMILIES[family]
    model, tokens = (
        quantized(random_model(0, jnp.bfloat16, **changes | WIDE), kind),
        jnp.array(random_prompts(21, 21, 21)),
    )

    def step(cache, tokens):
        out = model(tokens, Block.causal(cache.length, tokens.shape[1]), cache)
        return cache.append(out.entries, jnp.full(len(tokens), tokens.shape[1])), model.logits(out.hidden)

    def in_blocks(tokens, width):
        blocks = tokens.reshape(len(tokens), -1, width).swapaxes(0, 1)
        logits = jax.jit(lambda blocks: jax.lax.scan(step, model.empty_cache(len(tokens), 32), blocks)[1])(blocks)
        return logits[:, -1].reshape(21, -1)

    np.testing.assert_array_equal(in_blocks(tokens[-1:], 1), in_blocks(tokens, 7))


@pytest.mark.slow
@native
def test_the_scheduled_loop_holds_one_copy_of_a_layer_for_the_target():
    def products(layers, depth):
        models = random_model(num_hidden_layers=layers), jspec.load_drafter("ngram", None, draft_tokens=depth)
        return lower_program("rounds", *models, 4, 300, scheduled=True).as_text().count("@jspec_products")

    assert products(2, 1) == products(5, 9) == 7 + 1


@pytest.mark.slow
@native
def test_a_longer_prompt_compiles_nothing_and_more_prompts_do_not_wait(monkeypatch):
    target = random_model(max_position_embeddings=8192)
    llm = jspec.LLM(target, Vanilla(target), draft_tokens=2)
    llm.generate([1, 2, 3], max_new_tokens=4)
    with compilations() as events:
        llm.generate(random_prompts(3000), max_new_tokens=4)
    assert events == []

    compile_now, allowed, prompts = Compiler._build, threading.Event(), random_prompts(3, 9, 40, 5, 7)
    monkeypatch.setattr(Compiler, "_build", lambda *x: allowed.wait(300) and compile_now(*x))
    results = llm.results(prompts, max_new_tokens=9)
    early = [next(results), next(results)]
    assert llm.engine.admission.sizes.rows == 1
    allowed.set()
    llm.warm_up(prompts, max_new_tokens=9)
    for prompt, result in zip(prompts, [*early, *results], strict=True):
        assert_greedy(target, prompt, result.tokens)
    assert llm.engine.admission.sizes.rows == 8


@native
def test_a_drafter_with_large_arrays_of_its_own_gets_no_more_room_than_it_needs():
    class Wide(jspec.Drafter):
        def start(self, target, rows, slots):
            return jnp.zeros((rows, slots, 10_000))

    target = random_model(max_position_embeddings=1 << 20)
    assert [Capacity(target, x).sizes(Demand(length=100), 1).slots for x in (Wide(), Vanilla(target))] == [
        256 + 32,
        8192 + 32,
    ]


def test_without_them_it_uses_xla_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(library, "PACKAGE", "never_built")
    monkeypatch.setattr(library, "runnable", library.runnable.__wrapped__)
    unused = jax.devices()[-1]  # the answer is kept for each device
    assert kernels.native_backend(unused) == kernels.native_backend(unused) == XLA
    [message] = caplog.messages
    assert "C++17 compiler" in message
