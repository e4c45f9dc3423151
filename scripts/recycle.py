"""What `recycle` gains over `ngram`, greedily and from an empty table.

`rounds` counts tokens a round at each size of tree. `speed` times both beside plain decoding, as the scheduler sizes
them. `edit` counts tokens a round while the model rewrites a file of 100 lines with one small change.
"""

import argparse
import itertools
import json
from pathlib import Path

import jax
import numpy as np

import jspec
from jspec.decoding.drafter import SCHEDULED_DEPTH
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.methods.ngram import look_up

SHAPES = {
    "square": ("side", "side * side"),
    "rectangle": ("width, height", "width * height"),
    "triangle": ("base, height", "base * height / 2"),
    "circle": ("radius", "PI * radius**2"),
    "ellipse": ("major, minor", "PI * major * minor"),
    "ring": ("outer, inner", "PI * (outer**2 - inner**2)"),
    "sector": ("radius, angle", "angle * radius**2 / 2"),
    "rhombus": ("first, second", "first * second / 2"),
    "trapezoid": ("top, bottom, height", "(top + bottom) * height / 2"),
    "polygon": ("perimeter, apothem", "perimeter * apothem / 2"),
    "cube": ("edge", "6 * edge**2"),
    "sphere": ("radius", "4 * PI * radius**2"),
    "dome": ("radius, height", "2 * PI * radius * height"),
    "cone": ("radius, slant", "PI * radius * (radius + slant)"),
    "cylinder": ("radius, height", "2 * PI * radius * (radius + height)"),
    "torus": ("major, minor", "4 * PI**2 * major * minor"),
    "pyramid": ("side, slant", "side**2 + 2 * side * slant"),
    "tetrahedron": ("edge", "3**0.5 * edge**2"),
    "octahedron": ("edge", "2 * 3**0.5 * edge**2"),
}


def file_to_edit() -> str:
    """Five lines of heading, and five for each shape."""
    heading = '"""Areas of shapes."""\n\n__version__ = "1.0"\n\nPI = 3.14159\n'
    function = '\n\ndef {0}_area({1}):\n    """Returns the area of the {0}."""\n    return {2}\n'
    return heading + "".join(function.format(name, *formula) for name, formula in SHAPES.items())


def read_prompts(arguments: argparse.Namespace) -> list[str]:
    lines = arguments.prompts.read_text().splitlines()
    return [json.loads(line)["prompt"] for line in lines[: arguments.count]]


def tokens_a_round(results: list[jspec.Result]) -> float:
    return sum(result.decoded for result in results) / sum(len(result.stats.accepted) for result in results)


def ngram_replayed(results: list[jspec.Result], deepest: int) -> dict[int, float]:
    """The tokens a round of `ngram` at each depth. A greedy answer decides them, so no model has to run."""
    slots = max(len(result.prompt_token_ids) + len(result.tokens) for result in results)
    guess = jax.jit(look_up, static_argnames="count")
    rounds = dict.fromkeys(range(1, deepest + 1), 0)
    for result in results:
        answer = result.tokens
        right = {}
        for done in range(1, len(answer)):
            text = Sequence([*result.prompt_token_ids, *answer[:done]], slots)
            guesses, matched = guess(prompts_of(Sizes(1, slots, 1), [text]).context, count=deepest)
            agrees = [guessed == token for guessed, token in zip(guesses[0].tolist(), answer[done:], strict=False)]
            right[done] = int(np.cumprod(agrees).sum()) if matched.item() else 0
        for depth in rounds:
            done = 1
            while done < len(answer):
                done += min(right[done], depth) + 1
                rounds[depth] += 1
    tokens = sum(len(result.tokens) - 1 for result in results)
    return {depth: tokens / count for depth, count in rounds.items()}


def count_rounds(arguments: argparse.Namespace) -> None:
    for nodes in arguments.nodes:
        sizing = {"tree_nodes": nodes, "draft_tokens": min(32, nodes - 1)}
        llm = jspec.LLM(arguments.model, "recycle", quantize=arguments.quantize, batch_size=arguments.batch, **sizing)
        results = llm.generate(read_prompts(arguments), max_new_tokens=arguments.new_tokens, temperature=0.0)
        recycle = tokens_a_round(results)
        ngram = max(ngram_replayed(results, nodes - 1).values())
        print(f"{nodes} nodes: recycle {recycle:.2f}, ngram {ngram:.2f}, ratio {recycle / ngram:.2f}", flush=True)


def time_in_turns(arguments: argparse.Namespace) -> None:
    """A prompt is seen once by each drafter, since the table would remember its answer."""
    first, *prompts = read_prompts(arguments)
    options = {"max_new_tokens": arguments.new_tokens, "temperature": 0.0}
    plain = jspec.LLM(arguments.model, "none", quantize=arguments.quantize, batch_size=1)
    llms = {"plain": plain}
    for name in ("ngram", "recycle"):
        llms[name] = jspec.LLM(plain.target, name, batch_size=1)
    for llm in llms.values():  # which compiles, and measures the costs
        llm.generate(first, **options)

    results: dict[str, list[jspec.Result]] = {name: [] for name in llms}
    for prompt, name in itertools.product(prompts, llms):
        results[name] += llms[name].generate(prompt, **options)
    speeds = {
        name: sum(result.decoded for result in own) / sum(result.stats.decode_seconds for result in own)
        for name, own in results.items()
    }
    for name, own in results.items():
        nodes = 1 + np.mean([count for result in own for count in result.stats.verified])
        print(
            f"{name:>7}: {speeds[name]:5.1f} tokens/s, {speeds[name] / speeds['ngram']:.2f} times ngram, "
            f"{tokens_a_round(own):.2f} tokens and {nodes:.1f} nodes a round"
        )


def rewrite_a_file(arguments: argparse.Namespace) -> None:
    source = file_to_edit()
    prompt = f"```python\n{source}```\n\nChange the version from 1.0 to 1.1. Write the whole file again, unchanged otherwise."
    llm = jspec.LLM(
        arguments.model, "recycle", quantize=arguments.quantize, batch_size=1, draft_tokens=arguments.draft_tokens
    )
    results = llm.generate(prompt, max_new_tokens=arguments.new_tokens, temperature=0.0)
    lines = [line for line in source.replace('"1.0"', '"1.1"').splitlines() if line]
    written = sum(line in results[0].text.splitlines() for line in lines)
    print(f"the answer has {len(results[0].tokens)} tokens, and {written} of the {len(lines)} lines that it should")
    recycle = tokens_a_round(results)
    ngram = ngram_replayed(results, SCHEDULED_DEPTH)[SCHEDULED_DEPTH]
    print(f"recycle {recycle:.2f}, ngram at its deepest default {ngram:.2f}, ratio {recycle / ngram:.2f}")


parser = argparse.ArgumentParser(description=__doc__)
parts = parser.add_subparsers(required=True)
rounds_part = parts.add_parser("rounds")
rounds_part.set_defaults(run=count_rounds, count=60, new_tokens=64)
rounds_part.add_argument("--nodes", nargs="+", type=int, default=[16, 64])
rounds_part.add_argument("--batch", type=int, default=4)
speed_part = parts.add_parser("speed")
speed_part.set_defaults(run=time_in_turns, count=7, new_tokens=96)
edit_part = parts.add_parser("edit")
edit_part.set_defaults(run=rewrite_a_file, new_tokens=1024)
edit_part.add_argument("--draft-tokens", type=int, help="by default, the scheduler chooses")
for part in (rounds_part, speed_part):
    part.add_argument("prompts", type=Path, help='a JSONL file whose records have a "prompt"')
    part.add_argument("--count", type=int, default=part.get_default("count"), help="how many of them to use")
for part in (rounds_part, speed_part, edit_part):
    part.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    part.add_argument("--quantize", choices=["int8", "int4"])
    part.add_argument("--new-tokens", type=int, default=part.get_default("new_tokens"))
parsed = parser.parse_args()
parsed.run(parsed)
