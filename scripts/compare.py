"""Greedy decoding through jspec, transformers and llama.cpp, in turns on the same token ids."""

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Sequence
from functools import partial

import contenders
import jax
from contenders import Contender, Timing

import jspec
from jspec.benchmark import profile, transformers_worker
from jspec.benchmark.prompts import PROMPTS
from jspec.benchmark.report import print_table
from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.text.prompt_files import read_prompts
from jspec.text.prompts import encode
from pallas_kernels.timing import take_turns

TRIAL_PROMPTS, TRIAL_TOKENS = 3, 32  # of the measured ones, on which each of llama.cpp's modes finds its best setting
COLUMNS = {
    "name": ("", "{}"),
    "speed": ("tokens/s", "{:.2f}"),
    "plain": ("vs jspec plain", "{:.2f}x"),
    "transformers": ("vs transformers' best", "{:.2f}x"),
    "llama.cpp": ("vs llama.cpp's best", "{:.2f}x"),
    "prefill": ("prefill, tokens/s", "{:.1f}"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--quantize", choices=["int8", "int4"], help="jspec's target; give llama.cpp Q8_0 or Q4_0")
parser.add_argument("--draft-tokens", type=int, help="also run jspec's draft model at this fixed depth")
parser.add_argument("--modes", nargs="*", default=["draft model", "n-gram", "both"], help="beside plain decoding")
parser.add_argument("--prompts", help="a prompt file, in place of the built-in prompts")
parser.add_argument("--limit", type=int, default=6)
parser.add_argument("--repeats", type=int, default=1)
parser.add_argument("--max-new-tokens", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=1, help="above 1, only plain decoding, and no transformers")
parser.add_argument("--prompt-tokens", type=int, default=0, help="make each prompt N tokens long")
parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch and transformers")
parser.add_argument("--peer-dtype", default="bfloat16")
parser.add_argument("--peer-modes", nargs="*", default=["plain", "assisted", "lookup"], help="of transformers")
parser.add_argument("--llama-cpp", nargs=3, metavar=("SERVER", "MODEL", "DRAFTER"), help="GGUF, the last in Q8_0")
args = parser.parse_args()


def serve(flags: str) -> contextlib.AbstractContextManager[Contender]:
    server, model, drafter = args.llama_cpp
    files = ["--model", model, *["--model-draft", drafter] * ("draft-simple" in flags)]
    return contenders.llama_cpp(server, files + flags.split(), rows, length, os.cpu_count() or 1)


def speed(timings: Sequence[Timing]) -> float:
    return sum(t.tokens for t in timings) / sum(t.decode_seconds for t in timings)


def best_flags(choices: list[str], prompts: list[list[int]]) -> str:
    def trial(flags: str) -> float:
        with serve(flags) as run:
            result = speed([run([prompt], TRIAL_TOKENS) for prompt in prompts])
        print(f"llama.cpp {flags}: {result:.2f} tokens/s in its trial", file=sys.stderr)
        return result

    return max(choices, key=trial) if len(choices) > 1 else choices[0]


target, rows = jspec.load_model(args.model), args.batch_size
drafters = {"plain": None, "draft model": args.drafter, "n-gram": "ngram", "both": f"ngram+{args.drafter}"}
drafters = {mode: drafters[mode] for mode in ["plain", *args.modes * (rows == 1)]}
texts = [entry.prompt for entry in read_prompts(args.prompts)] if args.prompts else PROMPTS
if args.prompt_tokens:  # each prompt is then the ones before it too, so that it is long enough
    texts = ["\n\n".join(texts[index + 1 :] + texts[: index + 1]) for index in range(args.limit)]
tokenizer = load_tokenizer(str(target.config.source))
prompts = [encode(text, tokenizer)[-args.prompt_tokens :] for text in texts[: args.limit]]
turns = [[prompts[(start + row) % len(prompts)] for row in range(rows)] for start in range(0, len(prompts), rows)]
turns *= args.repeats
length = max(map(len, prompts)) + args.max_new_tokens + 128
ours = partial(profile.contender, target, rows=rows, length=length, quantize=args.quantize)
llms = {name: ours(drafter) for name, drafter in drafters.items()}
if args.draft_tokens:
    llms[f"draft model, depth {args.draft_tokens}"] = ours(args.drafter, draft_tokens=args.draft_tokens)
field: dict[str, Contender] = {f"jspec, {name}": partial(contenders.ours, llm) for name, llm in llms.items()}

bandwidth = profile.bandwidth_meter(target.placement)
with contextlib.ExitStack() as running:
    if args.peer_modes and rows == 1:
        command = transformers_worker.command(args.model, args.drafter, args.peer_dtype, args.peer_python)
        worker = running.enter_context(contenders.transformers(command))
        field |= {f"transformers, {mode}": partial(worker, mode) for mode in args.peer_modes}
    for run in field.values():  # waits for the worker to load, so that it disturbs no trial
        run([prompt[:8] for prompt in turns[0]], 8)
    if args.llama_cpp:
        for mode in drafters:
            best = best_flags(contenders.LLAMA_FLAGS[mode], prompts[:TRIAL_PROMPTS])
            field[f"llama.cpp, {mode}"] = running.enter_context(serve(best))
    laps = {name: map(partial(run, limit=args.max_new_tokens), turns) for name, run in field.items()}
    # The bandwidth drifts too, so it is measured just before plain decoding.
    timings = take_turns({"bandwidth": (bandwidth() for _ in turns)} | laps)

speeds = {name: speed(timings[name]) for name in field}
bests = {name.partition(",")[0]: x for name, x in sorted(speeds.items(), key=lambda pair: pair[1])}
table = []
for name, x in speeds.items():
    prefill = sum(len(prompt) for turn in turns for prompt in turn) / sum(t.prefill_seconds for t in timings[name])
    ratios = {peer: x / best for peer, best in bests.items()}
    table.append({"name": name, "speed": x, "plain": x / speeds["jspec, plain"], "prefill": prefill} | ratios)
print(f"jax {jax.__version__}, {len(prompts)} prompts, {args.max_new_tokens} new tokens, batch {rows}")
print_table(table, {key: column for key, column in COLUMNS.items() if key in table[0]})
limit, traffic = statistics.harmonic_mean(timings["bandwidth"]), profile.weight_traffic(llms["plain"].target) or 0
share = traffic * speeds["jspec, plain"] / rows / limit
print(f"jspec's plain decoding reads its weights at {share:.0%} of the measured {limit / 1e9:.1f} GB/s.")
