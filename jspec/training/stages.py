"""Progressive self-forcing as a series of runs: from the model to k = 1, then doubling."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.kforcing import student_config
from jspec.checkpoints.model import STUDENT
from jspec.training import checkpoints
from jspec.training.design import DEFAULT_DRAFT_TOKENS
from jspec.training.recipe import Recipe


class Stage(NamedTuple):
    out: Path
    recipe: Recipe
    after: Path | None = None  # the stage that it starts from, and learns from

    @property
    def start(self) -> Recipe:
        """For its first weights. The folder is no part of `recipe`, so that a run can be moved."""
        return replace(self.recipe, init=str(self.after), layers=None) if self.after else self.recipe


def remaining_stages(out: Path, recipe: Recipe) -> list[Stage]:
    """The last is in `out`, and the others in folders within it. Every other method and objective has one stage."""
    if (recipe.method, recipe.objective) != ("kforcing", "self-forcing"):
        return [Stage(out, recipe)]
    ks = _each_k(recipe)
    limits = {
        "steps": recipe.steps and math.ceil(recipe.steps / len(ks)),
        "minutes": recipe.minutes and recipe.minutes / len(ks),
        "epochs": recipe.epoch_limit and recipe.epoch_limit / len(ks),
    }
    folders = [*(out / f"k{k}" for k in ks[:-1]), out]
    stages = [
        Stage(folder, replace(recipe, draft_tokens=k, **limits), after)  # type: ignore[arg-type]
        for k, folder, after in zip(ks, folders, [None, *folders[:-1]], strict=True)
    ]
    # Once a stage has a checkpoint, its teacher must not change, even if the limits have been raised.
    return stages[max((index for index, stage in enumerate(stages) if checkpoints.saved(stage.out)), default=0) :]


def _each_k(recipe: Recipe) -> list[int]:
    origin, last = Checkpoint(recipe.init) if recipe.init else None, recipe.draft_tokens or DEFAULT_DRAFT_TOKENS
    first = 2 * student_config(origin).k if origin and STUDENT in origin.config else 1
    ks = [first << doublings for doublings in range(6) if first << doublings <= last]
    if last not in ks:
        raise ValueError(
            f"self-forcing doubles k at each stage, so draft_tokens={last} is out of reach: "
            f"use {first}, {2 * first}, {4 * first} and so on"
        )
    return ks
