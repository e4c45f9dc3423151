"""Whether greedy speculation gives just the tokens of plain decoding, in the model's own type, in int8 and in int4."""

import argparse

import jspec
from jspec.text.prompt_files import read_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", metavar="FILE")
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("drafter", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--count", type=int, default=6, help="how many of the prompts to use")
parser.add_argument("--new-tokens", type=int, default=64)
args = parser.parse_args()

prompts = [entry.prompt for entry in read_prompts(args.prompts)[: args.count]]
options = {"max_new_tokens": args.new_tokens, "temperature": 0, "ignore_eos": True}
# The sizes are fixed, since a scheduler might turn a drafter off.
cases = {
    "n-gram before the draft model, alone": {"drafter": f"ngram+{args.drafter}", "draft_tokens": 3, "batch_size": 1},
    "recycle's trees, in one batch": {
        "drafter": "recycle",
        "tree_nodes": 8,
        "draft_tokens": 7,
        "batch_size": args.count,
    },
}
for quantize in (None, "int8", "int4"):
    plain = jspec.LLM(args.model, quantize=quantize, batch_size=1)
    expected = plain.generate(prompts, **options)
    for name, settings in cases.items():
        results = jspec.LLM(plain.target, **settings).generate(prompts, **options)
        equal = sum(result.tokens == own.tokens for result, own in zip(results, expected, strict=True))
        per_round = sum(result.stats.tokens_per_round for result in results) / len(results)
        precision = quantize or plain.target.dtype
        print(f"{precision}, {name}: {equal} of {len(results)} equal, {per_round:.2f} tokens a round", flush=True)
