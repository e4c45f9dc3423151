"""A TPU pads the last axis of a pool to 128 lanes. Here a CPU is given that trait."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM
from jspec.benchmark.shapes import qwen3
from jspec.decoding.drafter import Drafter
from jspec.engine import capacity
from jspec.engine.programs import Programs
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import Demand
from jspec.methods.vanilla import Vanilla
from jspec.models.cache import Entries, KVCache, SideBySide
from jspec.parallel import traits
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.topology import CHIP_BYTES
from pallas_kernels.backend import XLA, Backend
from tests.compiling import SMOLLM2_135M
from tests.helpers import assert_greedy, perturbed, random_model, random_prompts
from tests.test_lowering import for_a_tpu, lowered_for_a_tpu

SMOLLM2_17B = SMOLLM2_135M | qwen3(2048, 8192, 32, 24, True) | {"model_type": "llama", "vocab_size": 49_152}
SMOLLM2_17B |= {"num_key_value_heads": 32, "head_dim": 64}


@pytest.fixture
def as_device(monkeypatch, tmp_path):
    """What is stored is known by the device and not by its traits, so these tests store theirs apart."""
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))
    return lambda chosen: monkeypatch.setitem(traits.BY_PLATFORM, "cpu", chosen)


def bytes_on_a_tpu(tree):
    return sum(math.prod(x.shape[:-1]) * math.ceil(x.shape[-1] / 128) * 128 * 2 for x in jax.tree.leaves(tree))


def test_the_pool_of_the_readmes_pair_fits_a_v5e_and_has_no_padding(as_device, monkeypatch):
    as_device(traits.TPU)
    target = for_a_tpu(SMOLLM2_17B)
    drafter = Vanilla(for_a_tpu(SMOLLM2_135M))
    free = CHIP_BYTES["v5e"] - sum(2 * x.size for x in jax.tree.leaves((target, drafter)))
    monkeypatch.setattr(capacity, "free_bytes", lambda _: free)
    sizes = capacity.Capacity(target, drafter).sizes(Demand(length=1024), 1)
    _, pools = Programs(blueprint_of(target, drafter, "auto"), sizes).outline

    tokens = sizes.paging.pages[0] * sizes.paging.page
    assert tokens >= 32_768
    assert bytes_on_a_tpu(pools) == tokens * (24 * 32 + 30 * 3) * 2 * 64 * 2
    assert bytes_on_a_tpu(pools) <= capacity.POOL_SHARE * free


@pytest.mark.parametrize(("head_dim", "lanes"), [(32, 128), (96, 256), (128, 256)])
def test_capacity_counts_the_padding_of_other_heads(as_device, head_dim, lanes):
    as_device(traits.TPU)
    target = for_a_tpu(SMOLLM2_135M | {"head_dim": head_dim, "num_hidden_layers": 2})
    assert capacity.Capacity(target, Drafter()).page_bytes.sum() == 2 * 3 * traits.TPU.page * lanes * 2


@pytest.mark.parametrize("backend", [XLA, Backend("tpu", interpret=True)], ids=lambda backend: backend.name)
def test_one_pool_is_written_and_copied_as_two_are(backend):
    """All layers have one kind of page, so a TPU writes several in a step."""
    random = np.random.default_rng(0)
    pools = random.standard_normal((2, 4 * 5, 3, 16, 64), np.float32)
    block = Entries(*random.standard_normal((2, 4, 2, 3, 11, 64), np.float32))

    def committed(entries, backend):
        table = jnp.array([[[3, 1]], [[0, -1]]])
        cache = KVCache(entries, jnp.array([13, 9]), Placement(make_mesh(), backend), table, (0,) * 4, (5,))
        cache = cache.append(block, jnp.array([11, 10]))
        return cache.with_copies(jnp.array([[1]]), jnp.array([[4]])).entries

    commit = jax.jit(committed, static_argnums=1)
    [actual] = commit(SideBySide(np.concatenate(pools, axis=3)), backend)
    np.testing.assert_array_equal(actual, np.concatenate(commit(Entries(*pools), XLA), axis=3))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["xla", pytest.param("pallas", marks=pytest.mark.exhaustive)])
def test_generation_from_one_pool_is_greedy_decoding(as_device, kernels):
    as_device(traits.CPU._replace(lanes=128))
    target = random_model(kernels=kernels, num_attention_heads=9, num_key_value_heads=3, head_dim=64)
    llm = LLM(target, drafter=Vanilla(perturbed(target)), draft_tokens=2, kernels=kernels)
    prompts = random_prompts(70, 5)
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=12, temperature=0), strict=True):
        assert_greedy(target, prompt, result.tokens)
    assert [pool.shape[1:] for pool in llm.runner.arrays.pools] == [(3, 64, 128)] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", ["prefill", "rounds"])
def test_programs_with_one_pool_lower_for_a_tpu(as_device, program):
    as_device(traits.TPU)
    model = for_a_tpu(SMOLLM2_135M | {"num_hidden_layers": 2})
    text = lowered_for_a_tpu(program, model, Vanilla(model), 8, 4352, scheduled=True).as_text()
    assert 'kernel_name = "tree_attention"' in text
    assert 'kernel_name = "write_tiles"' in text
