"""The programs lowered, and not compiled. For a TPU, Pallas checks their tiles, and needs no libtpu for that."""

import jax
import jax.numpy as jnp
import pytest

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.engine.programs import lowering_for
from jspec.methods.vanilla import Vanilla
from jspec.models.quantization import quantized
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.topology import CHIP_BYTES
from pallas_kernels.backend import Backend
from tests.compiling import (
    KERNELS,
    QWEN3_06B,
    QWEN3_8B,
    abstract_model,
    lower_program,
    programs_for,
    published_drafters,
)


def lowered_for_a_tpu(name, *arguments, **options):
    programs = programs_for(*arguments, **options)
    with lowering_for(programs.blueprint.placement):
        return programs.trace(name).lower(lowering_platforms=("tpu",))


def for_a_tpu(raw):
    placement = Placement(make_mesh(None, jax.devices()[:1]), Backend("tpu"))
    return abstract(Transformer(transformer_config(raw), jnp.bfloat16, placement))


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize(("name", "kernels"), [("prefill", {"tree_attention"}), ("rounds", set(KERNELS))])
def test_a_scheduled_program_lowers_for_a_tpu_with_its_kernels(name, kernels):
    model = for_a_tpu(QWEN3_06B | {"num_hidden_layers": 2})
    text = lowered_for_a_tpu(name, model, Vanilla(model), 8, 4352, scheduled=True).as_text()
    assert {kernel for kernel in KERNELS if f'kernel_name = "{kernel}"' in text} == kernels


@pytest.mark.slow
def test_qwen3_8b_in_4_bits_with_dflash_lowers_for_a_tpu_and_leaves_room(record_property):
    target = for_a_tpu(QWEN3_8B)
    drafter = published_drafters(target, QWEN3_8B)["DFlash"]
    program = lowered_for_a_tpu("rounds", quantized(target, "int4"), drafter, 4, 4352)
    assert 'kernel_name = "unpacking_matmul"' in program.as_text()
    record_property("bytes", held := sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(program.in_avals)))
    assert held < 0.7 * CHIP_BYTES["v5e"]


@pytest.mark.compilers
def test_a_program_lowers_for_an_absent_gpu_that_is_older_than_hopper():
    model = abstract_model(QWEN3_06B | {"num_hidden_layers": 1}, "a100:1")
    assert "tree_attention" in lower_program("prefill", model, Vanilla(model), 2, 512).as_text(debug_info=True)
