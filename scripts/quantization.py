"""The perplexity of a text in the model's own type, in int8 and in int4, as `llama-perplexity -c 512` measures it."""

import argparse
from pathlib import Path

import jspec
from jspec.decoding.scoring import perplexity
from jspec.text.prompts import encode

PIECE = 512

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--quantize", nargs="+", default=["none", "int8", "int4"])
parser.add_argument("--chunks", type=int, default=4)
args = parser.parse_args()

for quantize in args.quantize:
    llm = jspec.LLM(args.model, quantize=quantize)
    ids = encode(args.text.read_text(), llm.tokenizer, raw=True)[: PIECE * args.chunks]
    pieces = [ids[start : start + PIECE] for start in range(0, len(ids), PIECE)]
    figure = perplexity(llm.target, pieces, [PIECE // 2 + 1] * len(pieces))
    print(f"{quantize}: {figure:.3f} on the second halves of {len(pieces)} pieces", flush=True)
