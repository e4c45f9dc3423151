"""Experiments on a teacher of bytes, which is cheap enough to train its drafters well. Run one again to resume it.

blocks    DSpark against DFlash
kforcing  K-Forcing against its budget
arms      one way of training K-Forcing at k = 4, which --arm chooses
"""

import argparse
import json
from pathlib import Path

import numpy as np

import jspec
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.folders import staged
from jspec.checkpoints.writing import write_model
from jspec.methods.shared.student import pruned, random_weight
from jspec.result import acceptance
from jspec.training import journal
from jspec.training.corpus import Corpus
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train

PROMPT_LENGTH = 32
ANSWER_LENGTH = 96
SHARED = {"length": PROMPT_LENGTH + ANSWER_LENGTH, "batch_size": 4, "held_back": 256, "evaluations": 1}
TRAINING_PROMPTS = 5000  # of blocks
TEST_PROMPTS = 512
DEEP_LAYERS = 12
ARMS = {
    "A": "a copy of the teacher",
    "B": f"padded to {DEEP_LAYERS} layers",
    "C": "the MLP padded to as many weights as B",
    "D": "inversion on the teacher's own samples",
    "S": "a sequential head",
}


def cut_prompts(text_file: Path, count: int) -> list[str]:
    text = text_file.read_text()
    starts = np.random.default_rng(0).choice(len(text) - PROMPT_LENGTH, count)
    return [text[start : start + PROMPT_LENGTH] for start in starts]


def write_prompts(path: Path, prompts: list[str]) -> None:
    path.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))


def last_evaluation(run: Path) -> dict:
    return journal.read(run)[-1]


def perplexity_ratio(evaluation: dict) -> float:
    return evaluation["student_perplexity"] / evaluation["teacher_perplexity"]


def blocks(args: argparse.Namespace, steps: int) -> None:
    prompts = cut_prompts(args.text, TEST_PROMPTS + TRAINING_PROMPTS)
    prompt_file = args.out / "prompts.jsonl"
    write_prompts(prompt_file, prompts[TEST_PROMPTS:])
    for temperature in args.temperatures:
        sampling = {"temperature": temperature, "max_new_tokens": ANSWER_LENGTH}
        data_file = args.out / f"{temperature}.jsonl"
        data = DataRecipe(str(prompt_file), data=str(data_file), data_batch_size=64, **sampling)
        for method, settings in {"dflash": {}, "dspark": {"rank": 64}}.items():
            out = args.out / f"{method}-{temperature}-{steps}"
            recipe = Recipe(
                method, draft_tokens=7, layers=1, anchors=24, learning_rate=2e-3, steps=steps, **SHARED, **settings
            )
            train(args.teacher, out, recipe, data)
            llm = jspec.LLM(args.teacher, out, draft_tokens=7, batch_size=64, verify="block")
            results = llm.generate(prompts[:TEST_PROMPTS], seed=0, **sampling)
            per_round = acceptance(results, 7)["tokens_per_round"]
            print(f"{method} at temperature {temperature}, {steps} updates: {per_round:.3f} tokens a round", flush=True)


def kforcing(args: argparse.Namespace, steps: int) -> None:
    out = args.out / f"kforcing-{steps}"
    train(args.teacher, out, Recipe("kforcing", steps=steps, **SHARED), DataRecipe(text=str(args.text)))
    seconds = 0
    for k, run in {1: out / "k1", 2: out / "k2", 4: out}.items():
        evaluation = last_evaluation(run)
        seconds += evaluation["seconds"]
        print(
            f"{steps} updates, k = {k} after {seconds / 60:.1f} minutes: "
            f"{perplexity_ratio(evaluation):.2f} times the teacher's perplexity, "
            f"{evaluation['tokens_per_round']:.2f} tokens a round when checked",
            flush=True,
        )


def write_wide_teacher(teacher: str, folder: Path) -> None:
    """Writes a copy with the same logits, whose layers have about as many weights as `DEEP_LAYERS` of the teacher's."""
    model = pruned(Checkpoint(teacher), jspec.load_model(teacher), None)
    config = model.network.config
    layer_weights = sum(value.size for name, value in model.values.items() if name.startswith("layers.0."))
    added_weights = layer_weights * (DEEP_LAYERS / config.num_layers - 1)
    added_channels = round(added_weights / (3 * config.layer.width))  # each is in three matrices

    random = np.random.default_rng(0)
    values = dict(model.values)
    for name, value in model.values.items():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            new_rows = random_weight(name, (added_channels, config.layer.width), random)
            values[name] = np.concatenate([value, new_rows])
        elif name.endswith("down_proj.weight"):
            values[name] = np.pad(value, ((0, 0), (0, added_channels)))
    raw = model.raw_config | {"intermediate_size": config.layer.mlp_width + added_channels}
    with staged(folder) as staging:
        write_model(staging, raw, transformer_config(raw, config.source), values, np.float32)


def own_samples(args: argparse.Namespace, steps: int) -> DataRecipe:
    """The teacher's answers to prompts from the text: a new one for every row of every update."""
    count = steps * SHARED["batch_size"] + SHARED["held_back"]
    prompt_file = args.out / f"sample-prompts-{steps}.jsonl"
    write_prompts(prompt_file, cut_prompts(args.text, count))
    data_file = args.out / f"samples-{steps}.jsonl"
    return DataRecipe(str(prompt_file), data=str(data_file), data_batch_size=64, max_new_tokens=ANSWER_LENGTH)


def arms(args: argparse.Namespace, steps: int) -> None:
    settings = {}
    data = DataRecipe(text=str(args.text))
    if args.arm == "B":
        settings["layers"] = DEEP_LAYERS
    elif args.arm == "C":
        wide_teacher = args.out.resolve() / "wide-teacher"
        write_wide_teacher(args.teacher, wide_teacher)
        settings["init"] = str(wide_teacher)
    elif args.arm == "D":
        settings["objective"] = "inversion"
        data = own_samples(args, steps)
    elif args.arm == "S":
        settings["architecture"] = "sequential"

    out = args.out / f"{args.arm}-{steps}"
    figures = train(args.teacher, out, Recipe("kforcing", steps=steps, **SHARED, **settings), data)

    seconds = figures["seconds"]
    seconds += sum(last_evaluation(stage)["seconds"] for stage in out.glob("k[0-9]"))
    if data.data:
        seconds += Corpus.open(Path(data.data)).seconds
    by_slot = ", ".join(f"{loss:.2f}" for loss in figures["loss_by_slot"])
    print(
        f"{args.arm} ({ARMS[args.arm]}), {steps} updates: {seconds / 60:.1f} minutes; "
        f"loss by slot {by_slot} against the teacher's {np.log(figures['teacher_perplexity']):.2f}; "
        f"{perplexity_ratio(figures):.2f} times its perplexity; "
        f"distinct pairs {figures['student_distinct_pairs']:.1%} against {figures['teacher_distinct_pairs']:.1%}; "
        f"{figures['tokens_per_round']:.2f} tokens a round when checked",
        flush=True,
    )


def main() -> None:
    parts = {"blocks": blocks, "kforcing": kforcing, "arms": arms}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("teacher")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=[1500])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 1.0], help="for blocks")
    parser.add_argument("--arm", choices=ARMS, help="; ".join(f"{arm}: {what}" for arm, what in ARMS.items()))
    args = parser.parse_args()
    if (args.part == "arms") != (args.arm is not None):
        parser.error("the part arms needs --arm, and no other part takes it")
    args.out.mkdir(parents=True, exist_ok=True)
    for steps in args.steps:
        parts[args.part](args, steps)


if __name__ == "__main__":
    main()
