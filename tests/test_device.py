"""The kernels and the loop on the device that `--device` names. With `--device cpu`, the TPU's are interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.benchmark import models, shapes
from jspec.decoding.drafter import Drafter
from jspec.decoding.prefill import pass_sizes
from jspec.interface.trials import faults_of, trials_for
from jspec.methods.vanilla import Vanilla
from jspec.parallel.kernels import objection
from pallas_kernels import selfcheck
from pallas_kernels.backend import Backend
from tests.helpers import perturbed, random_prompts

pytestmark = pytest.mark.skipif("not config.option.device", reason="it needs --device")

# Wide enough for every kernel's tiles, and for a shortlist of the vocabulary.
SMALL = shapes.qwen3(256, 512, 16, 2, False) | {"vocab_size": 20_000, "max_position_embeddings": 8192}
FAMILIES = {
    "heads of 128": SMALL,
    "three heads of 64": SMALL | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64},
    "heads of 256": SMALL | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
    "experts": SMALL
    | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
CASES = [
    *((family, None) for family in FAMILIES),
    ("heads of 128", "int8"),
    ("heads of 128", "int4"),
    ("experts", "int4"),
]


@pytest.fixture(scope="module")
def kernels():
    """Those that never fall back, where the device has any."""
    return "xla" if objection(jax.devices()[0]) else "pallas"


@pytest.fixture(scope="module")
def backend(kernels):
    if kernels == "xla":
        pytest.skip("this device has no Pallas kernels")
    return Backend.pallas(jax.devices()[0])


def test_the_device_is_the_one_that_was_asked_for(pytestconfig):
    assert jax.default_backend() == pytestconfig.option.device


@pytest.mark.parametrize("name", selfcheck.CHECKS)
def test_a_kernel_equals_its_definition(name, backend):
    if backend.name not in selfcheck.CHECKS[name].backends:
        pytest.skip("this device leaves it to XLA")
    selfcheck.compare(name, backend, jax.devices()[0], selfcheck.Shape(32, 8, 128, jnp.bfloat16))


@pytest.mark.parametrize(("family", "quantize"), CASES)
def test_the_kernels_pass_at_a_models_shapes(family, quantize, backend):
    target = jspec.LLM(
        shapes.random_model(FAMILIES[family], kernels="pallas"), quantize=quantize, kernels="pallas"
    ).target
    assert faults_of(trials_for(target, Drafter(draft_tokens=7), pass_sizes(target).large), backend) == {}


@pytest.mark.parametrize(("family", "quantize"), CASES)
@pytest.mark.parametrize("sizing", [{}, {"draft_tokens": 3, "tree_nodes": 8}], ids=["scheduled", "tree"])
def test_the_loop_says_what_plain_decoding_on_xla_says(family, quantize, sizing, kernels):
    """In 16 bits the two may diverge, but only at a near tie."""
    model = shapes.random_model(FAMILIES[family], kernels=kernels)
    llm = jspec.LLM(model, Vanilla(perturbed(model, 0.05)), quantize=quantize, kernels=kernels, **sizing)
    prompts = random_prompts(1, 70, 300, vocab=20_000)
    options = {"max_new_tokens": 16, "ignore_eos": True, "logprobs": True}
    results = llm.generate(prompts, **options)
    expected = jspec.LLM(llm.target, kernels="xla").generate(prompts, **options)
    for pair in zip(results, expected, strict=True):
        assert "failure" not in models.compare(*pair)
    if sizing:  # a scheduler may rightly find a drafter of the target's own size too dear
        assert np.mean([count for result in results for count in result.stats.accepted]) > 0.5
