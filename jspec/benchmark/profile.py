"""What an `LLM`'s work costs, and how near that is to what the device can do."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from jspec import LLM, Draft, Drafter, Result
from jspec.engine import capacity
from jspec.models.linear import Table
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement
from pallas_kernels.matmul import matmul
from pallas_kernels.timing import Stopwatch, race, stopwatch

PROBE_BYTES = 1 << 30  # far more than any cache of a processor
SPARE_TOKENS = 512  # of a row's part of the pool: for a draft, and for its last page


class Filler(Drafter):
    """Fills a draft at no cost, so that a round takes the time of verifying it."""

    guesses: int = struct.field(pytree_node=False)

    @property
    def nodes(self) -> int:
        return self.guesses + 1

    def propose(self, target: Transformer, memory: Any, context: Any, depth: Any) -> tuple[Draft, Any]:
        tokens, levels = jnp.zeros((len(context.root), self.guesses), jnp.int32), self.draft_tokens
        draft = Draft.tree(context.root, tokens, jnp.arange(self.guesses).clip(max=levels - 1), depth=levels)
        return draft.replace(branches=self.guesses > levels), memory


def contender(target: Transformer, drafter: Any, rows: int, length: int, **settings: Any) -> LLM:
    """Its pool holds just these rows, so that many fit on one device, and by default it computes every prompt."""
    pool = -(-rows // target.placement.row_shards) * (length + SPARE_TOKENS)
    defaults: Any = {"prefix_cache": False, "cache_tokens": pool}
    return LLM(target, drafter, batch_size=rows, **defaults | settings)


@contextlib.contextmanager
def metered(llm: LLM) -> Iterator[Counter[str]]:
    """Afterwards, what it has yielded holds the growth of each total of `llm.usage`."""
    before, spent = asdict(llm.usage), Counter[str]()
    yield spent
    spent.update({name: total - before[name] for name, total in asdict(llm.usage).items()})


def round_stopwatch(llm: LLM, prompts: Any, rounds: int, **options: Any) -> Stopwatch:
    """The time of a round after these prompts, from this many, or from fewer if drafts are accepted."""
    settings: Any = {"temperature": 0, **options, "max_new_tokens": rounds + 1, "min_new_tokens": 0, "ignore_eos": True}

    def lap() -> float:
        with metered(llm) as spent:
            llm.generate(prompts, **settings)
        return spent["decode_seconds"] / max(1, spent["rounds"])

    llm.warm_up(prompts, **settings)
    return lap


def device_bytes(tree: Any) -> int:
    """Of arrays on the mesh, what one device holds."""
    arrays = [x for x in jax.tree.leaves(tree) if getattr(x, "sharding", None) is not None]
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def bandwidth_meter(placement: Placement) -> Callable[[], float]:
    """Measures the bytes a second that one device can read: the fastest of a sum and the products with a vector."""
    size = min(PROBE_BYTES, (capacity.free_bytes(placement) or PROBE_BYTES) // 4)
    inputs = {"x": jnp.ones((max(1, size // 4 // 4096), 4096), jnp.float32, device=placement.mesh.local_devices[0])}
    ways = {"sum": stopwatch(lambda x: x.sum(1), inputs), "product": stopwatch(lambda x: x @ x[0], inputs)}
    if placement.backend.is_native:
        ways["native"] = stopwatch(lambda x: matmul(x[:1], x, backend=placement.backend), inputs)
    return lambda: inputs["x"].nbytes / min(race(ways, 15).values())


@functools.cache
def bandwidth(placement: Placement) -> float:
    return bandwidth_meter(placement)()


def weight_traffic(model: Transformer) -> int | None:
    """What a pass reads of its weights on one device. For a mixture of experts, that depends on the routing."""
    if model.config.layer.experts:
        return None
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Table))
    return device_bytes([node for node in nodes if not isinstance(node, Table)])


def cache_traffic(model: Transformer, lengths: ArrayLike) -> float:
    """What passes over rows of these lengths read of their caches and states, on average over the devices."""
    total, placement, lengths = 0, model.placement, np.atleast_1d(lengths)
    for layer, window in zip(model.config.layers, model.config.windows, strict=True):
        if sizes := layer.recurrence:  # in float32, and written too
            total += 2 * 4 * len(lengths) * sizes.value_heads * sizes.key_dim * sizes.value_dim
        else:
            heads = max(layer.kv_heads, placement.size("tensor"))  # too few to split are copied
            total += 2 * int(lengths.clip(0, window).sum()) * heads * layer.head_dim * model.dtype.itemsize
    return total / placement.mesh.size


def bandwidth_share(model: Transformer, results: Sequence[Result], passes: int, seconds: float) -> float | None:
    """The least time in which the passes could read the model's weights and cache, over the time of decoding."""
    if (weights := weight_traffic(model)) is None or not seconds:
        return None
    lengths = [r.stats.prompt_tokens + np.cumsum(np.add(r.stats.accepted, 1)) for r in results]
    return (passes * weights + cache_traffic(model, np.concatenate(lengths))) / seconds / bandwidth(model.placement)
