"""A run's last two checkpoints. Orbax renames one into place only once it is whole, and then drops the oldest."""

import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from jspec.learning.trainer import State

log = logging.getLogger("jspec")


class Position(NamedTuple):
    step: int = 0
    seconds: float = 0.0


def save(out: Path, state: State, position: Position) -> None:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    try:
        with ocp.CheckpointManager((out / "checkpoints").resolve(), options=options) as manager:
            for unreadable in [step for step in manager.all_steps() if step >= position.step]:
                manager.delete(unreadable)
            manager.save(position.step, args=ocp.args.StandardSave(_tree(state, position)))
    except Exception as error:  # the storage library reports a full disk as whatever it likes
        for partial in out.glob(f"checkpoints/{position.step}.*"):
            shutil.rmtree(partial, ignore_errors=True)
        cause = str(error).partition("[source locations")[0]
        raise OSError(f"could not save a checkpoint in {out}; the earlier ones are intact ({cause})") from error


def restore(out: Path, like: State) -> tuple[State, Position]:
    """The newest checkpoint that can be read, or `like` if there is none."""
    for folder in (folders := saved(out)):
        item = folder / "default" if (folder / "default").is_dir() else folder  # as versions 1 and 2 stored it
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                tree = checkpointer.restore(item.resolve(), _tree(like, Position()))
        except Exception as error:
            log.warning("Skipping %s, which cannot be read (%s).", folder, type(error).__name__)
            continue
        leaves = [tree[_name(path)] for path, _ in jax.tree.leaves_with_path(like)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves), Position(int(folder.name), float(tree["seconds"]))
    if folders:
        raise OSError(f"no checkpoint in {out} can be read: delete {out / 'checkpoints'} to start again")
    return like, Position()


def saved(out: Path) -> list[Path]:
    folders = [path for path in out.glob("checkpoints/*") if path.name.isdecimal()]
    return sorted(folders, key=lambda path: -int(path.name))


def _tree(state: State, position: Position) -> dict[str, Any]:
    """Flat, under names of our own, so that the format does not follow the optimiser library's classes."""
    return {_name(path): x for path, x in jax.tree.leaves_with_path(state)} | {"seconds": np.float64(position.seconds)}


def _name(path: tuple[Any, ...]) -> str:
    return "-".join(
        jax.tree_util.keystr((key,), simple=True) for key in path if not isinstance(key, jax.tree_util.SequenceKey)
    )
