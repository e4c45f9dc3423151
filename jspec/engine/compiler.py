"""Compiles the programs of each size in the background, or finds them on the disk, and frees those that fall idle."""

import dataclasses
import functools
import logging
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import NamedSharding
from jax.stages import Compiled, Lowered

from jspec.engine import cuda_graphs
from jspec.engine.programs import POOLS, Blueprint, Programs, lowering_for, shared_state_program
from jspec.engine.sizes import DoesNotFit, Sizes
from jspec.models.weights import Net
from jspec.parallel import hosts
from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import Placement
from jspec.runtime import disk_cache, fingerprint, host_memory, program_cache
from jspec.runtime.out_of_memory import is_out_of_memory
from jspec.runtime.threads import in_thread
from jspec.runtime.validation import first_line
from pallas_kernels.native import library

log = logging.getLogger("jspec")

MOST_SIZES = 6  # whose programs are held: the few numbers of rows, each with and without extras
GPU_OPTIONS = {
    # To merge two products of one input, XLA would copy their weights side by side in every round.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Without it, XLA waits for each collective at once, though a product could run meanwhile.
    "xla_gpu_enable_latency_hiding_scheduler": True,
}

CALLBACK = re.compile(r"python_\w*callback|is_host_transfer")

_TRACING = threading.Lock()  # it holds Python's lock anyway, and a running stream should have only one rival for that
Value = TypeVar("Value")


class Executables(NamedTuple):
    prefill: Compiled
    rounds: Compiled


class Compiler:
    def __init__(self, blueprint: Blueprint, *, may_drop_kernels: bool = False) -> None:
        """With `may_drop_kernels`, a program whose Pallas kernels do not compile is built from XLA's instead."""
        self.blueprint = blueprint
        self._may_drop_kernels = may_drop_kernels and blueprint.placement.backend.name in ("gpu", "tpu")
        self._announced: set[str] = set()  # the fallbacks that the user has been told of
        # Apart from `_lock`, which a caller holds while several processes compile in step.
        self._announcing = threading.Lock()
        self.fingerprint = fingerprint.of_value(jax.tree.flatten(blueprint._replace(limits=None, verifier=None)))  # type: ignore[arg-type]
        self._placement = blueprint.placement
        self._lock = threading.Lock()
        self._executables = OrderedDict[Sizes, Future[Executables]]()  # the last used at the end
        self._plain: dict[Sizes, Future[Compiled]] = {}
        self._large_passes: dict[Sizes, Future[Compiled | None]] = {}

    def start(self, sizes: Sizes) -> Future[Executables]:
        """Returns at once, unless several processes must compile in step."""
        with self._lock:
            if sizes not in self._executables:
                self._free_idle()
                self._executables[sizes] = self._run(functools.partial(self._build, sizes))
            self._executables.move_to_end(sizes)
            return self._executables[sizes]

    def start_if_stored(self, sizes: Sizes) -> None:
        """For programs that are only likely to be wanted."""
        key = self._key(sizes, "rounds")
        if key is not None and disk_cache.has(key):
            self.start(sizes)

    def start_plain(self, sizes: Sizes) -> Future[Compiled]:
        """The program for rounds without drafts, which is freed with the others of its size."""
        with self._lock:
            if sizes not in self._plain:
                self._plain[sizes] = self._run(lambda: self._one(Programs(self.blueprint, sizes), "plain_rounds"))
            return self._plain[sizes]

    def start_large_pass(self, sizes: Sizes) -> Future[Compiled | None]:
        """The program for large passes of prefill, or None if it fails. It is freed with the others of its size."""

        def build() -> Compiled | None:
            try:
                return self._one(Programs(self.blueprint, sizes), "large_prefill")
            except Exception as error:  # it would only have been faster
                message = "Prefill keeps to small passes, as one of %d tokens did not compile: lower prefill_tokens. %s"
                log.warning(message, sizes.large_pass, first_line(error))
                return None

        with self._lock:
            if sizes not in self._large_passes:
                self._large_passes[sizes] = self._run(build)
            return self._large_passes[sizes]

    def ready(self) -> list[Sizes]:
        """Returns the sizes whose programs are already compiled."""
        with self._lock:
            return [sizes for sizes, future in self._executables.items() if future.done() and not future.exception()]

    def failure(self, sizes: Sizes) -> Any:
        future = self._executables.get(sizes)
        return future.exception() if future is not None and future.done() else None

    def forget_failures(self) -> None:
        with self._lock:
            for sizes in [sizes for sizes in self._executables if self.failure(sizes)]:
                del self._executables[sizes]

    def compile(self, sizes: Sizes, name: str) -> Compiled:
        """One program afresh and with no fallback, for devices that need not be there."""
        lowered = Programs(self.blueprint, sizes).lower(name)
        return _compiled(None, lowered, compiler_options(lowered, self._placement))

    def empty_pools(self, shapes: list[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        """On the native kernels, a page takes memory only once it is written."""
        placement = self._placement
        shares = [x.update(shape=(x.shape[0] // placement.mesh.size, *x.shape[1:]), sharding=None) for x in shapes]

        def reserve() -> list[jax.Array]:
            if placement.backend.is_native:
                return list(library.reserve(placement.backend, *shares))
            return [jax.numpy.zeros(share.shape, share.dtype) for share in shares]

        def lower() -> Lowered:
            sharding = NamedSharding(placement.mesh, POOLS)
            with lowering_for(placement):
                return jax.jit(shard_map(reserve, placement.mesh, (), POOLS), out_shardings=sharding).lower()

        return self._obtain(fingerprint.of_value(("pools", placement, shares)), lower)()

    @functools.cached_property
    def start_shared(self) -> Compiled:
        """From the weights to the drafter's shared state."""
        key = self.fingerprint and fingerprint.of_value((self.fingerprint, "start_shared"))
        return self._obtain(key, functools.partial(shared_state_program, self.blueprint))

    def _free_idle(self) -> None:
        finished = [sizes for sizes, future in self._executables.items() if future.done()]
        for sizes in finished[: max(0, len(self._executables) + 1 - MOST_SIZES)]:
            del self._executables[sizes]
            self._plain.pop(sizes, None)
            self._large_passes.pop(sizes, None)

    def _run(self, work: Callable[[], Value]) -> Future[Value]:
        future = in_thread(work, "jspec-compiler")
        if not self.blueprint.limits.alone:
            wait([future])
        return future

    def _build(self, sizes: Sizes) -> Executables:
        """The larger program goes first, so that the other is traced while it compiles."""
        programs = Programs(self.blueprint, sizes)
        rounds = self._run(functools.partial(self._one, programs, "rounds"))
        prefill = self._run(functools.partial(self._one, programs, "prefill"))
        executables = Executables(prefill.result(), rounds.result())
        host_memory.release()
        return executables

    def _one(self, programs: Programs, name: str) -> Compiled:
        key = self._key(programs.sizes, name)
        try:
            return self._obtain(key, functools.partial(programs.lower, name))
        except DoesNotFit:
            raise
        except Exception as error:  # a kernel's compiler can fail in any way
            if not self._may_drop_kernels:
                raise
            on_xla = Programs(_without_kernels(self.blueprint), programs.sizes)
            program = self._obtain(key and f"{key} on XLA", functools.partial(on_xla.lower, name))
            self._announce("XLA in place of the kernels", error)
            return program

    def _announce(self, fallback: str, error: Exception) -> None:
        with self._announcing:
            if fallback not in self._announced:
                log.warning("Using %s for a program that did not compile otherwise (%s).", fallback, first_line(error))
            self._announced.add(fallback)

    def _key(self, sizes: Sizes, name: str) -> str | None:
        """None for a program that must be traced to be known, or that holds a callback of jax's."""
        if self.fingerprint is None or (sizes.constrained and not self._placement.backend.is_native):
            return None
        return fingerprint.of_value((self.fingerprint, self.blueprint.verifier, self.blueprint.limits, sizes, name))

    def _obtain(self, key: str | None, lower: Callable[[], Lowered]) -> Compiled:
        """Without a key, the program is traced, and then known by its text."""
        lowered = None
        if key is None:
            with _TRACING:
                lowered = lower()
            # The text leaves out the arguments that are unused. Its debug information names those that it has.
            text = f"{lowered.args_info} {lowered.out_info} {lowered.as_text(debug_info=True)}"
            if CALLBACK.search(text):  # whose Python the text does not hold
                return self._compile(None, lowered)
            key = fingerprint.of_text(f"{self._placement.mesh.device_ids.tolist()} {text}")
        program = program_cache.load(key, self._placement.mesh)
        # A process that had loaded a program would wait for ever for one that had compiled it.
        if not hosts.anywhere(program is None):
            return program  # type: ignore[return-value]
        if lowered is None:
            with _TRACING:
                lowered = lower()
        return self._compile(key, lowered)

    def _compile(self, key: str | None, lowered: Lowered) -> Compiled:
        options = compiler_options(lowered, self._placement)
        host_memory.release()
        try:
            return _compiled(key, lowered, options)
        except jax.errors.JaxRuntimeError as error:
            if not options:
                raise
            program = _compiled(key, lowered, {})
            self._announce("XLA's default options", error)
            return program


def _compiled(key: str | None, lowered: Lowered, options: dict[str, Any]) -> Compiled:
    try:
        if key is None:
            return lowered.compile(options)
        return program_cache.compile_and_store(key, lowered, options)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFit(
            "the loop does not fit in the device's memory: lower batch_size or cache_tokens, or use a mesh that "
            f"splits the model further. The compiler says: {first_line(error)}"
        ) from error


def _without_kernels(blueprint: Blueprint) -> Blueprint:
    """Its programs take and give the same arrays."""

    def on_xla(network: Net) -> Net:
        return network.with_backend(dataclasses.replace(network.placement.backend, withdrawn=True))

    return blueprint._replace(target=on_xla(blueprint.target), drafter=blueprint.drafter.map_networks(on_xla))


def compiler_options(program: Lowered, placement: Placement) -> dict[str, Any]:
    if placement.device.platform == "gpu":  # an option here would override the user's own flag
        options = {name: value for name, value in GPU_OPTIONS.items() if name not in os.environ.get("XLA_FLAGS", "")}
        return options | cuda_graphs.options_for(next(iter(placement.mesh.local_devices), placement.device))
    # Before 0.12, XLA widens a whole bfloat16 array on a CPU to read a part of it. Its own products need that.
    widens = placement.backend.is_native and placement.mesh.size == 1 and jax.__version_info__ < (0, 12)
    if widens and not re.search("(dot_general|convolution).*bf16", program.as_text()):
        return {"xla_disable_hlo_passes": "float-normalization-bf16"}
    return {}
