"""Whether greedy speculation gives just the tokens of plain decoding, in bfloat16 and in int8.

python benchmarks/exactness.py FILE [MODEL] [DRAFTER]
"""

import sys

import jspec
from jspec.text.prompt_files import read_prompts

PROMPTS, TOKENS = 12, 128


def main(
    path: str, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", drafter: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    target, prompts = jspec.load_model(model), [entry.prompt for entry in read_prompts(path)[:PROMPTS]]
    cases = {
        "plain": {},
        "draft model": {"drafter": drafter, "draft_tokens": 3},
        "n-gram": {"drafter": "ngram"},
        "tree": {"drafter": drafter, "draft_tokens": 3, "tree_nodes": 6, "tree_width": 2},
    }
    for quantize in (None, "int8"):
        expected = None
        for name, options in cases.items():
            for rows in (1, PROMPTS):
                llm = jspec.LLM(target, quantize=quantize, batch_size=rows, **options)
                results = llm.generate(prompts, max_new_tokens=TOKENS, ignore_eos=True)
                expected = expected or results
                same = sum(a.tokens == b.tokens for a, b in zip(results, expected, strict=True))
                each = sum(result.stats.tokens_per_round for result in results) / PROMPTS
                print(
                    f"{quantize or target.dtype}, {name}, batch {rows}: {same} of {PROMPTS} equal, {each:.2f} a round"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
