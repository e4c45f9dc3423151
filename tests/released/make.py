"""Remakes an archive. Run it in an empty folder, with the commit that wrote that version on PYTHONPATH.

    make.py version-1         0d1fbff
    make.py version-1-gemma   0d1fbff
    make.py version-2         9c476b4
    make.py version-3         1b3a4a7

The archive holds a tiny model, its data, and runs that were killed half way, with what they went on to write.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

from jspec.training import run
from jspec.training.recipe import DataRecipe, Recipe

METHODS = {"vanilla": {"layers": 2}, "kforcing": {"draft_tokens": 1}, "dspark": {"draft_tokens": 2, "rank": 4}}
GEMMA_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def train(method: str, out: str) -> None:
    recipe = Recipe(method, steps=4, length=16, held_back=1, evaluations=1, learning_rate=1e-2, **METHODS[method])
    data = DataRecipe(prompts="prompts.jsonl", data=f"data-{method}.jsonl", max_new_tokens=8, temperature=1.0)
    run.train("target", out, recipe, data)


def main(archive: str) -> None:
    from tests.helpers import random_prompts, read_checkpoint, write_checkpoint, write_model

    write_model(Path("target"), hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=3)
    if archive.endswith("gemma"):  # whose embedding is scaled
        config, tensors = read_checkpoint("target")
        norms = [f"model.layers.{layer}.{name}.weight" for layer in range(3) for name in GEMMA_NORMS]
        tensors |= {name: 0 * tensors["model.norm.weight"][: 4 if "self_attn" in name else 8] for name in norms}
        gemma = {"model_type": "gemma3_text", "head_dim": 4, "tie_word_embeddings": False}
        write_checkpoint(Path("target"), config | gemma, tensors)
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, random_prompts(4, 4, 4, 4))))
    step = run.Trainer.step
    run.SAVE_SECONDS = 0
    run.SAVE_SHARE = float("inf")

    def killed(self, state, batches, number, rate):
        if number == 2:
            raise KeyboardInterrupt
        return step(self, state, batches, number, rate)

    for method in METHODS if archive == "version-1" else ["dspark"]:
        with mock.patch.object(run.Trainer, "step", killed), contextlib.suppress(KeyboardInterrupt):
            train(method, f"{method}-half")
        shutil.rmtree(f"{method}-half/checkpoints/1")
        train(method, shutil.copytree(f"{method}-half", method))
        shutil.rmtree(f"{method}/checkpoints")
        for name in ("log.png", "README.md"):
            Path(method, name).unlink()
    for marker in Path().rglob("commit_success.txt"):
        marker.write_text("")  # it names the folder
    shutil.make_archive(f"../{archive}", "zip")


if __name__ == "__main__":
    main(*sys.argv[1:])
