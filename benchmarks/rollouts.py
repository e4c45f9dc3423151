"""What reinforcement learning asks of a sampler: new weights, lookup across a group, and a drafter that keeps up."""

import argparse
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

import jspec
from jspec.result import acceptance
from jspec.text.prompt_files import read_prompts

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["weights", "group", "learning"])
parser.add_argument("prompts")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--drafter", default=SMALL, help="for learning")
parser.add_argument("--text", type=Path, help="for learning: what the policy is fine-tuned on")
parser.add_argument("--limit", type=int, default=16, help="prompts")
parser.add_argument("--steps", type=int, default=12, help="for learning")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="of the policy")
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
        llm.update_weights(old)
        compiled.clear()
        began = time.perf_counter()
        llm.update_weights(new)
        seconds, equal = time.perf_counter() - began, answer(llm) == expected != before
        print(f"From {name}: {seconds:.2f} s, {sum(compiled)} compilations, tokens of a fresh LLM: {equal}")


def group():
    for name in ("ngram", "suffix"):
        llm = jspec.LLM(args.model, name, draft_tokens=7, batch_size=16)
        sample = partial(llm.generate, prompts[: args.limit], n=8, temperature=0.8, max_new_tokens=192)
        print(f"{name}: {per_round(sample(seed=0)):.3f} tokens a round", flush=True)
        if name == "suffix":
            print(f"with earlier answers: {per_round(sample(seed=1)):.3f}")


def learning():
    policy, optimiser = jspec.load_model(args.model, dtype="float32"), optax.adam(args.learning_rate)
    frozen, learner = (jspec.LLM(args.model, args.drafter, draft_tokens=4) for _ in range(2))
    text, random = np.array(learner.tokenizer.encode(args.text.read_text()[:400_000])), np.random.default_rng(0)
    held_out, state = prompts[: args.limit], optimiser.init(policy)
    options = {"temperature": 0.8, "max_new_tokens": 64, "raw": True}

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(policy, state, tokens):
        gradients = jax.grad(lambda policy: -jspec.token_logprobs(policy, tokens).mean())(policy)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(policy, updates), state

    print(f"at first: {per_round(frozen.generate(held_out, seed=0, **options)):.3f} tokens a round", flush=True)
    for step in range(args.steps):
        starts = random.integers(0, len(text) - 128, (4, 1))
        policy, state = update(policy, state, text[starts + np.arange(128)])
        learner.update_weights(policy)
        results = learner.generate([prompts[x] for x in random.integers(args.limit, len(prompts), 8)], **options)
        print(f"step {step + 1}: {per_round(results):.3f}, {learner.learn(results, share=0.5)}", flush=True)
    frozen.update_weights(policy)
    for name, llm in (("frozen", frozen), ("learning", learner)):
        print(f"{name}: {per_round(llm.generate(held_out, seed=0, **options)):.3f} tokens a round")


{"weights": weights, "group": group, "learning": learning}[args.part]()
