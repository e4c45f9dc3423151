"""The programs that the host drives: make room, begin rows, prefill, and advance.

Between calls the state's caches have neither pools nor tables. The pools then outlive a change of sizes, and the tables
are the host's. Nor has the context its automata, so that every array of the state has an axis of rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from jspec.decoding.automata import Automata
from jspec.decoding.drafter import Drafter
from jspec.decoding.loop import run, with_draft
from jspec.decoding.prefill import read_packed
from jspec.decoding.sampling import Sampling
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.state import Prompts, State
from jspec.models.cache import Entries, KVCache, caches, map_caches, with_length
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel.mesh import AXES, Placement
from jspec.serving.constraints import stacked
from jspec.serving.jobs import IDLE, Report, Sizes
from jspec.serving.pages import Paging

NAMES = ("reserve", "allocate", "begin", "prefill", "advance")
REPORTED = 256  # the most tokens that a row gains in one call
POOLS, WHOLE = PartitionSpec(AXES), PartitionSpec()  # each device has pools of its own
Pools = list[Entries]


@jax.tree_util.register_pytree_node_class
class Models:
    """The target and the drafter, flattened once. Walking their modules at every call costs more than a round."""

    def __init__(self, target: Transformer, drafter: Drafter) -> None:
        self._leaves, self._structure = jax.tree.flatten((target, drafter))

    def unpack(self) -> tuple[Transformer, Drafter]:
        return jax.tree.unflatten(self._structure, self._leaves)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._leaves, self._structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Any) -> "Models":
        models = cls.__new__(cls)
        models._leaves, models._structure = list(leaves), structure
        return models


class Lanes(NamedTuple):
    """The rows of one prefill pass, on each shard. A lane that is not needed has a row past the last."""

    rows: Any
    tables: Any  # [lanes, kinds, columns]
    start: Any
    counts: Any
    cached: Any
    copies: Any  # [lanes, 2, kinds]: for a row that begins, a page to copy and where to

    @classmethod
    def idle(cls, sizes: Sizes, placement: Placement) -> "Lanes":
        most, kinds = 8 if placement.device.platform == "cpu" else 16, len(sizes.paging.pages)
        count = min(sizes.rows, most * placement.row_shards)
        fills = [((), sizes.rows), ((kinds, sizes.columns), -1), ((), 0), ((), 0), ((), False), ((2, kinds), -1)]
        return cls._make(np.full((count, *shape), x, bool if x is False else np.int32) for shape, x in fills)


def empty_state(target: Transformer, drafter: Drafter, prompts: Prompts, paging: Paging) -> State:
    """A drafter may fall behind, so its layers keep everything. That kind is the first, and windows are the last."""
    state = State.empty(target, drafter, prompts)
    config, last = target.config, len(paging.windows) - 1
    cached = (numbers for kind, numbers in config.stacks.items() if kind.has_entries)

    def paged(cache: KVCache) -> KVCache:
        kinds = tuple(last if config.windows[layer] else 0 for layer in next(cached))
        return cache.with_pool(kinds[: len(cache.kinds)], paging.pages, paging.page)

    cache = map_caches(paged, state.cache)
    memory = map_caches(lambda own: own.with_pool(own.kinds, paging.pages, paging.page), state.memory)
    return state.replace(cache=cache, memory=memory)


def _detached(state: State) -> tuple[State, Pools]:
    state = _under(state, None)
    return map_caches(lambda x: x.replace(entries=None, table=None), state), [x.entries for x in caches(state)]


def _under(state: State, automata: Automata | None) -> State:
    return state.replace(context=state.context.replace(automata=automata))


def _attached(state: State, pools: Pools, tables: Array) -> State:
    remaining = iter(pools)
    return map_caches(lambda cache: cache.replace(entries=next(remaining), table=tables), state)


def _mapped(function: Callable, models: Models, inputs: str, outputs: str) -> Callable:
    """Each letter says how an argument or a result is split: by rows, as pools are, or whole."""
    both = models.unpack()
    specs = {"r": both[0].placement.spec(("rows",)), "p": POOLS, "w": WHOLE}
    return on_devices(function, both, tuple(map(specs.get, inputs)), tuple(map(specs.get, outputs)))


@partial(jax.jit, static_argnames="paging")
def reserve(models: Models, idle: Prompts, paging: Paging) -> Pools:
    return _mapped(lambda *given: _detached(empty_state(*given, paging))[1:], models, "r", "p")(idle)[0]  # type: ignore[call-arg]


@partial(jax.jit, static_argnames="paging")
def allocate(
    models: Models, idle: Prompts, scheduler: Scheduler | None, automata: Automata | None, paging: Paging
) -> State:
    def on_device(
        target: Transformer, drafter: Drafter, idle: Prompts, scheduler: Scheduler | None, automata: Any
    ) -> tuple:
        state = _under(empty_state(target, drafter, idle, paging), automata)
        state = map_caches(lambda x: x.replace(table=x.table.repeat(len(paging.pages), 1)), state)
        return _detached(with_draft(target, drafter, state, scheduler))[:1]

    return _mapped(on_device, models, "rww", "r")(idle, scheduler, automata)[0]


@partial(jax.jit, donate_argnames=("state", "pools"), static_argnames="paging")
def begin(models: Models, state: State, pools: Pools, lanes: Lanes, prompts: Prompts, paging: Paging) -> tuple:
    """Gives rows their prompts, as if all before `lanes.start` had been read."""

    def on_device(target: Transformer, drafter: Drafter, state: State, pools: Pools, lanes: Lanes, prompts: Any) -> Any:
        new = _attached(empty_state(target, drafter, prompts, paging), pools, lanes.tables)
        copies = lanes.copies.swapaxes(0, 1)
        new, pools = _detached(map_caches(lambda x: x.with_copies(*copies).replace(length=lanes.start), new))
        return _with_rows(state, lanes.rows, new), pools

    return _mapped(on_device, models, "rprr", "rp")(state, pools, lanes, prompts)


@partial(jax.jit, donate_argnames=("state", "pools"))
def prefill(
    models: Models, state: State, pools: Pools, lanes: Lanes, automata: Automata | None
) -> tuple[State, Pools, Report]:
    def on_device(
        target: Transformer, drafter: Drafter, state: State, pools: Pools, lanes: Lanes, automata: Any
    ) -> tuple:
        before = _under(jax.tree.map(lambda x: x.at[lanes.rows].get(mode="clip"), state), automata)
        after = read_packed(target, drafter, _attached(before, pools, lanes.tables), lanes.counts, lanes.cached)
        after, pools = _detached(after)
        after, report = _reported(after, before.context.lengths, 1)
        return _with_rows(state, lanes.rows, after), pools, report

    return _mapped(on_device, models, "rprw", "rpr")(state, pools, lanes, automata)


@partial(jax.jit, donate_argnames=("state", "pools"), static_argnames="verifier")
def advance(
    models: Models,
    state: State,
    pools: Pools,
    tables: Array,
    live: Bool[Array, " rows"],
    limits: tuple,
    automata: Automata | None,
    verifier: str,
) -> tuple[State, Pools, Report, Scheduler | None]:
    """Runs the loop on the `live` rows, with its limit on rounds, its `min_active` and its scheduler.

    To the loop the others look finished and empty. They are left as they were, since some are half prefilled.
    """

    def on_device(target: Transformer, drafter: Drafter, state: State, pools: Pools, *rest: Any) -> tuple:
        tables, live, limits, automata = rest

        def where_live(new: Any, old: Any) -> Any:
            return jax.tree.map(lambda a, b: jnp.where(live.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)

        own = state.context
        context = own.replace(lengths=where_live(own.lengths, 1), sampling=where_live(own.sampling, Sampling()))
        masked = state.replace(context=context, record=state.record.replace(done=state.record.done | ~live))
        masked = map_caches(lambda cache: cache.replace(length=cache.length * live), masked)
        after, scheduler = run(target, drafter, _attached(_under(masked, automata), pools, tables), verifier, *limits)
        after, pools = _detached(after)
        cache = with_length(after.cache, where_live(after.cache.length, state.cache.length))  # the rest is untouched
        small = (x.replace(draft=None, cache=None) for x in (after, state))
        after = where_live(*small).replace(draft=after.draft, cache=cache)
        after, report = _reported(after, own.lengths, REPORTED)
        return after, pools, report, scheduler

    return _mapped(on_device, models, "rprrww", "rprw")(state, pools, tables, live, limits, automata)


def _with_rows(state: State, rows: Array, new: State) -> State:
    return jax.tree.map(lambda old, x: old.at[rows].set(x, mode="drop"), state, new)


def _reported(state: State, before: Int[Array, " rows"], width: int) -> tuple[State, Report]:
    """Rounds and routes are then counted afresh."""
    context, record = state.context, state.record
    new = jnp.arange(len(before))[:, None], before[:, None] + jnp.arange(width)
    by_token = jax.tree.map(lambda x: x.at[new].get(mode="clip"), {"logprobs": record.logprobs, "odds": record.odds})
    news = jax.tree.map(lambda x: x[:, :width] if x.ndim == 2 else x, record).replace(**by_token)
    held = jnp.stack([context.lengths, *(cache.length for cache in caches(state.memory))]).min(0)
    counts = jax.tree.map(jnp.zeros_like, {"rounds": record.rounds, "expert_load": record.expert_load})
    report = Report(context.lengths - before, context.read(before, width), news, held)
    return state.replace(record=record.replace(**counts)), report


def lower(name: str, models: Models, sizes: Sizes, verifier: str, scheduler: Scheduler | None) -> jax.stages.Lowered:
    """Abstract weights will do."""
    placement, paging = models.unpack()[0].placement, sizes.paging

    def placed(tree: Any, spec: PartitionSpec | None = None) -> Any:
        sharding = placement.sharding(("rows",)) if spec is None else NamedSharding(placement.mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    # Mosaic takes its GPU's architecture from the default device, and assumes Hopper if that is a CPU.
    absent = placement.device.platform == "gpu" and jax.default_backend() != "gpu"
    default = placement.device if absent else jax.config.jax_default_device
    with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh), jax.default_device(default):
        idle, scheduler = placed(sizes.prompts([IDLE] * sizes.rows)), placed(scheduler, WHOLE)
        automata = placed(stacked(sizes.tables), WHOLE)
        reserving = reserve.trace(models, idle, paging)
        allocating = allocate.trace(models, idle, scheduler, automata, paging)
        if name in ("reserve", "allocate"):
            return (reserving if name == "reserve" else allocating).lower()
        state, pools = placed(allocating.out_info), placed(reserving.out_info, POOLS)
        lanes = placed(Lanes.idle(sizes, placement))
        if name == "begin":
            prompts = placed(sizes.prompts([IDLE] * len(lanes.rows)))
            return begin.lower(models, state.replace(draft=None), pools, lanes, prompts, paging)
        if name == "prefill":
            return prefill.lower(models, state.replace(draft=None), pools, lanes, automata)
        tables = np.zeros((sizes.rows, *lanes.tables.shape[1:]), np.int32)
        limits = np.int32(0), np.int32(0), scheduler
        given = placed((tables, np.zeros(sizes.rows, bool)))
        return advance.lower(models, state, pools, *given, limits, automata, verifier)
