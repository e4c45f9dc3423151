"""Several processes, each of which runs the same program on the same prompts with its own devices."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed  # its key-value store has no public name
from jax.experimental import multihost_utils
from jax.sharding import Sharding
from numpy.typing import ArrayLike

from jspec.runtime.validation import check_integer

HEARTBEAT_SECONDS = 30  # how long the others outlive a process that has died
PIECE_BYTES = 1 << 14  # of a message
LONGEST_SLEEP_MS = 3_600_000  # after which a process that waits at a doorbell asks again


def connect(coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None) -> None:
    """`coordinator="auto"` asks the cluster, such as a TPU pod. Nothing else ever looks for one."""
    if coordinator == "auto":
        options: dict[str, Any] = {}
    elif (coordinator, num_processes, process_id) == (None, None, None):
        return
    elif coordinator is None or num_processes is None or process_id is None:
        raise ValueError("give all of --coordinator, --num-processes and --process-id, or just --coordinator auto")
    else:
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal():
            raise ValueError(f"coordinator={coordinator!r} must be HOST:PORT, or 'auto'")
        check_integer("process_id", process_id, 0, check_integer("num_processes", num_processes, 1) - 1)
        options = {"coordinator_address": coordinator, "cluster_detection_method": "deactivate"}
        if host in ("localhost", "127.0.0.1", "[::1]"):  # jax would listen on every interface
            options["coordinator_bind_address"] = coordinator
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, which nothing here polls
    jax.distributed.initialize(
        num_processes=num_processes, process_id=process_id, heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **options
    )


def check_compilation_cache() -> None:
    """jax's own cache is written by process 0 alone. On a CPU, that process would wait for ever in the next run."""
    is_on = jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache
    if is_on and jax.process_count() > 1 and jax.default_backend() == "cpu":
        raise ValueError(
            "several CPU processes would deadlock on jax's compilation cache: unset JAX_COMPILATION_CACHE_DIR, "
            "and give JSPEC_CACHE to choose where jspec keeps its programs"
        )


def to_devices(tree: Any, sharding: Sharding) -> Any:
    """Host arrays, of which every process has the same, as arrays on the mesh."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__), tree)


def to_host(tree: Any) -> Any:
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def agree(value: ArrayLike) -> np.ndarray:
    """Process 0's value. Whatever comes from a clock or from entropy must go through here."""
    # Not `broadcast_one_to_all`, in which a server's CPU processes wait for ever under jax 0.12.
    return np.asarray(gather(value)[0])


def agree_on_bytes(message: bytes, size: int) -> bytes:
    """Process 0's message, whose size all must know. It goes in equal pieces, since each size is compiled."""
    pieces = []
    for start in range(0, size, PIECE_BYTES):
        padded = message[start : start + PIECE_BYTES].ljust(PIECE_BYTES, b"\0")
        pieces.append(agree(np.frombuffer(padded, np.int32)).tobytes())
    return b"".join(pieces)[:size]


def gather(value: ArrayLike) -> np.ndarray:
    """Every process's value, along a new first axis."""
    own = np.asarray(value)  # jax would take a list for a tree, and gather each item apart
    return own[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(own))


def anywhere(flags: ArrayLike) -> np.ndarray:
    """Whether each holds on any process."""
    return np.asarray(gather(flags).any(0))


def meet() -> None:
    """Waits until every process is here."""
    agree(np.zeros((), np.int32))


class Doorbell:
    """Lets the other processes sleep for any time, until process 0 wakes them.

    A collective would time out, and keep a device busy meanwhile. This goes through jax's coordinator instead.
    All processes make their doorbells in the same order, and share a collective between one ring and the next.
    """

    _made = itertools.count()

    def __init__(self) -> None:
        self._client: Any = distributed.global_state.client
        self._name = f"jspec/doorbell/{next(self._made)}"
        self._rings = 0

    def ring(self) -> None:
        self._client.key_value_set(f"{self._name}/{self._rings}", "rung")
        if self._rings:
            self._client.key_value_delete(f"{self._name}/{self._rings - 1}")
        self._rings += 1

    def wait(self) -> None:
        while True:
            try:
                self._client.blocking_key_value_get(f"{self._name}/{self._rings}", LONGEST_SLEEP_MS)
                break
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
        self._rings += 1


def write_on_first(write: Callable[[], None], purpose: str) -> None:
    """Process 0 writes, and every process raises if that fails."""
    failure = None
    if jax.process_index() == 0:
        try:
            write()
        except Exception as error:  # the others are waiting to hear
            failure = error
    failed = agree(np.int32(failure is not None))
    if failure is not None:
        raise failure
    if failed:
        raise OSError(f"process 0 could not {purpose}: its own error says why")
