"""The whole loop at real sizes, through the real TPU and GPU compilers. Nothing runs."""

import jax
import pytest

from jspec.drafters.vanilla import Vanilla
from jspec.parallel.topology import CHIP_BYTES
from tests import compiling
from tests.compiling import QWEN3_06B, QWEN3_4B, QWEN3_8B, abstract_model, compile_programs

pytestmark = pytest.mark.compilers


def check_loop(target, drafter, topology, rows, slots, attention_calls):
    programs = compile_programs(target, drafter, rows, slots)
    for program in programs:
        memory = program.memory_analysis()
        assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < CHIP_BYTES[topology.split(":")[0]]
    lines = compiling.loop_lines(programs[-1].as_text())
    expected = {"tree_attention": attention_calls, "block_verify_normalise": 1, "block_verify_residual": 1}
    assert compiling.kernels_in(lines) == expected
    matrices = [x for x in jax.tree.leaves((target, drafter)) if x.ndim > 1]
    cache = jax.eval_shape(lambda: target.empty_cache(rows, slots).layers)
    assert compiling.copies_of(lines, matrices + jax.tree.leaves(cache)) == []


@pytest.mark.parametrize(
    ("topology", "model"),
    [("v5e:2x2", QWEN3_4B), ("v6e:2x2", QWEN3_8B), ("h100:1", QWEN3_8B)],
    ids=["v5e-4B", "v6e-8B", "h100-8B"],
)
def test_the_loop_holds_both_kernels_and_copies_nothing_large(topology, model):
    drafter = Vanilla(abstract_model(QWEN3_06B, topology), draft_tokens=4)
    check_loop(abstract_model(model, topology), drafter, topology, rows=4, slots=4352, attention_calls=36 + 2 * 28)


@pytest.mark.parametrize("topology", ["v5e:2x2", "v6e:2x2", "h100:1"])
def test_odd_heads_of_size_64_and_the_largest_vocabulary(topology):
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "vocab_size": 262_144}
    window = {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 1, "num_hidden_layers": 2}
    model = abstract_model(QWEN3_06B | shape | window, topology)
    check_loop(model, Vanilla(model), topology, rows=1, slots=2304, attention_calls=6)


def test_the_search_for_copies_finds_one():
    sharding = abstract_model(QWEN3_06B, "v5e:2x2").norm.weight.get_value().sharding
    x = jax.ShapeDtypeStruct((16384, 16384), "bfloat16", sharding=sharding)
    swap = jax.jit(lambda a, b, n: jax.lax.fori_loop(0, n, lambda _, pair: pair[::-1], (a, b)))
    assert compiling.copies_of(compiling.loop_lines(swap.lower(x, x, 3).compile().as_text()), [x])
