"""Records what a run is, so that its folder is only ever resumed by the same run, and by one at a time."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jspec.checkpoints.files import Checkpoint, write_whole
from jspec.checkpoints.model import stored_config
from jspec.checkpoints.stored import Stored
from jspec.checkpoints.tensors import open_tensors
from jspec.parallel import hosts
from jspec.training.checkpoints import saved

FORMAT, VERSION = "jspec-run", 3  # covers the checkpoints beside run.json too
OF_THE_TARGET = ("target", "target_digest")
WRITTEN = ("config.json", "model.safetensors", "README.md", "checkpoints", "log.jsonl")


def fingerprints(checkpoint: Checkpoint) -> dict[str, str]:
    """Tell a model from any other, wherever it is kept. Runs and data store them, so neither may ever change.

    The first covers a corner of each tensor, and is all that the oldest files have. The second covers every number,
    and the settings that change the maths without changing a shape.
    """
    config, tensors = stored_config(checkpoint), sorted(open_tensors(checkpoint).items())
    corners = hashlib.sha256()
    for name, tensor in tensors:
        corner = tensor.read(tuple(slice(0, min(size, 16)) for size in tensor.shape))
        corners.update(f"{name}{tensor.shape}".encode() + np.asarray(corner, "<f4").tobytes())

    layer, rotaries = config.layer, filter(None, (config.rotary, config.window_rotary))
    maths: list[Any] = [layer.heads, layer.norm_eps, layer.activation, layer.attention_scale, config.windows]
    maths += [layer.experts_per_token, layer.renormalise_routes]
    maths += [[x.base, x.scaling, x.factor, x.original_positions, x.turns, x.round_ramp, x.magnitude] for x in rotaries]
    with ThreadPoolExecutor(8) as pool:
        whole = json.dumps([maths, *pool.map(_digest, (tensor for _, tensor in tensors))])
    digests = corners.hexdigest()[:16], hashlib.sha256(whole.encode()).hexdigest()[:16]
    return dict(zip(OF_THE_TARGET, digests, strict=True))


def _digest(tensor: Stored) -> str:
    digest = hashlib.sha256()
    for piece in tensor.pieces():
        digest.update(np.ascontiguousarray(piece, "<f4").data)
    return digest.hexdigest()


@contextlib.contextmanager
def alone_in(out: Path) -> Iterator[None]:
    """The system releases the lock when its process ends, however that happens."""
    _recorded(out)  # a folder that is not ours gets no lock file either
    with contextlib.ExitStack() as held:
        taken = False
        if jax.process_index() == 0:
            out.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(out / ".lock", timeout=0))
            except filelock.Timeout:
                taken = True
        if hosts.agree(np.int32(taken)):
            raise OSError(f"another run is writing to {out}: wait for it to end, or use another --out")
        yield


def claim(out: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """Marks the folder as this run's, and returns all that is recorded. Another run's is refused and left as it is."""
    recorded, identity = _recorded(out), json.loads(json.dumps(identity))
    for name in identity if saved(out) or (out / "model.safetensors").exists() else ():
        if recorded.get(name, identity[name]) != identity[name]:
            flag = "batch_size" if name == "rows_at_once" else name
            what = "another target" if name in OF_THE_TARGET else "another data" if name == "data" else ""
            what = what or f"{flag}={recorded[name]!r}"
            raise ValueError(f"the run in {out} was started with {what}: resume it as it was, or use another --out")
    if recorded.get("version") == 1 and saved(out):
        recorded["scaled_embedding"] = True
    recorded |= {"format": FORMAT, "version": VERSION} | identity
    hosts.meet()
    if jax.process_index() == 0:
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out / "run.json", json.dumps(recorded, indent=2).encode())
    hosts.meet()
    return recorded


def _recorded(out: Path) -> dict[str, Any]:
    if not (path := out / "run.json").is_file():
        if any((out / name).exists() for name in WRITTEN):
            raise FileExistsError(f"{out} holds files that training would overwrite: use another --out")
        return {}
    try:
        recorded = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged, so the run cannot be checked: use another --out") from None
    if recorded.get("format") != FORMAT or recorded.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"{path} is not a run of version {VERSION} or less, which this jspec reads: use another --out")
    return recorded
