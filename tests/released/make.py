"""Remakes `version-1.zip`. Run it in an empty folder, with commit 0d1fbff on PYTHONPATH.

The archive holds a tiny model, its data, and runs that were killed half way, with what they went on to write.
"""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

from jspec.training import run
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.trainer import Trainer

METHODS = {"vanilla": {"layers": 2}, "kforcing": {"draft_tokens": 1}, "dspark": {"draft_tokens": 2, "rank": 4}}


def train(method: str, out: str) -> None:
    recipe = Recipe(method, steps=4, length=16, held_back=1, evaluations=1, learning_rate=1e-2, **METHODS[method])
    data = DataRecipe(prompts="prompts.jsonl", data=f"data-{method}.jsonl", max_new_tokens=8, temperature=1.0)
    run.train("target", out, recipe, data)


def main() -> None:
    from tests.helpers import random_prompts, write_model

    write_model(Path("target"), hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=3)
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, random_prompts(4, 4, 4, 4))))
    step, run.SAVE_SECONDS, run.SAVE_SHARE = Trainer.step, 0, float("inf")

    def killed(self, state, batches, number, rate):
        if number == 2:
            raise KeyboardInterrupt
        return step(self, state, batches, number, rate)

    for method in METHODS:
        with mock.patch.object(Trainer, "step", killed), contextlib.suppress(KeyboardInterrupt):
            train(method, f"{method}-half")
        shutil.rmtree(f"{method}-half/checkpoints/1")
        train(method, shutil.copytree(f"{method}-half", method))
        shutil.rmtree(f"{method}/checkpoints")
        for name in ("log.png", "README.md"):
            Path(method, name).unlink()
    for marker in Path().rglob("commit_success.txt"):
        marker.write_text("")  # it names the folder
    shutil.make_archive("../version-1", "zip")


if __name__ == "__main__":
    main()
