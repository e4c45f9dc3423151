"""DSpark against DFlash, and K-Forcing against its budget, on a teacher of bytes that is cheap enough to train well."""

import argparse
import json
from pathlib import Path

import numpy as np

import jspec
from jspec.result import acceptance
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train

PROMPT, HELD_OUT = 32, 512

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["blocks", "kforcing"])
parser.add_argument("teacher")
parser.add_argument("text", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, nargs="+", default=[1500])
parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 1.0], help="for blocks")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
shared = {"length": 128, "batch_size": 4, "held_back": 256, "evaluations": 1}


def records(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def blocks(steps):
    text = args.text.read_text()
    pieces = [text[at : at + PROMPT] for at in np.random.default_rng(0).choice(len(text) - PROMPT, 5000 + HELD_OUT)]
    (prompts := args.out / "prompts.jsonl").write_text("".join(json.dumps(x) + "\n" for x in pieces[HELD_OUT:]))
    for temperature in args.temperatures:
        options = {"temperature": temperature, "max_new_tokens": 96}
        data = DataRecipe(str(prompts), data=str(args.out / f"{temperature}.jsonl"), data_batch_size=64, **options)
        for method, own in {"dflash": {}, "dspark": {"rank": 64}}.items():
            recipe = Recipe(
                method, draft_tokens=7, layers=1, anchors=24, learning_rate=2e-3, steps=steps, **shared | own
            )
            train(args.teacher, out := args.out / f"{method}-{temperature}-{steps}", recipe, data)
            llm = jspec.LLM(args.teacher, out, draft_tokens=7, batch_size=64, verify="block")
            per_round = acceptance(llm.generate(pieces[:HELD_OUT], seed=0, **options), 7)["tokens_per_round"]
            print(f"{method} at temperature {temperature}, {steps} updates: {per_round:.3f} tokens a round", flush=True)


def kforcing(steps):
    out = args.out / f"kforcing-{steps}"
    train(args.teacher, out, Recipe("kforcing", steps=steps, **shared), DataRecipe(text=str(args.text)))
    seconds = 0
    for k, folder in {1: out / "k1", 2: out / "k2", 4: out}.items():
        last = records(folder)[-1]
        seconds += last["seconds"]
        ratio, per_round = last["student_perplexity"] / last["teacher_perplexity"], last["tokens_per_round"]
        print(
            f"{steps} updates, k = {k} after {seconds / 60:.1f} minutes: {ratio:.2f} times the teacher's perplexity, "
            f"{per_round:.2f} tokens a round when checked",
            flush=True,
        )


for steps in args.steps:
    {"blocks": blocks, "kforcing": kforcing}[args.part](steps)
