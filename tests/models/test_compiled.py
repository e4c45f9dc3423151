"""The model's pass as it is compiled for H100s. Nothing runs."""

import jax
import jax.numpy as jnp
import pytest

from jspec.benchmark.hlo import Program
from jspec.models.block import Block
from jspec.models.packing import Packing
from jspec.models.quantization import quantized
from jspec.models.weights import map_weights, on_devices
from tests.compiling import QWEN3_8B, QWEN3_30B_A3B, abstract_model, copies_of, matrices
from tests.kernels.gpus import needs_mosaic

pytestmark = [pytest.mark.compilers, needs_mosaic]
EIGHT = {"num_hidden_layers": 8}  # so that the scan is a loop


def compiled_pass(model, tokens, prefill=False):
    def run(model, ids, count):
        block = Block.causal(count[None], tokens, Packing.regular(1, tokens, count[None])).replace(prefill=prefill)
        return model(ids, block, model.empty_cache(1, 128)).hidden

    mapped = jax.jit(lambda model, *rest: on_devices(run, (model,), (jax.P(), jax.P()), jax.P())(*rest))
    inputs = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((1, tokens), ()))
    program = Program(mapped.lower(model, *inputs).compile().as_text())
    fused = {
        id(x)
        for c in program.computations.values()
        for i in c.values()
        if i.opcode == "fusion"
        for x in program.called(i)
    }
    return [
        i for computation in program.computations.values() if id(computation) not in fused for i in computation.values()
    ]


def calls(instructions, name):
    return sum(i.opcode == "custom-call" and f"/{name}/" in i.attribute(r'op_name="(.*?)"') for i in instructions)


@pytest.mark.parametrize(
    ("topology", "mesh", "tokens"),
    [("h100:1", None, 20), pytest.param("h100:8", {"expert": 8}, 200, marks=pytest.mark.exhaustive)],
)
def test_experts_never_wait_for_the_host_and_copy_no_weights(topology, mesh, tokens):
    model = abstract_model(QWEN3_30B_A3B | EIGHT, topology, mesh)
    instructions = compiled_pass(model, tokens)
    [layers] = (i for i in instructions if i.opcode in ("while", "conditional"))
    assert '"known_trip_count":{"n":"2"}' in layers.attributes
    assert calls(instructions, "grouped_matmul") == 4 * (6 if mesh else 3)  # three more run beside the exchange
    assert copies_of(instructions, matrices(model)) == []


@pytest.mark.parametrize(
    ("prefill", "kernels"),
    [pytest.param(False, 4 * 5, marks=pytest.mark.exhaustive), pytest.param(True, 0, marks=pytest.mark.smoke)],
    ids=["live", "prefill"],
)
def test_a_long_pass_copies_no_layer_out_of_its_stack(prefill, kernels):
    model = abstract_model(QWEN3_8B | EIGHT, "h100:1")
    instructions = compiled_pass(model, 320, prefill)
    assert calls(instructions, "live_matmul") == kernels
    assert copies_of(instructions, matrices(model)) == []


def test_int8_weights_reach_the_kernels_as_they_lie():
    model = abstract_model(QWEN3_8B | EIGHT, "h100:1")
    shapes = jax.eval_shape(lambda model: quantized(model, "int8"), model)
    narrow = map_weights(lambda _, w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=model.sharding(w)), shapes)
    instructions = compiled_pass(narrow, 16)
    assert calls(instructions, "quantized_matmul") == 4 * 7
    views, smallest_matrix = ("parameter", "tuple", "get-tuple-element", "bitcast", "while"), 1024 * 4096
    assert [i.name for i in instructions if i.opcode not in views and i.bytes >= smallest_matrix] == []
