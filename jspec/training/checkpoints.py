"""A run's last two checkpoints. Orbax renames one into place only once it is whole, and then drops the oldest."""

import itertools
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from jspec.parallel import hosts
from jspec.trainer.trainer import State

log = logging.getLogger("jspec")

DAMAGED = "damaged-checkpoints"  # beside `checkpoints`, where Orbax would count them and in time delete them
# What the storage library says of a file that it could read and found cut short or garbled, or that is absent.
SIGNS_OF_DAMAGE = re.compile(r"\b(DATA_LOSS|OUT_OF_RANGE|NOT_FOUND)\b|Truncated Zstd")


class Position(NamedTuple):
    step: int = 0
    seconds: float = 0.0


def save(out: Path, state: State, position: Position) -> None:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    try:
        with ocp.CheckpointManager((out / "checkpoints").resolve(), options=options) as manager:
            manager.save(position.step, args=ocp.args.StandardSave(_tree(state, position)), force=True)
    except Exception as error:  # the storage library reports a full disk as whatever it likes
        for partial in out.glob(f"checkpoints/{position.step}.*"):
            shutil.rmtree(partial, ignore_errors=True)
        folder = out / "checkpoints" / str(position.step)
        raise OSError(
            f"could not save the checkpoint {folder}; the earlier ones are intact ({_cause(error)})"
        ) from error


def restore(out: Path, like: State) -> tuple[State, Position]:
    """The newest checkpoint that is not damaged, or `like` if there is none. Damaged ones are moved aside.

    Any other failure, such as a lack of memory or a network's fault, may pass. It stops the run and changes nothing.
    """
    damaged: list[Path] = []
    for folder in saved(out):
        tree = _read(folder, like)
        if tree is None:
            damaged.append(folder)
            continue
        _set_aside(damaged, out)
        leaves = [tree[_name(path)] for path, _ in jax.tree.leaves_with_path(like)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves), Position(int(folder.name), float(tree["seconds"]))
    if damaged:
        raise OSError(f"every checkpoint in {out / 'checkpoints'} is damaged: start again with another --out")
    return like, Position()


def saved(out: Path) -> list[Path]:
    folders = [path for path in out.glob("checkpoints/*") if path.name.isdecimal()]
    return sorted(folders, key=lambda path: -int(path.name))


def _read(folder: Path, like: State) -> dict[str, Any] | None:
    """None if any process finds it damaged."""
    item = folder / "default" if (folder / "default").is_dir() else folder  # as versions 1 and 2 stored it
    tree = None
    failure = None
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            tree = checkpointer.restore(item.resolve(), _tree(like, Position()))
    except Exception as error:  # the storage library raises plain Exceptions too
        failure = error
    if hosts.anywhere(failure is not None and not _shows_damage(failure)):
        cause = "another process failed" if failure is None else _cause(failure)
        raise OSError(
            f"could not read {folder} ({cause}). Nothing was changed, so run the command again. "
            "If this lasts, move that folder away, and the run resumes from the checkpoint before it"
        ) from failure
    return None if hosts.anywhere(failure is not None) else tree


def _shows_damage(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | FileNotFoundError):
            return True
        if SIGNS_OF_DAMAGE.search(str(error)):
            return True
        error = error.__cause__
    return False


def _set_aside(damaged: list[Path], out: Path) -> None:
    hosts.meet()
    if jax.process_index() == 0:
        for folder in damaged:
            places = (out / DAMAGED / f"{folder.name}-{number}" for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.parent.mkdir(exist_ok=True)
            folder.rename(place)
            log.warning("%s is damaged, so the run resumes from the one before. It is now %s.", folder, place)
    hosts.meet()


def _cause(error: BaseException) -> str:
    """Orbax wraps the error that says what happened in one that lists all of a tensor's settings."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("[source locations")[0] or type(error).__name__


def _tree(state: State, position: Position) -> dict[str, Any]:
    """Flat, under names of our own, so that the format does not follow the optimiser library's classes."""
    return {_name(path): x for path, x in jax.tree.leaves_with_path(state)} | {"seconds": np.float64(position.seconds)}


def _name(path: tuple[Any, ...]) -> str:
    return "-".join(
        jax.tree_util.keystr((key,), simple=True) for key in path if not isinstance(key, jax.tree_util.SequenceKey)
    )
