"""A drafter that learns against a frozen one, while their policy is fine-tuned on worked sums or on a text."""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

import jspec
from jspec.result import acceptance

HELD_OUT, ROWS, LENGTH = 32, 4, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="in place of the sums. The prompts are the first six words of its lines")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--share", type=float, default=0.5)
args = parser.parse_args()

policy, optimiser = jspec.load_model(args.model, dtype="float32"), optax.adam(1e-4)
frozen, learner = (jspec.LLM(args.model, args.drafter, draft_tokens=4) for _ in range(2))
random, tokenizer = np.random.default_rng(0), learner.tokenizer


def worked(a, b):
    tens, ones = (a - a % 10, b - b % 10), (a % 10, b % 10)
    steps = (f"{name}: {x} and {y} make {x + y}." for name, (x, y) in {"Tens": tens, "Ones": ones}.items())
    return f"Working. {' '.join(steps)} Together, {sum(tens)} and {sum(ones)} make {a + b}.\nAnswer: {a + b}"


if args.text:
    lines = [line for line in args.text.read_text().splitlines() if len(line.split()) > 12]
    examples = [(" ".join(line.split()[:6]), line + "\n") for line in lines]
else:
    questions = {(a, b): f"What is {a} + {b}?\n" for a in range(10, 100) for b in range(10, 100)}
    examples = [(x, x + worked(*pair) + tokenizer.eos_token) for pair, x in questions.items()]
prompts, texts = zip(*(examples[x] for x in random.permutation(len(examples))[:2000]), strict=True)
corpus = np.concatenate([tokenizer.encode(text) for text in texts[HELD_OUT:]])


@partial(jax.jit, donate_argnums=(0, 1))
def update(policy, state, tokens):
    gradients = jax.grad(lambda policy: -jspec.token_logprobs(policy, tokens).mean())(policy)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(policy, updates), state


def sample(llm, prompts, seed):
    results = llm.generate(list(prompts), temperature=0.8, max_new_tokens=64, raw=True, seed=seed)
    return results, f"{acceptance(results, 4)['tokens_per_round']:.3f} tokens a round"


state = optimiser.init(policy)
print("at first:", sample(frozen, prompts[:HELD_OUT], 0)[1], flush=True)
for step in range(1, args.steps + 1):
    starts = random.integers(0, len(corpus) - LENGTH, (ROWS, 1))
    policy, state = update(policy, state, corpus[starts + np.arange(LENGTH)])
    learner.update_weights(policy)
    results, figure = sample(learner, [prompts[x] for x in random.integers(HELD_OUT, len(prompts), 8)], step)
    print(f"step {step}: {figure}, {learner.learn(results, share=args.share)}", flush=True)
frozen.update_weights(policy)
for name, llm in (("frozen", frozen), ("learning", learner)):
    print(f"{name}:", sample(llm, prompts[:HELD_OUT], 0)[1])
