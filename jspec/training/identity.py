"""Records what a run is, so that its folder is only ever resumed by the same run, and by one at a time."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint, write_whole
from jspec.checkpoints.folders import model_files
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.model import stored_config
from jspec.checkpoints.stored import Stored
from jspec.checkpoints.tensors import open_tensors
from jspec.parallel import hosts
from jspec.training.checkpoints import saved

FORMAT, VERSION = "jspec-run", 3  # covers the checkpoints beside run.json too
OF_THE_TARGET = ("target", "target_digest")
TARGET_CONFIG = "target_config"  # the whole of its config.json, which is compared as this release reads it
WRITTEN = ("run.json", "config.json", "model.safetensors", "README.md", "checkpoints", "log.jsonl", "log.png")


def fingerprints(checkpoint: Checkpoint) -> dict[str, str]:
    """Tell a model from any other, wherever it is kept. Runs and data store them, so neither may ever change.

    The first covers a corner of each tensor, and is all that the oldest files have. The second covers every number,
    and the settings that change the maths without changing a shape. Both cover an adapter.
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
    for path in checkpoint.adapter_files():  # merged values could differ in their last bit from machine to machine
        with path.open("rb") as file:
            adapter_digest = hashlib.file_digest(file, "sha256").hexdigest()
        corners.update(adapter_digest.encode())
        maths.append(adapter_digest)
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
    recorded(out)  # a folder that is not ours gets no lock file either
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
    earlier = recorded(out)
    identity = json.loads(json.dumps(identity))
    if saved(out) or (out / "model.safetensors").exists():
        for name in identity:
            if name in earlier and (what := _difference(name, earlier[name], identity[name])):
                raise ValueError(f"the run in {out} was started with {what}: resume it as it was, or use another --out")
    if earlier.get("version") == 1 and saved(out):
        earlier["scaled_embedding"] = True
    claimed = earlier | {"format": FORMAT, "version": VERSION} | identity
    hosts.meet()
    if jax.process_index() == 0:
        record(out, claimed)
    hosts.meet()
    return claimed


def _difference(name: str, then: Any, now: Any) -> str | None:
    """Describes what the run began with, if that is not what it has now."""
    if then == now:
        return None
    if name == TARGET_CONFIG:
        setting = _differing_setting(then, now)
        return setting and f"another target, whose {setting} differs"
    if name in OF_THE_TARGET:
        return "another target"
    if name == "data":
        return "another data"
    flag = "batch_size" if name == "rows_at_once" else name
    return f"{flag}={then!r}"


def _differing_setting(then: Raw, now: Raw) -> str | None:
    """Keys that change nothing, such as the version of transformers, may differ."""
    old, new = transformer_config(then), transformer_config(now)
    for field in dataclasses.fields(old):
        if getattr(old, field.name) != getattr(new, field.name):
            return field.name
    return None


def record(out: Path, content: dict[str, Any]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_whole(out / "run.json", json.dumps(content, indent=2).encode())


def recorded(out: Path) -> dict[str, Any]:
    """What run.json holds. Without that file, the folder must hold nothing that a run writes or a loader reads."""
    if not (path := out / "run.json").is_file():
        if present := [name for name in (*WRITTEN, *model_files(out)) if (out / name).exists()]:
            raise FileExistsError(f"{out} holds files that training would overwrite ({present[0]}): use another --out")
        return {}
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged, so the run cannot be checked: use another --out") from None
    if content.get("format") != FORMAT or content.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"{path} is not a run of version {VERSION} or less, which this jspec reads: use another --out")
    return content
