"""A method that is trained as a series of runs, each for deeper drafts than the one before."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jspec.methods import method_named
from jspec.training import checkpoints
from jspec.training.recipe import Recipe


class Stage(NamedTuple):
    out: Path
    recipe: Recipe
    least_steps: int = 0
    after: Path | None = None  # the stage that it starts from, and learns from

    @property
    def start(self) -> Recipe:
        """For its first weights. The folder is no part of `recipe`, so that a run can be moved."""
        return replace(self.recipe, init=str(self.after), layers=None) if self.after else self.recipe


def remaining_stages(out: Path, recipe: Recipe) -> list[Stage]:
    """The last is in `out`, and the others in folders within it."""
    method = method_named(recipe.method)
    least = 0 if recipe.steps or recipe.minutes or recipe.epochs else method.least_steps
    if not (ks := method.stages(recipe)):
        return [Stage(out, recipe, least)]
    limits: dict[str, Any] = {
        "steps": recipe.steps and math.ceil(recipe.steps / len(ks)),
        "minutes": recipe.minutes and recipe.minutes / len(ks),
        "epochs": recipe.epoch_limit and recipe.epoch_limit / len(ks),
    }
    folders = [*(out / f"k{k}" for k in ks[:-1]), out]
    recipes = [replace(recipe, draft_tokens=k, **limits) for k in ks]
    stages = list(map(Stage, folders, recipes, [least] * len(ks), [None, *folders]))
    # Once a stage has a checkpoint, its teacher must not change, even if the limits have been raised.
    return stages[max((index for index, stage in enumerate(stages) if checkpoints.saved(stage.out)), default=0) :]
