"""What reinforcement learning asks of a sampler: new weights, and lookup across a group."""

import argparse
import time
from functools import partial

import jax

import jspec
from jspec.result import acceptance
from jspec.text.prompt_files import read_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["weights", "group"])
parser.add_argument("prompts")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--limit", type=int, default=16, help="prompts")
args = parser.parse_args()
prompts = [entry.prompt for entry in read_prompts(args.prompts)]


def per_round(results):
    return acceptance(results, 64)["tokens_per_round"]


def weights():
    llm, compiled = jspec.LLM(args.model, "ngram"), []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append("backend" in event))
    answer = lambda llm: [x.tokens for x in llm.generate(prompts[:2], max_new_tokens=32)]  # noqa: E731
    before, fresh = answer(llm), jspec.LLM(jax.tree.map(lambda x: x * 1.1, llm.target))
    expected, old = answer(fresh), llm.target
    wide = jax.tree.unflatten(
        jax.tree.structure(jspec.load_model(args.model, dtype="float32")),
        [x.astype("float32") for x in jax.tree.leaves(fresh.target)],
    )
    for name, new in {"the same type": fresh.target, "float32": jax.block_until_ready(wide)}.items():
        compiled.clear()
        seconds = []
        for model in (new, old, new, old, new):
            began = time.perf_counter()
            llm.update_weights(model)
            seconds.append(round(time.perf_counter() - began, 2))
        equal = answer(llm) == expected != before
        print(f"From {name}: {seconds[::2]} s, {sum(compiled)} compilations, tokens of a fresh LLM: {equal}")


def group():
    for name in ("ngram", "suffix"):
        llm = jspec.LLM(args.model, name, draft_tokens=7, batch_size=16)
        sample = partial(llm.generate, prompts[: args.limit], n=8, temperature=0.8, max_new_tokens=192)
        print(f"{name}: {per_round(sample(seed=0)):.3f} tokens a round", flush=True)
        if name == "suffix":
            print(f"with earlier answers: {per_round(sample(seed=1)):.3f}")


{"weights": weights, "group": group}[args.part]()
