"""The two fastest builds of the CPU's kernels that this processor runs, on the default pair, taking turns."""

import dataclasses
from functools import partial

import jspec
from jspec.benchmark.prompts import PROMPTS
from pallas_kernels.native import library
from pallas_kernels.timing import take_turns

target, contenders = jspec.load_model("HuggingFaceTB/SmolLM2-1.7B-Instruct"), {}


def answer(llm: jspec.LLM, tokens: int, prompt: str) -> jspec.Result:
    return llm.generate(prompt, max_new_tokens=tokens, temperature=0, ignore_eos=True)[0]


for build in library.runnable()[-2:]:
    model = target.replace(placement=dataclasses.replace(target.placement, backend=library.load(build)))
    for name, drafter, tokens in [("plain", None, 24), ("default", "ngram+HuggingFaceTB/SmolLM2-135M-Instruct", 64)]:
        llm = jspec.LLM(model, drafter, prefix_cache=False)
        answer(llm, tokens, PROMPTS[3])
        contenders[build, name] = map(partial(answer, llm, tokens), PROMPTS[:3])

results = take_turns(contenders)
for (build, name), own in results.items():
    speed = sum(len(x.tokens) - 1 for x in own) / sum(x.stats.decode_seconds for x in own)
    prefill = sum(x.stats.prompt_tokens for x in own) / sum(x.stats.prefill_seconds for x in own)
    same = all(x.tokens[:24] == y.tokens for x, y in zip(own, results[build, "plain"], strict=True))
    print(f"{build}, {name}: {speed:.1f} tokens/s, prefill {prefill:.0f}, the same tokens as plain: {same}")
