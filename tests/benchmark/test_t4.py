"""The quick start's choice for a T4, compiled for one. Nothing runs."""

import json
import re
from types import SimpleNamespace

import pytest

from jspec.benchmark.audit import figures_of
from jspec.benchmark.hlo import Program
from jspec.benchmark.plan import cases
from jspec.decoding.needs import GREEDY
from jspec.decoding.prefill import spare_slots
from jspec.engine.capacity import ROOMY_SLOTS, Capacity
from jspec.engine.compiler import Compiler
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import Sizes
from jspec.interface.preparation import drafter_quantization, for_scheduling
from jspec.methods.known import known_drafter
from jspec.parallel.topology import CHIP_BYTES
from jspec.suggestions import suggest
from pallas_kernels.backend import XLA
from pallas_kernels.tree_attention.xla import LONG_TILE
from tests import compiling

pytestmark = pytest.mark.compilers
T4_BYTES = 0.75 * CHIP_BYTES["t4"]  # what jax takes


class WithFullRow(Program):
    """Counts attention's loop, whose length follows the data, with a turn for each tile of a row of this length."""

    def __init__(self, text, length):
        super().__init__(text)
        self.length = length

    def turns(self, loop, outer):
        return self.length // LONG_TILE if is_attention(loop) else super().turns(loop, outer)


def is_attention(instruction):
    return instruction.opcode == "while" and re.search(r'/tiles/while"', instruction.attributes)


@pytest.mark.smoke
def test_the_quick_starts_round_moves_little_but_weights_and_cache(tmp_path, record_property):
    t4 = SimpleNamespace(
        platform="gpu", device_kind="Tesla T4", compute_capability="7.5", memory_stats=lambda: {"bytes_limit": T4_BYTES}
    )
    choice = suggest(t4, largest=True)
    assert (choice.model, choice.drafter) == ("Qwen/Qwen3-4B", "auto")
    assert "dspark" in known_drafter(choice.model)[0]

    (tmp_path / "config.json").write_text(json.dumps(compiling.QWEN3_4B))
    [case] = cases("t4:1", str(tmp_path), quantize=choice.settings["quantize"])
    target = case.target
    assert (target.dtype, target.placement.backend) == ("float16", XLA)
    assert drafter_quantization(target, "auto") is None
    drafter = for_scheduling(compiling.published_drafters(target, compiling.QWEN3_4B)["DSpark"], "auto")

    length = choice.settings["cache_tokens"]
    slots = ROOMY_SLOTS + spare_slots(target, drafter)
    sizes = Sizes(1, slots, 16, 0, Capacity(target, drafter).paging(length), GREEDY)
    blueprint = blueprint_of(target, drafter, "auto", True)
    compiled = Compiler(blueprint).compile(sizes, "rounds")
    loop = WithFullRow(compiled.as_text(), length)
    figures = figures_of(loop, blueprint, sizes)
    record_property("audit", json.dumps(figures))

    assert 1 <= figures["bytes"] / figures["needed_bytes"] <= 1.3
    attentions = sum(times for instruction, _, times in loop.round() if is_attention(instruction))
    assert attentions == target.config.num_layers + drafter.network.config.num_layers
    products = [(x, frame) for x, frame, _ in loop.round(fused=True) if '"__cublas' in x.attributes]
    large = [frame.computation[name] for x, frame in products for name in x.operands]
    assert {x.arrays[0][0] for x in large if x.bytes >= 1 << 20} == {"f16"}, "only float16 uses its tensor cores"
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < T4_BYTES - 1e9  # the notebook's second LLM
