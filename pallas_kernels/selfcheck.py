"""Random inputs for the kernels, and quick comparisons of a back end: with the definitions, and with XLA."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import DTypeLike

from pallas_kernels.backend import REFERENCE, XLA, Backend
from pallas_kernels.block_verify import block_verify
from pallas_kernels.matmul import matmul, panel_for, quantize
from pallas_kernels.normalise import normalise
from pallas_kernels.timing import race, stopwatch
from pallas_kernels.tree_attention import tree_attention


def attention_inputs(
    lengths: list[int], *, heads: int, kv_heads: int, head_dim: int, width: int, slots: int, dtype: DTypeLike
) -> dict[str, Any]:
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


def paged(inputs: dict[str, Any], page: int) -> dict[str, Any]:
    """The same cache, cut into pages that lie in a random order."""
    order = np.random.default_rng(0).permutation(len(inputs["keys"]) * inputs["keys"].shape[2] // page)
    pools = {x: rearrange(inputs[x], "r k (c p) d -> (r c) k p d", p=page)[order] for x in ("keys", "values")}
    return inputs | pools | {"table": np.argsort(order).astype(np.int32).reshape(len(inputs["keys"]), -1)}


def verification_inputs(*, rows: int, nodes: int, vocab: int) -> dict[str, Any]:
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


def compare(backend: Backend, device: jax.Device, *, dtype: DTypeLike, **heads: int) -> None:
    """Raises AssertionError if a kernel of the back end differs from its definition on this device."""
    attention = paged(attention_inputs([0, 77, 600], **heads, width=5, slots=640, dtype=dtype), 64)
    packed = {"row_offsets": np.array([0, 2, 7, 8], np.int32), "window_start": np.full((3, 5), 40, np.int32)}
    cases: list[tuple[Any, Any, float]] = [
        *((tree_attention, attention | more, 1e-4 if dtype == jnp.float32 else 2e-2) for more in ({}, packed)),
        (block_verify, verification_inputs(rows=8, nodes=4, vocab=20_000), 0.0),
    ]
    for kernel, inputs, tolerance in cases:
        placed = jax.device_put(inputs, device)
        actual, expected = (jax.jit(partial(kernel, backend=which))(**placed) for which in (backend, REFERENCE))
        for got, wanted in zip(actual, expected, strict=True):
            if not np.allclose(got, wanted, rtol=tolerance, atol=tolerance):
                raise AssertionError(f"{kernel.__name__} differs from its definition")


def native(backend: Backend, device: jax.Device) -> bool:
    """The same for the native kernels, in one small program."""
    attention = attention_inputs([0, 77], heads=4, kv_heads=2, head_dim=40, width=3, slots=80, dtype=jnp.bfloat16)
    weights = np.random.default_rng(0).standard_normal((2, 32, 64), np.float32) / 8

    def everything(weights: jax.Array, attention: dict[str, Any], backend: Backend) -> list[jax.Array]:
        x, stacks = weights[0], [weights, weights.astype(jnp.bfloat16), quantize(weights, 8, panel)]
        products = [matmul(x, stack, 1, 13, backend=backend) for stack in stacks]
        return [*products, normalise(x, x, 1, eps=1e-6, backend=backend), *tree_attention(**attention, backend=backend)]

    panel = panel_for(backend)
    both = jax.jit(lambda *inputs: [everything(inputs[0], inputs[1], which) for which in (backend, REFERENCE)])
    for got, wanted in zip(*both(*jax.device_put((weights, paged(attention, 16)), device)), strict=True):
        if not np.allclose(got, wanted, rtol=2e-2, atol=2e-2):
            raise AssertionError(f"the native {backend.build} kernels differ from their definitions")
    return True


def slower_than_xla(backend: Backend, device: jax.Device, *, dtype: DTypeLike, **heads: int) -> list[str]:
    """The kernels that lose on this device by more than noise, on a few ragged rows."""
    attention = attention_inputs([100, 400, 900, 2000], **heads, width=8, slots=2304, dtype=dtype)
    cases: Any = {tree_attention: attention, block_verify: verification_inputs(rows=4, nodes=8, vocab=128_000)}

    def loses(kernel: Any, inputs: dict[str, Any]) -> bool:
        placed, both = jax.device_put(inputs, device), {"own": backend, "xla": XLA}
        seconds = race({name: stopwatch(partial(kernel, backend=which), placed) for name, which in both.items()})
        return seconds["own"] > 1.05 * seconds["xla"]

    return [kernel.__name__ for kernel, inputs in cases.items() if loses(kernel, inputs)]
