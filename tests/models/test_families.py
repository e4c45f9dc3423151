"""The families with unusual layers, decoded through `LLM` and compared with what transformers gave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jspec
from jspec import Draft, Drafter
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import quantized
from jspec.models.weights import named_weights
from tests.helpers import full_logits, write_checkpoint
from tests.parity import make
from tests.scheduling import fixed

DEPTH = 3
MIXTURES = ["qwen3_5-moe", "gemma4-moe", "gpt-oss"]


class Crib(Drafter):
    """Knows the answers, and is wrong at every fifth position. Its tree has a leaf before each node of its chain."""

    texts: jax.Array
    tree: bool = struct.field(pytree_node=False)

    nodes = property(lambda self: 1 + DEPTH * (1 + self.tree))

    def propose(self, target, memory, context, depth):
        text = self.texts[(self.texts[:, 0] == context.tokens[:, :1]).argmax(1)]
        position = context.lengths[:, None] + jnp.arange(DEPTH)
        right = jnp.take_along_axis(text, position, axis=1, mode="clip")
        chain, leaves = (
            (right + wrong) % target.config.vocab for wrong in (position % 5 == 0, 2 * (position % 10 > 0))
        )
        if not self.tree:
            return Draft.chain(context.root, chain), memory
        tokens = jnp.stack([leaves, chain], axis=-1).reshape(len(text), -1)
        return Draft.tree(context.root, tokens, jnp.repeat(2 * jnp.arange(DEPTH), 2), depth=DEPTH), memory


def folder_of(name, tmp_path):
    return write_checkpoint(tmp_path, *make.load(name)[:2])


def assert_decodes_as_transformers(name, folder, draft, **settings):
    answers, logprobs = make.answers(name)
    texts = [np.pad(x + y, (0, 64 - len(x + y))) for x, y in zip(make.PROMPTS, answers, strict=True)]
    drafter = None if draft == "none" else Crib(jnp.array(texts), draft == "tree", draft_tokens=DEPTH)
    llm = fixed(folder, drafter, **settings) if drafter else jspec.LLM(folder, **settings)
    results = llm.generate(make.PROMPTS, max_new_tokens=make.NEW_TOKENS, ignore_eos=True, logprobs=True)
    assert [result.tokens for result in results] == answers
    np.testing.assert_allclose([result.logprobs for result in results], logprobs, atol=1e-4, rtol=0)
    if drafter:
        assert all(min(result.stats.accepted) < max(result.stats.accepted) == DEPTH for result in results)


def cases(combinations, marks):
    return [pytest.param(*x, marks=marks.get(x, pytest.mark.exhaustive)) for x in combinations]


USUAL = [("qwen3_5", "tree"), ("gemma4-side", "tree"), ("gpt-oss", "chain"), ("smollm3", "chain")]
DRAFTS = [(name, draft) for name in make.RECENT for draft in ("none", "chain", "tree")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "draft"), cases(DRAFTS, dict.fromkeys(USUAL, ())))
def test_greedy_tokens_in_a_ragged_batch_and_past_the_window(name, draft, tmp_path):
    assert_decodes_as_transformers(name, folder_of(name, tmp_path), draft)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", ["xla", "pallas"])
@pytest.mark.parametrize("name", ["gemma4-side", *MIXTURES])
def test_the_kernels_of_accelerators_give_the_same(name, kernels, tmp_path):
    assert_decodes_as_transformers(name, folder_of(name, tmp_path), "tree", kernels=kernels)


SPLITS = [(name, "tensor expert") for name in MIXTURES] + [("gemma4-side", "tensor"), ("gemma4-side", "context")]
SPLITS += [("gpt-oss", "context pipeline"), ("gemma4-unified", "tensor pipeline"), ("smollm3", "tensor pipeline")]


@pytest.mark.parametrize(("name", "axes"), cases(SPLITS, dict.fromkeys(SPLITS[1:3], pytest.mark.slow)))
def test_a_mesh_gives_the_same(name, axes, tmp_path):
    assert_decodes_as_transformers(name, folder_of(name, tmp_path), "tree", mesh=dict.fromkeys(axes.split(), 2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MIXTURES)
def test_every_weight_of_a_mixture_has_a_gradient(name, tmp_path):
    model = jspec.load_model(folder_of(name, tmp_path))
    gradients = jax.jit(jax.grad(lambda m: jnp.square(full_logits(m, make.TOKENS)).sum()))(model)
    assert [key for key, x in named_weights(gradients).items() if not 0 < np.abs(x[...]).max() < np.inf] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MIXTURES)
def test_int8_narrows_all_experts_and_no_router(name, tmp_path):
    model = quantized(jspec.load_model(folder_of(name, tmp_path)), "int8")
    for layer in model.stacks:
        shared = [layer.shared_expert.up_proj.weight] if layer.shared_expert else []
        assert all(isinstance(x, QuantizedWeight) for x in (layer.mlp.gate_proj, layer.mlp.down_proj, *shared))
        assert not isinstance(layer.mlp.router, QuantizedWeight)
    # The median, since rounding may send a token to another expert.
    assert np.median(np.abs(full_logits(model, make.TOKENS) - make.load(name)[2])) < 0.05
