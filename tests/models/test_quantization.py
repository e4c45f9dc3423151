import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.models.quantization import quantized
from jspec.models.weights import map_weights
from tests.helpers import full_logits, random_model
from tests.parallel.meshes import MOE

TOKENS = np.arange(0, 64, 7)


def size(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("shape", [{"tie_word_embeddings": True, "attention_bias": True}, MOE], ids=["tied", "experts"])
def test_int8_and_int4_are_small_and_close(shape, kernels):
    model = random_model(
        kernels=kernels, **shape | {"vocab_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    )
    exact, eight, four = full_logits(model, TOKENS), quantized(model, "int8"), quantized(model, "int4")
    errors = [np.median(np.abs(full_logits(narrow, TOKENS) - exact)) / exact.std() for narrow in (eight, four)]
    assert 0 < errors[0] < 0.02 < errors[1] < 0.3
    assert size(four.layers) < 0.6 * size(eight.layers) < 0.2 * size(model.layers)


def test_one_huge_activation_leaves_the_other_groups_their_precision():
    model = random_model(hidden_size=64, vocab_size=64)
    model = map_weights(lambda name, w: w[...].at[:, :32].set(0) if name == "lm_head.weight" else w[...], model)
    hidden = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    hidden[:, 0] = 200
    assert np.std(quantized(model, "int8").logits(hidden) - model.logits(hidden)) < 0.01 * model.logits(hidden).std()


def test_consuming_frees_the_original_and_sharing_keeps_one_copy():
    model, kept = random_model(), random_model()
    assert quantized(kept, "int8") is quantized(kept, "int8")
    jax.tree.map(np.testing.assert_array_equal, quantized(model, "int8", consume=True), quantized(kept, "int8"))
    assert model.lm_head.weight.get_value().is_deleted()


@pytest.mark.slow
def test_int8_is_close_with_shards_and_a_tied_head():
    model, prompts = random_model(vocab_size=67, tie_word_embeddings=True), [[int(x)] * 3 for x in TOKENS]
    llm = jspec.LLM(model, quantize="int8", mesh={"tensor": 2, "pipeline": 2})
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=1, logprobs=True), strict=True):
        exact = jax.nn.log_softmax(full_logits(model, jnp.array(prompt))[-1])[result.tokens[0]]
        assert 0 < abs(result.logprobs[0] - exact) < 0.05
