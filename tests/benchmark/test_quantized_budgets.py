"""Qwen3-8B's weights are read where they lie and as they are stored, by programs compiled for GPUs. Nothing runs."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from jspec.benchmark.audit import audit
from jspec.benchmark.plan import PlannedCase, sizes_for
from jspec.checkpoints.quantized.shards import Form
from jspec.decoding.drafter import Drafter
from jspec.decoding.needs import GREEDY
from jspec.engine.runner import blueprint_of
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import map_matrices, quantized
from tests.compiling import QWEN3_8B, QWEN3_30B_A3B, abstract_model
from tests.kernels.gpus import in_process_for, needs_mosaic
from tests.models.test_compiled import EIGHT, calls, compiled_pass

pytestmark = [pytest.mark.compilers, needs_mosaic]
smoke = partial(pytest.param, marks=pytest.mark.smoke)
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)

# As such checkpoints are held once they are read. Their heads are not quantised.
STORED_FORMS = {
    "AWQ": Form(4, group=128, scales=np.dtype(np.float32), extras=frozenset({"zeros"})),
    "FP8": Form(8, group=128, floating=True, scales=np.dtype(np.float32)),
    "MXFP4": Form(4, group=32, floating=True),
}


def model_in(form, raw, chip):
    model = abstract_model(raw, f"{chip}:1")
    if form not in STORED_FORMS:
        return quantized(model, form)

    def stored(_, matrix):
        if matrix.dims[0] == "vocab":
            return matrix
        make = partial(jax.ShapeDtypeStruct, sharding=matrix.get_value().sharding)
        return QuantizedWeight(STORED_FORMS[form].blank(matrix.shape, 1, matrix.dtype, make), matrix)

    return map_matrices(stored, model)


def plain_round(form, chip):
    """Greedy, for one row of 4,096 tokens."""
    target = model_in(form, QWEN3_8B, chip)
    sizes = sizes_for(PlannedCase(target, Drafter(), "auto", 1, 4096), GREEDY)
    return audit(blueprint_of(target, Drafter(), "auto"), sizes)


@pytest.mark.parametrize(
    ("chip", "form"),
    [
        smoke("h100", "int4"),
        exhaustive("h100", "AWQ"),
        exhaustive("h100", "FP8"),
        exhaustive("l4", "int4"),
        smoke("l4", "AWQ"),
        smoke("l4", "FP8"),
    ],
)
def test_a_quantised_round_moves_little_but_weights_and_cache(chip, form, record_property):
    figures = in_process_for(chip, plain_round, form, chip)
    record_property("audit", json.dumps(figures))
    assert 1 <= figures["bytes"] / figures["needed_bytes"] <= 1.15
    # The layers have 6.95 billion weights and the head 0.62, and the pool holds 0.65 GB.
    layers, head = {"int4": (1 / 2 + 2 / 32, 1 + 2 / 32), "AWQ": (1 / 2 + 5 / 128, 2), "FP8": (1 + 4 / 128, 2)}[form]
    assert figures["needed_bytes"] == pytest.approx(6.95e9 * layers + 0.62e9 * head + 0.65e9, rel=0.02)


def readers_of_stacks(instructions, model):
    """The instructions that read a stack of matrices, of their scales or of their zeros, or a view of one."""
    stacks = {x.shape for x in jax.tree.leaves(model) if x.ndim > 2 and x.shape[-2] >= 512}
    names = set()
    readers = []
    for instruction in instructions:
        reads = not names.isdisjoint(instruction.operands)
        if instruction.opcode in ("parameter", "get-tuple-element"):
            if len(instruction.shapes) == 1 and instruction.shapes[0][1] in stacks:
                names.add(instruction.name)
        elif reads and instruction.opcode == "bitcast":
            names.add(instruction.name)
        elif reads and instruction.opcode != "tuple":
            readers.append(instruction)
    return readers


@pytest.mark.exhaustive
@pytest.mark.parametrize(("form", "tokens"), [("bfloat16", 256), ("bfloat16", 4096), ("int4", 256), ("AWQ", 4096)])
def test_in_prefill_only_the_products_read_the_weights(form, tokens):
    model = model_in(form, QWEN3_8B | EIGHT, "h100")
    readers = readers_of_stacks(compiled_pass(model, tokens, prefill=True), model)
    assert [x.name for x in readers if x.opcode != "custom-call" and "gemm_fusion" not in x.name] == []
    assert len(readers) == 4 * 7


@pytest.mark.exhaustive
def test_experts_in_4_bits_take_the_grouped_kernel():
    model = model_in("MXFP4", QWEN3_30B_A3B | EIGHT, "h100")
    readers = readers_of_stacks(compiled_pass(model, 20), model)
    assert (calls(readers, "grouped_matmul"), calls(readers, "unpacking_matmul"), len(readers)) == (4 * 3, 4 * 4, 4 * 7)
