"""The large pass of prefill at full size, as it is compiled for an H100. Nothing runs."""

import functools
import math

import jax
import pytest

from jspec.benchmark.hlo import Frame, Program
from jspec.decoding.drafter import Drafter
from jspec.decoding.prefill import pass_sizes
from jspec.engine.capacity import Capacity
from jspec.engine.compiler import Compiler
from jspec.engine.pass_memory import pass_bytes
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import Demand
from tests.compiling import QWEN3_8B, abstract_model, published_drafters

pytestmark = pytest.mark.compilers
TOKENS = 4096
ALONE = 2 * 15.14e9  # bytes that one chip reads: two passes, each over all weights but the embedding


@functools.cache
def target_on(chips):
    return abstract_model(QWEN3_8B, f"h100:{chips}", {"tensor": chips})


def sizes_of(target, drafter, rows):
    capacity = Capacity(target, drafter, rows, cache_tokens=2 * TOKENS)
    with pytest.MonkeyPatch.context() as patch:  # a chip that is not there cannot say
        patch.setattr("jspec.engine.capacity.free_bytes", lambda placement: 60 << 30)
        return capacity.sizes(Demand(length=TOKENS + 1), rows)


def compiled(target, drafter, rows):
    return Compiler(blueprint_of(target, drafter)).compile(sizes_of(target, drafter, rows), "large_prefill")


@functools.cache
def plain_pass(chips):
    return Program(compiled(target_on(chips), Drafter(), 1).as_text())


def instructions(program, frame=None, times=1):
    """Each instruction, inside fusions too, with its computation and how often it runs. None is as the data says."""
    frame = frame or program.entry
    for instruction in frame.computation.values():
        yield instruction, frame.computation, times
        turns = program.turns(instruction, frame) if instruction.opcode == "while" else 1
        for computation in program.called(instruction):
            yield from instructions(
                program, Frame(computation, (instruction, frame)), times and turns and times * turns
            )


def weight_bytes_read(chips):
    """By one chip's products, in prefill of `TOKENS`. A weight is known by its size, which no activation has."""
    target = target_on(chips)
    shapes = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves((target.layers, target.head))]
    matrices = [shape for shape in shapes if len(shape) > 1 and shape[-2] >= 128]
    # A product that is given a whole stack reads one layer of it.
    read_of_operand = {math.prod(shape[first:]): math.prod(shape[-2:]) for shape in matrices for first in (0, -2)}
    elements = 0
    for instruction, computation, times in instructions(plain_pass(chips)):
        if instruction.opcode in ("dot", "custom-call"):
            operands = [array for name in instruction.operands for array in computation[name].arrays]
            elements += times * sum(read_of_operand.get(size, 0) for kind, size in operands if kind == "bf16")
    return 2 * elements * math.ceil(TOKENS / pass_sizes(target).large)


@pytest.mark.smoke
def test_a_chip_of_four_reads_about_a_quarter_of_what_one_reads_alone(record_property):
    assert TOKENS / pass_sizes(target_on(1)).large == 2
    share = weight_bytes_read(4) / ALONE
    record_property("share", share)
    assert 0.24 < share <= 0.35


@pytest.mark.exhaustive
def test_one_chip_reads_each_weight_once_a_pass():
    assert weight_bytes_read(1) == pytest.approx(ALONE, rel=0.001)


@pytest.mark.parametrize(
    "chips", [pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(4, marks=pytest.mark.smoke)]
)
def test_plain_prefill_has_no_branch_and_no_loop_but_that_over_layers(chips):
    control = [x for x, *_ in instructions(plain_pass(chips)) if x.opcode in ("while", "conditional")]
    assert [(x.opcode, "known_trip_count" in x.attributes) for x in control] == [("while", True)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["DFlash", "EAGLE-3"])
def test_a_drafter_adds_its_two_loops_and_the_pass_stays_within_its_estimate_of_memory(method):
    target = target_on(1)
    drafter = published_drafters(target, QWEN3_8B)[method]
    program = compiled(target, drafter, 8)
    opcodes = [x.opcode for x, *_ in instructions(Program(program.as_text()))]
    assert (opcodes.count("while"), opcodes.count("conditional")) == (3, 0)
    assert program.memory_analysis().temp_size_in_bytes <= pass_bytes(target, drafter, pass_sizes(target).large)
