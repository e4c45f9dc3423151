"""The perplexity of a text in the model's own type and in int8. The arguments are FILE [MODEL]."""

import sys

import jspec
from jspec.decoding.perplexity import perplexity
from jspec.text.prompt_files import read_prompts
from jspec.text.prompts import encode

PIECE, PIECES = 256, 8


path, model, *_ = *sys.argv[1:], "HuggingFaceTB/SmolLM2-1.7B-Instruct"
text = "\n\n".join(entry.prompt for entry in read_prompts(path))
for quantize in (None, "int8"):
    llm = jspec.LLM(model, quantize=quantize)
    ids = encode(text, llm.tokenizer, raw=True)[: PIECE * PIECES]
    pieces = [ids[start : start + PIECE] for start in range(0, len(ids), PIECE)]
    figure = perplexity(llm.target, pieces, [1] * len(pieces))
    print(f"{quantize or llm.target.dtype}: {figure:.3f} on {len(ids)} tokens")
