"""The compiled programs that the host drives: make room, admit a prompt, and advance."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from jspec.decoding.control import when
from jspec.decoding.drafter import Drafter
from jspec.decoding.loop import run, with_draft
from jspec.decoding.prefill import chunk_size, read_chunk
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.state import Request, State
from jspec.models.cache import KVCache
from jspec.models.transformer import Transformer
from jspec.models.weights import weight_specs
from jspec.parallel.mesh import Placement
from jspec.runtime import host_memory
from jspec.runtime.validation import first_line
from jspec.serving.capacity import DoesNotFit
from jspec.serving.jobs import IDLE, Shape

# `begin` is `allocate` for the prompts being admitted.
NAMES = ("begin", "allocate", "admit", "advance")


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


def on_devices(function: Callable, models: tuple[Transformer, Drafter], specs: tuple, out_specs: Any) -> Callable:
    """Runs `function(target, drafter, ...)` on each device's share."""
    mesh, in_specs = models[0].placement.mesh, (*weight_specs(models), *specs)
    return partial(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False), *models)


def _by_row(models: Models) -> PartitionSpec:
    return models.unpack()[0].placement.spec(("rows",))


@jax.jit
def allocate(models: Models, idle: Request, scheduler: Scheduler | None = None) -> State:
    def on_device(target: Transformer, drafter: Drafter, idle: Request, scheduler: Scheduler | None) -> State:
        return with_draft(target, drafter, State.empty(target, drafter, idle), scheduler)

    specs = jax.eval_shape(State.empty, *models.unpack(), idle).specs().replace(draft=_by_row(models))
    return on_devices(on_device, models.unpack(), (_by_row(models), PartitionSpec()), specs)(idle, scheduler)


@partial(jax.jit, donate_argnames=("state", "fresh"))
def admit(models: Models, state: State, fresh: State, rows: Int[Array, " shards"]) -> tuple[State, State]:
    """Reads a chunk of each shard's prompt into `fresh`, which then replaces row `rows[shard]` unless that is -1."""

    def on_device(target: Transformer, drafter: Drafter, state: State, fresh: State, rows: Array) -> Any:
        fresh = read_chunk(target, drafter, fresh, chunk_size(target))

        def put_row(old: Any, new: Any) -> Any:
            if isinstance(old, KVCache):
                return old.with_row(rows[0], new)
            return lax.dynamic_update_slice_in_dim(old, new, rows[0], 0)

        def insert(state: State) -> State:
            return jax.tree.map(put_row, state, fresh, is_leaf=lambda node: isinstance(node, KVCache))

        return when(rows[0] >= 0, insert, state.replace(draft=None)).replace(draft=state.draft), fresh

    specs = state.specs(), fresh.specs()
    return on_devices(on_device, models.unpack(), (*specs, _by_row(models)), specs)(state, fresh, rows)


@partial(jax.jit, donate_argnames="state", static_argnames="verifier")
def advance(
    models: Models,
    state: State,
    cancelled: Bool[Array, " rows"],
    rounds: Int[Array, ""],
    min_active: Int[Array, ""],
    verifier: str,
    scheduler: Scheduler | None = None,
) -> tuple[State, Scheduler | None]:
    """Ends the cancelled rows, then runs the loop."""

    def on_device(target: Transformer, drafter: Drafter, state: State, cancelled: Array, *rest: Any) -> Any:
        state = state.replace(record=state.record.replace(done=state.record.done | cancelled))
        return run(target, drafter, state, verifier, *rest)

    whole = PartitionSpec()
    mapped = on_devices(
        on_device, models.unpack(), (state.specs(), _by_row(models), *[whole] * 3), (state.specs(), whole)
    )
    return mapped(state, cancelled, rounds, min_active, scheduler)


def lower(name: str, models: Models, shape: Shape, verifier: str, scheduler: Scheduler | None) -> jax.stages.Lowered:
    placement, by_row = models.unpack()[0].placement, _by_row(models)
    mesh, shards = placement.mesh, placement.row_shards

    def placed(x: Any, spec: PartitionSpec = by_row) -> Any:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec)), x)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # tells Pallas which GPU it is compiling for
        scheduler = placed(scheduler, PartitionSpec())
        makers = {
            "begin": allocate.trace(models, placed(shape.request([IDLE] * shards))),
            "allocate": allocate.trace(models, placed(shape.request([IDLE] * shape.rows)), scheduler),
        }
        if name in makers:
            return makers[name].lower()
        fresh, state = (jax.tree.map(placed, x.out_info, x.out_info.specs()) for x in makers.values())
        if name == "admit":
            return admit.lower(models, state, fresh, placed(np.zeros(shards, np.int32)))
        cancelled, count = placed(np.zeros(shape.rows, bool)), np.int32(0)
        return advance.lower(models, state, cancelled, count, count, verifier, scheduler)


def compiler_options(placement: Placement) -> dict[str, Any]:
    """Before 0.12, XLA widens a whole bfloat16 array on a CPU to read or write a part of it, such as a cache."""
    widens = placement.backend.is_native and placement.mesh.size == 1 and jax.__version_info__ < (0, 12)
    return {"xla_disable_hlo_passes": "float-normalization-bf16"} if widens else {}


def compile_within_memory(program: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    host_memory.release()
    if options and re.search("(dot_general|convolution).*bf16", program.as_text()):  # its own products need that pass
        options = {}
    try:
        return program.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise DoesNotFit(
            "the loop does not fit in the device's memory: lower batch_size or the length, or use a mesh that splits "
            f"the model further. The compiler says: {first_line(error)}"
        ) from error
