"""Random inputs for the kernels, and quick comparisons of a back end: with the definitions, and with XLA."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import DTypeLike

from pallas_kernels.backend import REFERENCE, XLA, Backend, round_up
from pallas_kernels.block_verify import block_verify
from pallas_kernels.cut_off import cut_off
from pallas_kernels.gated_matmul import FEWEST_OUTPUTS, gated_matmul
from pallas_kernels.matmul import XLA_COPIES_LAYERS, grouped_matmul, matmul, quantize
from pallas_kernels.matmul.native import rounded_inputs
from pallas_kernels.matmul.quantized import GROUP, Quantized, in_panels, pack, panel_for
from pallas_kernels.normalise import normalise
from pallas_kernels.pages import TILE, write_tiles
from pallas_kernels.timing import race, stopwatch
from pallas_kernels.tree_attention import tree_attention

Inputs = dict[str, Any]
TIMED_OUTPUTS = 12_288  # so that a layer takes 100 MB, and no GPU reads it from its L2 cache


def attention_inputs(
    lengths: list[int], *, heads: int, kv_heads: int, head_dim: int, width: int, slots: int, dtype: DTypeLike
) -> Inputs:
    """Ragged rows with a random mask, and NaN in every slot that must not be read."""
    random = np.random.default_rng(0)
    rows = len(lengths)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))

    keys, values = normal(2, rows, kv_heads, slots, head_dim)
    for row, length in enumerate(lengths):
        keys[row, :, length:] = values[row, :, length:] = np.nan
    return {
        "queries": normal(rows * width, heads, head_dim),
        "block_keys": normal(rows, kv_heads, width, head_dim),
        "block_values": normal(rows, kv_heads, width, head_dim),
        "mask": (random.random((rows, width, width)) < 0.5) | np.eye(width, dtype=bool),
        "keys": keys,
        "values": values,
        "lengths": np.array(lengths, np.int32),
    }


def paged(inputs: Inputs, page: int) -> Inputs:
    """The same cache, cut into pages that lie in a random order."""
    order = np.random.default_rng(0).permutation(len(inputs["keys"]) * inputs["keys"].shape[2] // page)
    pools = {x: rearrange(inputs[x], "r k (c p) d -> (r c) k p d", p=page)[order] for x in ("keys", "values")}
    return inputs | pools | {"table": np.argsort(order).astype(np.int32).reshape(len(inputs["keys"]), -1)}


def verification_inputs(*, rows: int, nodes: int, vocab: int) -> Inputs:
    """Chains of every length, from a drafter close enough to the target that some tokens pass and some fail."""
    random = np.random.default_rng(0)
    target = 3 * random.standard_normal((rows, nodes, vocab), np.float32)
    draft = target + random.standard_normal(target.shape, np.float32)
    return {
        "target_logits": target,
        "draft_logits": draft,
        "tokens": (draft + random.gumbel(size=draft.shape)).argmax(-1)[:, :-1].astype(np.int32),
        "lengths": nodes - 1 - np.arange(rows, dtype=np.int32) % nodes,
        "uniforms": random.random((rows, nodes - 1), np.float32),
        "gumbels": random.gumbel(size=(rows, vocab)).astype(np.float32),
    }


def filter_inputs(vocab: int) -> Inputs:
    """Cut-offs within the shortlist and beyond it. Logits are rounded, so that no sum's last bit decides one."""
    spread = np.array([3, 3, 3, 0.5, 3, 3], np.float32)[:, None]
    logits = (8 * spread * np.random.default_rng(0).standard_normal((6, vocab), np.float32)).round() / 8
    return {
        "logits": logits - logits.max(1, keepdims=True),
        "top_k": np.array([20, 50, 0, 0, vocab // 2, 0], np.int32),
        "top_p": np.array([0.9, 1, 0.5, 0.9, 1, 1], np.float32),
    }


def product_inputs(tokens: tuple[int, ...], outputs: int, inputs: int, *, int8: bool, **others: Any) -> Inputs:
    """With a stack of three layers in bfloat16. Every group of int8 weights has a scale of its own."""
    random, dtype = np.random.default_rng(0), jnp.dtype(jnp.bfloat16)
    levels: Any = np.frombuffer(random.bytes(3 * outputs * inputs), np.int8).reshape(3, outputs, inputs)
    unit = np.float32(inputs**-0.5 / 64)
    scales: Any = (unit * random.uniform(-1, 1, (3, outputs, inputs // GROUP))).astype(dtype)
    weights = Quantized(levels, scales, outputs, inputs, 1, dtype) if int8 else (unit * levels).astype(dtype)
    return {"x": random.standard_normal((*tokens, inputs), np.float32), "weights": weights, **others}


def random_quantized(
    outputs: int, inputs: int, bits: int, group: int, kind: str, panel: int = 1, dtype: DTypeLike = jnp.bfloat16
) -> Quantized:
    """Three layers of whole groups, with float32 scales. The `kind` is "floats", "zeros", or "ordered" with zeros."""
    random, most = np.random.default_rng(0), (1 << bits - 1) - 1
    lines, groups = 3 * round_up(outputs, panel), round_up(inputs, group) // group
    lowest = -most - (kind != "floats" or bits == 8)
    fields = random.integers(lowest, most, (lines, groups * group), np.int8, endpoint=True)
    zeros = random.integers(lowest, most, (lines, groups), np.int8, endpoint=True)
    scales = (random.uniform(-1, 1, (lines, groups)) / (most * inputs**0.5)).astype(np.float32)
    if kind == "floats" and bits == 8:
        fields[fields & 127 == 127] = 0  # which is no number
    order = np.stack([random.permutation(inputs)[None] for _ in range(3)]).astype(np.int32)
    arrays = pack(fields, bits, panel), in_panels(scales, panel), in_panels(zeros, panel)
    values, scales, zeros = (x.reshape(3, -1, x.shape[-1]) for x in arrays)
    extras: Any = {"floats": {"floating": True}, "zeros": {"zeros": zeros}, "ordered": {"zeros": zeros, "order": order}}
    return Quantized(values, scales, outputs, inputs, panel, jnp.dtype(dtype), group=group, **extras[kind])


def _unpacking_cases(_: object) -> list[Inputs]:
    x = np.random.default_rng(0).standard_normal((5, 1024), np.float32)
    forms = (4, 128, "zeros"), (4, 32, "floats"), (8, 128, "floats")
    cases = [{"x": x, "weights": random_quantized(200, 1024, *form), "layer": 1} for form in forms]
    return [*cases, cases[0] | {"x": np.tile(x, (26, 1))}]  # a TPU has another kernel for as many tokens as prefill's


class Shape(NamedTuple):
    """What the kernels need to know of a model."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: DTypeLike


class Check(NamedTuple):
    kernel: Callable[..., Any]  # takes the inputs and `backend` by keyword
    compared: Callable[[Shape], list[Inputs]]  # with the definition
    timed: Callable[[Shape], Inputs] | None  # against XLA
    tolerance: tuple[float, float] = (1e-4, 2e-2)  # for a model in float32, and in bfloat16
    backends: tuple[str, ...] = ("tpu", "gpu")  # that have a version of it


def _attention_cases(shape: Shape) -> list[Inputs]:
    inputs = paged(attention_inputs([0, 77, 600], **shape._asdict(), width=5, slots=640), 64)
    packed = {"row_offsets": np.array([0, 2, 7, 8], np.int32), "window_start": np.full((3, 5), 40, np.int32)}
    if 2 * shape.head_dim > 128:
        return [inputs, inputs | packed]
    side_by_side = {"keys": np.concatenate([inputs["keys"], inputs["values"]], axis=3), "values": None}  # as on a TPU
    return [inputs, inputs | packed | side_by_side]


def _gated_inputs(_: Shape) -> list[Inputs]:
    inputs = product_inputs((300,), FEWEST_OUTPUTS, 512, int8=False, layer=1, count=140)
    gate = inputs.pop("weights")
    return [inputs | {"gate": gate, "up": gate[::-1, ::-1]}]


def _tile_inputs(shape: Shape) -> Inputs:
    """Eight layers, each with two pages. The last tile has no page."""
    random, dtype = np.random.default_rng(0), jnp.dtype(shape.dtype)

    def pair(*sizes: int) -> list[np.ndarray]:
        return list(random.standard_normal((2, *sizes, shape.head_dim), np.float32).astype(dtype))

    return {
        "pools": pair(16, shape.kv_heads, 4 * TILE),
        "tiles": pair(8, 4, shape.kv_heads, TILE),
        "pages": np.array([[2 * layer + 1, 2 * layer, 2 * layer, -1] for layer in range(8)], np.int32),
        "places": np.array([3, 0, 1, 2], np.int32),
        "fresh": random.random((4, TILE)) < 0.5,
    }


def _tile_cases(shape: Shape) -> list[Inputs]:
    """Layers with pages of their own, and layers that are alike."""
    inputs = _tile_inputs(shape)
    return [inputs, inputs | {"pages": inputs["pages"][0]}]


# By the name that a kernel gives to `Backend.of`.
CHECKS = {
    "tree_attention": Check(
        tree_attention,
        _attention_cases,
        lambda shape: attention_inputs([100, 400, 900, 2000], **shape._asdict(), width=8, slots=2304),
    ),
    "block_verify": Check(
        block_verify,
        lambda _: [verification_inputs(rows=8, nodes=4, vocab=20_000)],
        lambda _: verification_inputs(rows=4, nodes=8, vocab=128_000),
        tolerance=(0, 0),
    ),
    "cut_off": Check(partial(cut_off, branch=False), lambda _: [filter_inputs(20_000)], None, (0, 0), ("gpu",)),
    "short_matmul": Check(
        matmul,
        lambda _: [product_inputs((5,), 200, 4096, int8=False, layer=1)],
        lambda _: product_inputs((8,), TIMED_OUTPUTS, 4096, int8=False, layer=1),
        tolerance=(1e-3, 1e-3),
        backends=("gpu",),
    ),
    "live_matmul": Check(
        matmul,
        lambda _: [product_inputs((200,), 200, 1024, int8=False, layer=1, count=77)],
        lambda _: product_inputs((1024,), 4096, 2048, int8=False, layer=1, count=32),
        tolerance=(1e-3, 1e-3),
        backends=("gpu",),
    ),
    "long_matmul": Check(
        matmul,
        lambda _: [product_inputs((200,), 200, 1024, int8=False, layer=1)],
        lambda _: product_inputs((1024,), 4096, 4096, int8=False, layer=1),
        tolerance=(1e-3, 1e-3),
        backends=("gpu",) if XLA_COPIES_LAYERS else (),
    ),
    "quantized_matmul": Check(
        matmul,
        lambda _: [product_inputs((5,), 200, 4608, int8=True, layer=1)],
        lambda _: product_inputs((8,), 2 * TIMED_OUTPUTS, 4096, int8=True, layer=1),
        tolerance=(2e-2, 2e-2),  # XLA may leave a widened weight unrounded
    ),
    "unpacking_matmul": Check(matmul, _unpacking_cases, None, (2e-2, 2e-2)),
    "grouped_matmul": Check(
        grouped_matmul,
        lambda _: [product_inputs((4, 8), 200, 768, int8=x, layers=np.array([2, -1, 0, 0])) for x in (False, True)],
        None,
        tolerance=(2e-2, 2e-2),
    ),
    "gated_matmul": Check(gated_matmul, _gated_inputs, None, (2e-2, 2e-2), ("gpu",)),
    "write_tiles": Check(write_tiles, _tile_cases, None, (0, 0), ("tpu",)),
}


def compare(name: str, backend: Backend, device: jax.Device, shape: Shape) -> None:
    """Raises AssertionError if this kernel of the back end differs from its definition on the device."""
    check = CHECKS[name]
    tolerance = check.tolerance[shape.dtype != jnp.float32]
    for inputs in jax.device_put(check.compared(shape), device):
        both = (jax.jit(partial(check.kernel, backend=which))(**inputs) for which in (backend, REFERENCE))
        for pair in zip(*map(jax.tree.leaves, both), strict=True):
            got, wanted = (np.asarray(x, np.float32) for x in pair)
            if not np.allclose(got, wanted, rtol=tolerance, atol=tolerance):
                raise AssertionError("it differs from its definition")


def slower_than_xla(name: str, backend: Backend, device: jax.Device, shape: Shape) -> bool:
    """Whether this kernel loses on the device by more than noise."""
    check = CHECKS[name]
    if check.timed is None:
        return False
    inputs, both = jax.device_put(check.timed(shape), device), {"own": backend, "xla": XLA}
    seconds = race({side: stopwatch(partial(check.kernel, backend=which), inputs) for side, which in both.items()})
    return seconds["own"] > 1.05 * seconds["xla"]


def native(backend: Backend, device: jax.Device) -> bool:
    """Compares all of the native kernels with their definitions, in one small program."""
    attention = attention_inputs([0, 77], heads=4, kv_heads=2, head_dim=40, width=3, slots=80, dtype=jnp.bfloat16)
    weights = np.random.default_rng(0).standard_normal((2, 32, 64), np.float32) / 8

    def everything(weights: jax.Array, attention: Inputs, backend: Backend) -> list[jax.Array]:
        x = rounded_inputs(weights[0])  # so that the native product's own rounding changes nothing
        stacks = [weights, weights.astype(jnp.bfloat16), quantize(weights, 8, panel)]
        products = [matmul(x, stack, 1, 13, backend=backend) for stack in stacks]
        return [*products, normalise(x, x, 1, eps=1e-6, backend=backend), *tree_attention(**attention, backend=backend)]

    panel = panel_for(backend)
    both = jax.jit(lambda *inputs: [everything(inputs[0], inputs[1], which) for which in (backend, REFERENCE)])
    for got, wanted in zip(*both(*jax.device_put((weights, paged(attention, 16)), device)), strict=True):
        if not np.allclose(got, wanted, rtol=2e-2, atol=2e-2):
            raise AssertionError(f"the native {backend.build} kernels differ from their definitions")
    return True
