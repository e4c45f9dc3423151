"""Both kernels on the device: checked against their definitions, and timed beside what JAX offers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.benchmark.shapes import Workload
from jspec.checkpoints.config import transformer_config
from jspec.parallel.traits import traits_of
from jspec.runtime.validation import first_line
from pallas_kernels import selfcheck
from pallas_kernels.backend import REFERENCE, XLA, Backend, round_up
from pallas_kernels.block_verify import block_verify
from pallas_kernels.timing import race, stopwatch
from pallas_kernels.tree_attention import tree_attention

NODES = 16
Contender = tuple[Callable[..., Any], dict[str, Any]]


def measure(workload: Workload, device: jax.Device, dtype: Any) -> Iterator[dict[str, Any]]:
    """On a CPU the TPU kernels are interpreted, so their times mean nothing."""
    pallas = Backend.pallas(device)
    layer, backends = transformer_config(workload.target).layer, {"Pallas": pallas, "XLA": XLA}
    heads: dict[str, Any] = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_dim": layer.head_dim}
    cases: dict[str, Any] = {
        f"{workload.length} tokens": [workload.length] * workload.rows,
        f"ragged, up to {workload.longest}": np.geomspace(NODES, workload.longest, workload.rows).round().astype(int),
    }
    tolerance, page = 1e-4 if dtype == jnp.float32 else 2e-2, traits_of(device).page

    def attention(case: str, inputs: dict[str, Any], others: dict[str, Contender]) -> Iterator[dict[str, Any]]:
        inputs = selfcheck.paged(inputs, page)
        contenders = {name: (partial(_attend, backend=x), inputs) for name, x in backends.items()} | others
        expected = jax.jit(partial(_attend, backend=REFERENCE))(**inputs)
        return _compare("tree attention", case, contenders, expected, tolerance)

    general = {"XLA, dense": "xla"} | ({"cuDNN": "cudnn"} if device.platform == "gpu" else {})
    for case, lengths in cases.items():
        slots = round_up(int(max(lengths)) + 128, page)
        inputs = selfcheck.attention_inputs(list(lengths), **heads, width=NODES, slots=slots, dtype=dtype)
        dense = _one_sequence(inputs)
        yield from attention(
            case, inputs, {name: (partial(_dense, implementation=x), dense) for name, x in general.items()}
        )

    offsets = np.cumsum([0, *(1 + 5 * np.arange(workload.rows) % NODES)], dtype=np.int32)
    packed = {"queries": inputs["queries"][: offsets[-1]], "row_offsets": offsets}
    yield from attention("the same, packed", inputs | packed, {})

    inputs = selfcheck.verification_inputs(rows=workload.rows, nodes=8, vocab=workload.target["vocab_size"])
    both: dict[str, Contender] = {name: (partial(block_verify, backend=x), inputs) for name, x in backends.items()}
    yield from _compare("block verification", "8 nodes", both, jax.jit(block_verify)(**inputs), 0.0)


def _compare(
    kernel: str, case: str, contenders: dict[str, Contender], expected: Any, tolerance: float
) -> Iterator[dict[str, Any]]:
    failures, laps = {}, {}
    for name, (function, inputs) in contenders.items():
        try:
            placed = jax.device_put(inputs)
            actual, wanted = (np.asarray(x, np.float32) for x in (jax.jit(function)(**placed), expected))
            if not np.allclose(actual, wanted, rtol=tolerance, atol=tolerance):
                raise ValueError(f"it differs from the definition by {np.abs(actual - wanted).max():.2g}")
            laps[name] = stopwatch(function, placed)
        except Exception as error:  # one contender's compiler must not end the run
            failures[name] = first_line(error)[:200]
    seconds = race(laps)
    best_other = min((x for name, x in seconds.items() if name != "Pallas"), default=None)
    for name in contenders:
        row = {"section": "kernels", "kernel": kernel, "case": case, "contender": name}
        if name in failures:
            yield row | {"failure": failures[name]}
        else:
            yield row | {"microseconds": 1e6 * seconds[name], "speedup": best_other and best_other / seconds[name]}


def _attend(**arguments: Any) -> jax.Array:
    return tree_attention(**arguments)[0]


def _one_sequence(inputs: dict[str, Any]) -> dict[str, Any]:
    """As general attention wants them: the block's keys in the cache, right after each row's own, and one mask."""
    lengths, (rows, _, slots, _) = inputs["lengths"], inputs["keys"].shape
    joined = {name: inputs[name].copy() for name in ("keys", "values")}
    mask = np.broadcast_to(np.arange(slots) < lengths[:, None, None], (rows, NODES, slots)).copy()
    for row, length in enumerate(lengths):
        mask[row, :, length : length + NODES] = inputs["mask"][row]
        for name, cache in joined.items():
            cache[row, :, length:] = 0
            cache[row, :, length : length + NODES] = inputs[f"block_{name}"][row]
    return {
        "query": inputs["queries"].reshape(rows, NODES, *inputs["queries"].shape[1:]),
        "key": joined["keys"].swapaxes(1, 2),
        "value": joined["values"].swapaxes(1, 2),
        "mask": mask[:, None],
        "query_seq_lengths": np.full(rows, NODES, np.int32),
        "key_value_seq_lengths": lengths + NODES,
    }


def _dense(**arguments: Any) -> jax.Array:
    with jax.default_matmul_precision("highest" if arguments["query"].dtype == jnp.float32 else "default"):
        return jax.lax.collapse(jax.nn.dot_product_attention(**arguments), 0, 2)
