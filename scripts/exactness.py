"""Whether greedy speculation gives just the tokens of plain decoding, in bfloat16 and in int8."""

import argparse

import jspec
from jspec.text.prompt_files import read_prompts

PROMPTS, TOKENS = 12, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", metavar="FILE")
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("drafter", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()
target, prompts = jspec.load_model(args.model), [entry.prompt for entry in read_prompts(args.prompts)[:PROMPTS]]
chain = {"drafter": args.drafter, "draft_tokens": 3}
tree = chain | {"tree_nodes": 6, "tree_width": 2}
for quantize in (None, "int8"):
    expected = None
    for name, options in {"plain": {}, "draft model": chain, "n-gram": {"drafter": "ngram"}, "tree": tree}.items():
        for rows in (1, PROMPTS):
            llm = jspec.LLM(target, quantize=quantize, batch_size=rows, **options)
            results = llm.generate(prompts, max_new_tokens=TOKENS, ignore_eos=True)
            expected = expected or results
            same = sum(a.tokens == b.tokens for a, b in zip(results, expected, strict=True))
            each = sum(result.stats.tokens_per_round for result in results) / PROMPTS
            print(f"{quantize or target.dtype}, {name}, batch {rows}: {same} of {PROMPTS} equal, {each:.2f} a round")
