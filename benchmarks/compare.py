"""Greedy decoding at batch 1 through jspec and through transformers, in turns on the same token ids."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

import jspec
from jspec.benchmark.prompts import PROMPTS
from jspec.benchmark.report import print_table
from jspec.text.prompt_files import read_prompts
from jspec.text.prompts import encode

Contender = Callable[[list[int], int], tuple[int, float]]  # gives the tokens after the first, and their seconds


def ours(llm: jspec.LLM, prompt: list[int], max_new_tokens: int) -> tuple[int, float]:
    [result] = llm.generate(prompt, max_new_tokens=max_new_tokens, temperature=0)
    return len(result.tokens) - 1, result.stats.decode_seconds


def theirs(worker: subprocess.Popen[str], mode: str, prompt: list[int], max_new_tokens: int) -> tuple[int, float]:
    assert worker.stdin and worker.stdout  # noqa: PT018
    print(json.dumps({"mode": mode, "prompt": prompt, "max_new_tokens": max_new_tokens}), file=worker.stdin, flush=True)
    answer = json.loads(worker.stdout.readline())
    return answer["tokens"], answer["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", help="a prompt file, in place of the built-in prompts")
    parser.add_argument("--limit", type=int, default=6)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--peer-dtype", default="bfloat16")
    parser.add_argument("--peer-modes", nargs="+", default=["plain", "assisted", "lookup"])
    args = parser.parse_args()

    target = jspec.load_model(args.model)
    drafters = {"plain": None, "draft model": args.drafter, "n-gram": "ngram"}
    llms = {f"jspec, {name}": jspec.LLM(target, drafter) for name, drafter in drafters.items()}
    texts = [entry.prompt for entry in read_prompts(args.prompts)] if args.prompts else PROMPTS
    prompts = [encode(text, llms["jspec, plain"].tokenizer) for text in texts[: args.limit]]

    script = Path(__file__).with_name("transformers_worker.py")
    command = [args.peer_python, str(script), args.model, args.drafter, args.peer_dtype]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        contenders: dict[str, Contender] = {name: partial(ours, llm) for name, llm in llms.items()}
        contenders |= {f"transformers, {mode}": partial(theirs, worker, mode) for mode in args.peer_modes}
        for run in contenders.values():
            run(prompts[0][:8], 4)
        timings = [{name: run(prompt, args.max_new_tokens) for name, run in contenders.items()} for prompt in prompts]

    speeds = {name: sum(t[name][0] for t in timings) / sum(t[name][1] for t in timings) for name in contenders}
    peer = max(speed for name, speed in speeds.items() if name not in llms)
    rows = [{"name": n, "speed": s, "plain": s / speeds["jspec, plain"], "peer": s / peer} for n, s in speeds.items()]
    columns = {"name": ("", "{}"), "speed": ("tokens/s", "{:.2f}"), "plain": ("vs jspec plain", "{:.2f}x")}
    print(f"jax {jax.__version__}, {len(prompts)} prompts, {args.max_new_tokens} new tokens")
    print_table(rows, columns | {"peer": ("vs the peer's best", "{:.2f}x")})


if __name__ == "__main__":
    main()
