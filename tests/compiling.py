"""Published models' shapes, and ways to read what a compiler made of them."""

import math
import re
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest

from jspec.benchmark.shapes import qwen3
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.engine.capacity import Capacity
from jspec.engine.compiler import compiler_options
from jspec.engine.programs import Programs
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import Sizes
from jspec.methods import published
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.topology import GPUS, absent_devices
from pallas_kernels.backend import Backend

KERNELS = ("tree_attention", "block_verify_normalise", "block_verify_residual")
QWEN3_8B = qwen3(4096, 12288, 32, 36, False)
QWEN3_4B = qwen3(2560, 9728, 32, 36, True)
QWEN3_06B = qwen3(1024, 3072, 16, 28, True)
SMOLLM2_135M = qwen3(576, 1536, 9, 30, True) | {
    "model_type": "llama",
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49_152,
}
LLAMA_70B = qwen3(8192, 28672, 64, 80, False) | {"model_type": "llama", "vocab_size": 128_256}
QWEN3_30B_A3B = qwen3(2048, 6144, 32, 48, False) | {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def require_compiler(topology):
    if topology.partition(":")[0] not in GPUS and not find_spec("libtpu"):
        pytest.skip("libtpu is not installed")


def abstract_model(raw, topology, mesh=None):
    require_compiler(topology)
    devices = absent_devices(topology)
    placement = Placement(make_mesh(mesh, devices), Backend.pallas(devices[0]))
    return abstract(Transformer(transformer_config(raw), jnp.bfloat16, placement))


def published_drafters(target, raw, draft_model=QWEN3_06B):
    dense = raw | {"model_type": "qwen3"}
    drafters = jax.eval_shape(lambda target: published.drafters(target, dense, draft_model), target)
    return {name: drafter.map_networks(abstract) for name, drafter in drafters.items()}


def sizes_for(target, drafter, rows, slots):
    """With pages for all rows at their full length."""
    return Sizes(rows, slots, 16, 0, Capacity(target, drafter).paging(rows // target.placement.row_shards * slots))


def programs_for(target, drafter, rows, slots, scheduled=False):
    return Programs(blueprint_of(target, drafter, "auto", scheduled), sizes_for(target, drafter, rows, slots))


def lower_program(name, *arguments, **options):
    return programs_for(*arguments, **options).lower(name)


def compile_program(name, target, *arguments, **options):
    program = lower_program(name, target, *arguments, **options)
    return program.compile(compiler_options(program, target.placement))


def pool_shapes(target, drafter, rows, slots):
    """What a device holds of each cache, and one layer's part of it."""
    pools = jax.tree.leaves(programs_for(target, drafter, rows, slots).outline[1])
    pages = sizes_for(target, drafter, rows, slots).paging.pages
    return [(count, *x.shape[1:]) for x in pools for count in (x.shape[0] // target.placement.mesh.size, *pages)]


def kernels_in(instructions):
    calls = [
        i for i in instructions if re.search(r'custom_call_target="[^"]*(tpu_custom_call|mosaic_gpu)', i.attributes)
    ]
    return {name: sum(name in call.attributes for call in calls) for name in KERNELS}


def matrices(*networks):
    """The shapes that a device holds: of each stack, and of one of its layers."""
    shapes = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(networks)]
    return [shape[first:] for shape in shapes for first in range(len(shape) - 1) if min(shape[-2:]) >= 128]


def copies_of(instructions, shapes):
    """Copies, slices and transposes of one of the sizes. A TPU's moves to and from its fast memory, S(1), aside."""
    large = {("bf16", math.prod(shape)) for shape in shapes}

    def copies(i):
        if i.opcode == "fusion":
            return re.search(r"copy|transpose|^(loop|wrapped)_(dynamic_)?slice", i.name)
        return i.opcode in ("copy", "transpose", "slice", "dynamic-slice") or (
            i.opcode == "copy-start" and "S(1)" not in i.shape
        )

    return [i for i in instructions if copies(i) and i.arrays[0] in large]
