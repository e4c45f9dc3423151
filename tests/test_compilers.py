"""The whole loop at real sizes, through the real TPU and GPU compilers. Nothing runs."""

import jax
import pytest

from jspec.checkpoints import dflash, eagle
from jspec.drafters.dflash import DFlash
from jspec.drafters.dspark import DSpark
from jspec.drafters.eagle import Eagle
from jspec.drafters.vanilla import Vanilla
from jspec.parallel.topology import CHIP_BYTES
from tests import compiling
from tests.compiling import QWEN3_06B, QWEN3_4B, QWEN3_8B, abstract_model, compile_programs

pytestmark = pytest.mark.compilers


def check_loop(target, drafter, topology, rows, slots, attention_calls, verifications=1, **options):
    programs = compile_programs(target, drafter, rows, slots, **options)
    for program in programs:
        memory = program.memory_analysis()
        assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < CHIP_BYTES[topology.split(":")[0]]
    open(f"/tmp/v/{topology}-{rows}.txt", "w").write(programs[-1].as_text())
    lines = compiling.loop_lines(programs[-1].as_text())
    kernels = compiling.kernels_in(lines)
    assert kernels.pop("tree_attention") >= attention_calls  # a compiler may unroll the drafter's loop
    assert list(kernels.values()) == [verifications] * 2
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


DEEPSPEC = {"target_layer_ids": [1, 9, 17, 25, 33], "num_target_layers": 36}
BLOCK = {"num_hidden_layers": 5, "mask_token_id": 151_669}
PUBLISHED = {
    "eagle1": (eagle.eagle1_network, {"num_hidden_layers": 1}, {"tree_nodes": 60}),
    "eagle3": (eagle.eagle3_network, DEEPSPEC | {"num_hidden_layers": 1, "ttt_length": 7}, {"draft_tokens": 7}),
    "eagle3-tree": (eagle.eagle3_network, {"num_hidden_layers": 1, "draft_vocab_size": 32_000}, {"tree_nodes": 60}),
    "dflash": (dflash.dflash_network, BLOCK | {"block_size": 16, "dflash_config": {}}, {"draft_tokens": 15}),
    "dspark": (
        dflash.dflash_network,
        BLOCK | DEEPSPEC | {"block_size": 7, "markov_rank": 256, "enable_confidence_head": True},
        {"draft_tokens": 7},
    ),
}


@pytest.mark.parametrize("topology", ["v6e:2x2", "h100:1"])
@pytest.mark.parametrize("method", PUBLISHED)
def test_each_method_at_its_published_size(method, topology):
    build, changes, shape = PUBLISHED[method]
    target = abstract_model(QWEN3_4B, topology)
    network = build(QWEN3_4B | changes, {}, target).abstract()
    drafter = {"eagle": Eagle, "dflas": DFlash, "dspar": DSpark}[method[:5]](network).resized(**shape)
    attention_calls = 36 + (2 if method.startswith("eagle") else 5)
    sampled = method in ("eagle3", "dspark")
    check_loop(target, drafter, topology, 4, 4352, attention_calls, verifications=int(sampled), which=("advance",))
