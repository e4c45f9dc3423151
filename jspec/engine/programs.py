"""The two programs that the host drives: a pass of prefill, and rounds of decoding.

Two more are compiled only when they would help: a large pass of prefill, for long or many prompts, and rounds without
drafts, for a drafter that turns out not to pay.

Their arguments are flat lists of arrays, so that a program from the disk runs without anything being traced. Between
steps the caches have neither pools nor tables: the pools outlive a change of sizes, and the tables are the host's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from jspec.decoding.context import Context
from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder
from jspec.decoding.loop import run, with_draft
from jspec.decoding.prefill import read_chunks
from jspec.decoding.sampling import Sampling
from jspec.decoding.scheduler import Scheduler, Tally
from jspec.decoding.state import LoopState, Prompts
from jspec.engine.device import Limits
from jspec.engine.inputs import IDLE, Schedule, prefill_inputs, prompts_of, rounds_inputs
from jspec.engine.messages import Message
from jspec.engine.pages import Paging
from jspec.engine.sequence import Progress
from jspec.engine.sizes import Sizes
from jspec.models.cache import KVCache, Pools, caches, map_caches, with_length
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel.mesh import AXES, ROW_AXES, Placement

POOLS = PartitionSpec(AXES)  # each device has pools of its own
WHOLE = PartitionSpec()


class Arrays(NamedTuple):
    """What stays on the devices from step to step. A program consumes it, and returns the next."""

    rows: list[Array]  # each row's text, settings, record and drafter's memory
    cache: list[Array]  # what the target's cache has for each row: its length, and any recurrent state
    draft: list[Array]  # the scheduler's last, which prefill leaves alone
    pools: list[Array]
    shared: list[Array]  # the drafter's shared state, with a first axis of shards


class Blueprint(NamedTuple):
    """All that the programs depend on, beside their sizes. The weights are only shapes."""

    target: Transformer
    drafter: Drafter
    verifier: str
    limits: Limits

    @property
    def placement(self) -> Placement:
        return self.target.placement

    def ladder(self, sizes: Sizes) -> Ladder:
        whole_drafts = self.verifier in ("block", "token")  # which a seeded sequence then needs
        ladder = Ladder.of(sizes.rows // self.limits.shards, self.drafter.nodes, self.placement, whole_drafts)
        return ladder if self.placement.branching else ladder._replace(depths=self.drafter.depths)

    def blank_scheduler(self, sizes: Sizes) -> Scheduler | None:
        if not self.limits.scheduled:
            return None
        return Scheduler.indifferent(self.ladder(sizes), self.drafter.draft_steps)


class SchedulerReport(NamedTuple):
    """What the scheduler has done in a step, and how deep it would draft next."""

    tally: Tally
    depth: Any
    paying_depth: Any  # less than `depth` if that is a probe


class Messages:
    """The layouts of what the two programs take from the host, and give back."""

    def __init__(self, blueprint: Blueprint, sizes: Sizes) -> None:
        limits = blueprint.limits
        scheduler = blueprint.blank_scheduler(sizes)
        schedule = report = None
        if scheduler is not None:
            schedule = Schedule(scheduler.costs, scheduler.pinned)
            blank = SchedulerReport(scheduler.tally, np.int32(0), np.int32(0))
            report = jax.tree.map(lambda x: np.stack([x] * limits.shards), blank)
        lanes = prefill_inputs(sizes, limits, [])
        config = blueprint.target.config
        routes = (config.num_layers, config.layer.experts) if config.layer.experts else None

        self.to_prefill = Message(lanes, limits.shards)
        self.from_prefill = Message(_blank_progress(len(lanes.rows), 1, sizes.top, routes), limits.shards)
        self.to_rounds = Message(rounds_inputs(sizes, limits, [], 0, 0, schedule), limits.shards)
        progress = _blank_progress(sizes.rows, sizes.reported_tokens, sizes.top, routes)
        self.from_rounds = Message((progress, report), limits.shards)


class Programs:
    """Traces the programs of one size."""

    def __init__(self, blueprint: Blueprint, sizes: Sizes) -> None:
        self.blueprint = blueprint
        self.sizes = sizes
        self.messages = Messages(blueprint, sizes)
        self._placement = blueprint.placement
        self._by_row = self._placement.spec(("rows",))
        self._array_specs = Arrays(self._by_row, self._by_row, self._by_row, POOLS, self._by_row)  # type: ignore[arg-type]
        self._shared = shared_outline(blueprint.target, blueprint.drafter)
        self._weights, self._models = jax.tree.flatten((blueprint.target, blueprint.drafter))
        self._scheduler, self._scheduler_structure = jax.tree.flatten(blueprint.blank_scheduler(sizes))

    def trace(self, name: str) -> jax.stages.Traced:
        """`name` is "prefill", "large_prefill", "rounds" or "plain_rounds".

        Each takes weights, `Arrays` and a message, and returns the `Arrays` and a message. Rounds also take the
        scheduler last, and return it.
        """
        shards = self.blueprint.limits.shards
        shared: list[Any] = [jax.ShapeDtypeStruct((shards, *x.shape), x.dtype) for x in jax.tree.leaves(self._shared)]
        arrays = self._placed(_flattened(*self.outline)._replace(shared=shared), self._array_specs)
        with lowering_for(self._placement):
            if name in ("prefill", "large_prefill"):
                width = self.blueprint.limits.pass_tokens if name == "prefill" else self.sizes.large_pass
                message = self._abstract_message(self.messages.to_prefill)
                program = self._program(functools.partial(self._prefill, width=width), name, ())
                return program.trace(self._weights, arrays._replace(draft=[]), message)
            message = self._abstract_message(self.messages.to_rounds)
            program = self._program(functools.partial(self._rounds, may_draft=name == "rounds"), name, (WHOLE,))
            return program.trace(self._weights, arrays, message, self._placed(self._scheduler, WHOLE))

    def lower(self, name: str) -> jax.stages.Lowered:
        traced = self.trace(name)
        with lowering_for(self._placement):
            return traced.lower()

    @functools.cached_property
    def outline(self) -> tuple[LoopState, list[Pools]]:
        """The shapes of all rows' state and of the pools, over all devices."""
        sizes = self.sizes

        def on_device(target: Transformer, drafter: Drafter, prompts: Prompts, scheduler: Any) -> Any:
            state = empty_state(target, drafter, prompts, sizes)
            kinds = len(sizes.paging.pages)
            state = map_caches(lambda cache: cache.replace(table=cache.table.repeat(kinds, 1)), state)
            state = with_draft(target, drafter, state.replace(shared=drafter.start_shared(target)), scheduler)
            return _detached(state.replace(shared=None))

        def shapes(models: tuple[Transformer, Drafter], *arguments: Any) -> Any:
            return on_devices(on_device, models, (self._by_row, WHOLE), (self._by_row, POOLS))(*arguments)

        blueprint = self.blueprint
        prompts = prompts_of(sizes, [IDLE] * sizes.rows, blueprint.limits.round_tokens)
        arguments = prompts, blueprint.blank_scheduler(sizes)
        with lowering_for(self._placement):
            return jax.eval_shape(shapes, (blueprint.target, blueprint.drafter), *arguments)

    def _prefill(
        self, target: Transformer, drafter: Drafter, arrays: Arrays, message: Array, width: int
    ) -> tuple[Arrays, Array]:
        inputs = self.messages.to_prefill.unpack_on_device(message)
        state, pools = self._unflattened(arrays)

        lanes = jax.tree.map(lambda x: x.at[inputs.rows].get(mode="clip"), state)
        empty, _ = _detached(empty_state(target, drafter, inputs.prompts, self.sizes))
        empty = map_caches(lambda cache: cache.replace(length=inputs.start), empty)
        cache = _where(inputs.begins & ~inputs.restored, empty.cache, lanes.cache)
        lanes = _where(inputs.begins, empty, lanes).replace(cache=with_length(cache, inputs.start))

        lanes = _attached(lanes, pools, inputs.tables).replace(shared=self._own_shared(arrays))
        lanes = map_caches(lambda cache: cache.with_copies(inputs.copies[:, 0], inputs.copies[:, 1]), lanes)
        lanes, pools = _detached(read_chunks(target, drafter, lanes, inputs.counts, inputs.drafter_only, width))

        shared = lanes.shared
        lanes, progress = _reported(lanes.replace(shared=None), 1)
        state = jax.tree.map(lambda old, new: old.at[inputs.rows].set(new, mode="drop"), state, lanes)
        message = self._gathered(self.messages.from_prefill.pack_on_device(progress))
        return _flattened(state.replace(shared=shared), pools), message

    def _rounds(
        self,
        target: Transformer,
        drafter: Drafter,
        arrays: Arrays,
        message: Array,
        scheduler_leaves: list[Array],
        *,
        may_draft: bool,
    ) -> tuple[Arrays, Array, list[Array]]:
        """To the loop, rows that are not live look finished. They stay as they were, since some are in prefill."""
        inputs = self.messages.to_rounds.unpack_on_device(message)
        before, pools = self._unflattened(arrays)
        live = inputs.live
        scheduler = jax.tree.unflatten(self._scheduler_structure, scheduler_leaves)
        if inputs.schedule is not None:
            schedule = jax.tree.map(lambda x: x[0], inputs.schedule)
            scheduler = scheduler.replace(costs=schedule.costs, pinned=schedule.pinned, may_draft=may_draft)

        record = before.record.replace(done=before.record.done | ~live)
        state = before.replace(context=_idle_unless(live, before.context), record=record)
        state = map_caches(lambda cache: cache.replace(length=cache.length * live), state)
        state = _attached(state, pools, inputs.tables).replace(shared=self._own_shared(arrays))
        verifier = self.blueprint.verifier
        state, scheduler = run(target, drafter, state, verifier, inputs.rounds[0], inputs.min_active[0], scheduler)
        report = None
        if scheduler is not None:
            coming = scheduler.plan(state, True, self._placement)
            report = SchedulerReport(scheduler.tally, coming.depth, coming.paying_depth)
        state, pools = _detached(state)

        # The loop commits nothing to a finished row, so its large arrays need no restoring.
        context = before.context.replace(
            tokens=state.context.tokens,
            counts=state.context.counts,
            lengths=jnp.where(live, state.context.lengths, before.context.lengths),
            constraints=_where(live, state.context.constraints, before.context.constraints),
        )
        state = state.replace(
            context=context,
            record=state.record.replace(done=jnp.where(live, state.record.done, before.record.done)),
            cache=with_length(state.cache, jnp.where(live, state.cache.length, before.cache.length)),
            memory=_where(live, state.memory, before.memory),
        )
        state, progress = _reported(state, self.sizes.reported_tokens)
        message = self._gathered(self.messages.from_rounds.pack_on_device((progress, report)))
        return _flattened(state, pools), message, jax.tree.leaves(scheduler)

    def _program(self, on_device: Callable[..., Any], name: str, scheduler_spec: tuple[PartitionSpec, ...]) -> Any:
        in_specs = (self._array_specs, self._by_row, *scheduler_spec)
        out_specs = (self._array_specs, WHOLE, *scheduler_spec)

        def program(weights: list[Array], *arguments: Any) -> Any:
            return on_devices(on_device, jax.tree.unflatten(self._models, weights), in_specs, out_specs)(*arguments)

        program.__name__ = name
        out_shardings = jax.tree.map(functools.partial(NamedSharding, self._placement.mesh), out_specs)
        return jax.jit(program, donate_argnums=1, out_shardings=out_shardings)

    def _gathered(self, message: Int[Array, "1 words"]) -> Int[Array, "shards words"]:
        """Gives every device the lines of all shards, so that no host has to ask another."""
        if self._placement.row_shards == 1:
            return message
        with jax.named_scope("over_rows"):
            return lax.all_gather(message, ROW_AXES, tiled=True)

    def _unflattened(self, arrays: Arrays) -> tuple[LoopState, list[Pools]]:
        outline, pools = self.outline

        def like(tree: Any, leaves: list[Array]) -> Any:
            return jax.tree.unflatten(jax.tree.structure(tree), leaves)

        state = like(outline.replace(cache=None, draft=None), arrays.rows)
        draft = like(outline.draft, arrays.draft) if arrays.draft else None
        return state.replace(cache=like(outline.cache, arrays.cache), draft=draft), like(pools, arrays.pools)

    def _own_shared(self, arrays: Arrays) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._shared), [x[0] for x in arrays.shared])

    def _placed(self, tree: Any, specs: Any) -> Any:
        def abstract(spec: PartitionSpec, leaves: Any) -> Any:
            sharding = NamedSharding(self._placement.mesh, spec)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=sharding), leaves)

        return jax.tree.map(abstract, specs, tree)

    def _abstract_message(self, message: Message) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(message.shape, np.int32, sharding=self._placement.sharding(("rows",)))


@contextlib.contextmanager
def lowering_for(placement: Placement) -> Iterator[None]:
    """The devices need not be there."""
    # Mosaic takes its GPU's architecture from the default device, and assumes Hopper if that is a CPU.
    is_absent_gpu = placement.device.platform == "gpu" and jax.default_backend() != "gpu"
    default = placement.device if is_absent_gpu else jax.config.jax_default_device
    with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh), jax.default_device(default):
        yield


def shared_outline(target: Transformer, drafter: Drafter) -> Any:
    """The shapes of the drafter's shared state on one device, or None."""
    if type(drafter).start_shared is Drafter.start_shared:  # which spares walking the models
        return None
    return jax.eval_shape(type(drafter).start_shared, drafter, target)


def shared_state_program(blueprint: Blueprint) -> jax.stages.Lowered:
    """Takes the weights, and makes `Arrays.shared` as it is before anything is taught."""
    placement = blueprint.placement
    weights, models = jax.tree.flatten((blueprint.target, blueprint.drafter))

    def on_device(target: Transformer, drafter: Drafter) -> list[Array]:
        return [x[None] for x in jax.tree.leaves(drafter.start_shared(target))]

    def start_shared(weights: list[Array]) -> list[Array]:
        return on_devices(on_device, jax.tree.unflatten(models, weights), (), placement.spec(("rows",)))()

    with lowering_for(placement):
        return jax.jit(start_shared, out_shardings=placement.sharding(("rows",))).lower(weights)


def empty_state(target: Transformer, drafter: Drafter, prompts: Prompts, sizes: Sizes) -> LoopState:
    """A drafter may fall behind, so its layers keep everything. That kind is the first, and windows are the last."""
    state = LoopState.empty(target, drafter, prompts, sizes.reported_tokens).replace(shared=None)
    return with_paging(target, state, sizes.paging)


def with_paging(target: Transformer, state: LoopState, paging: Paging) -> LoopState:
    config = target.config
    window_kind = len(paging.windows) - 1
    cached_stacks = (layers for kind, layers in config.stacks.items() if kind.has_entries)

    def paged_target(cache: KVCache) -> KVCache:
        kinds = tuple(window_kind if config.windows[layer] else 0 for layer in next(cached_stacks))
        return cache.with_pool(kinds[: len(cache.kinds)], paging.pages, paging.page)

    def paged_drafter(cache: KVCache) -> KVCache:
        return cache.with_pool(cache.kinds, paging.pages, paging.page)

    return state.replace(cache=map_caches(paged_target, state.cache), memory=map_caches(paged_drafter, state.memory))


def _flattened(state: LoopState, pools: list[Pools]) -> Arrays:
    rows = jax.tree.leaves(state.replace(cache=None, draft=None, shared=None))
    shared = [x[None] for x in jax.tree.leaves(state.shared)]
    return Arrays(rows, jax.tree.leaves(state.cache), jax.tree.leaves(state.draft), jax.tree.leaves(pools), shared)


def _attached(state: LoopState, pools: list[Pools], tables: Array) -> LoopState:
    remaining = iter(pools)
    return map_caches(lambda cache: cache.replace(entries=next(remaining), table=tables), state)


def _detached(state: LoopState) -> tuple[LoopState, list[Pools]]:
    """Leaves only arrays that have an axis of rows."""
    pools = [cache.entries for cache in caches(state)]
    return map_caches(lambda cache: cache.replace(entries=None, table=None), state), pools


def _where(rows: Bool[Array, " rows"], chosen: Any, others: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, others)


def _idle_unless(live: Bool[Array, " rows"], context: Context) -> Context:
    """Other rows hold one token, and ask for nothing that would cost the live ones time."""
    lengths = jnp.where(live, context.lengths, 1)
    context = context.replace(lengths=lengths, sampling=_where(live, context.sampling, Sampling()))
    context = context.constraining(live)
    if context.reporting is not None:
        context = context.replace(reporting=context.reporting.replace(wanted=context.reporting.wanted & live))
    return context


def _reported(state: LoopState, width: int) -> tuple[LoopState, Progress]:
    """Reads out the record, which then counts afresh."""
    context, record = state.context, state.record
    drafter_lengths = [cache.length for cache in caches(state.memory)]
    progress = Progress(
        tokens=record.tokens,
        token_ids=context.read(context.lengths - record.tokens, width),
        logprobs=record.logprobs[:, :width],
        rounds=record.rounds,
        accepted=record.accepted[:, :width],
        verified=record.verified[:, :width],
        corrected=record.corrected[:, :width],
        done=record.done,
        stopped=record.stopped,
        target_nan=record.target_nan,
        drafter_nan=record.drafter_nan,
        drafter_length=jnp.stack([context.lengths, *drafter_lengths]).min(0),
        expert_load=record.expert_load,
    )
    if record.likeliest is not None:
        chosen, logprobs, token_ids = (x[:, :width] for x in record.likeliest)
        progress = progress._replace(sampled_logprobs=chosen, top_logprobs=logprobs, top_token_ids=token_ids)
    return state.replace(record=record.cleared()), progress


def _blank_progress(rows: int, width: int, top: int, routes: tuple[int, int] | None) -> Progress:
    def blank(dtype: type, *shape: int) -> np.ndarray:
        return np.zeros((rows, *shape), dtype)

    progress = Progress(
        tokens=blank(np.int32),
        token_ids=blank(np.int32, width),
        logprobs=blank(np.float32, width),
        rounds=blank(np.int32),
        accepted=blank(np.int32, width),
        verified=blank(np.int32, width),
        corrected=blank(bool, width),
        done=blank(bool),
        stopped=blank(bool),
        target_nan=blank(bool),
        drafter_nan=blank(bool),
        drafter_length=blank(np.int32),
        expert_load=None if routes is None else blank(np.int32, *routes),
    )
    if not top:
        return progress
    return progress._replace(
        sampled_logprobs=blank(np.float32, width),
        top_logprobs=blank(np.float32, width, top),
        top_token_ids=blank(np.int32, width, top),
    )
