"""Generates text, faster with a drafter and otherwise the same.

  python -m jspec.generate "Why is the sky blue?"
  python -m jspec.generate --prompts FILE --out FILE --model M --drafter D

Without --model or --config, SmolLM2-1.7B-Instruct answers and SmolLM2-135M-Instruct drafts, after a lookup.
"""

import contextlib
import gc
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jspec.cli import command, flags
from jspec.cli.bulk import Bulk
from jspec.result import Result, imbalance
from jspec.serving import options
from jspec.text.colours import LEGEND, as_ansi, printable
from jspec.text.prompt_files import Entry


def parser() -> command.Parser:
    parser = command.Parser("generate", __doc__)
    parser.usage = "%(prog)s (PROMPT | --prompts FILE) [options]"
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="its answer is streamed")
    parser.add_argument("--prompts", metavar="FILE", help="JSON Lines, a JSON array, CSV, or a prompt on each line")
    parser.add_argument("--out", metavar="FILE", help="JSON Lines, for the results of --prompts; a run resumes there")
    parser.add_argument("--encoding", **flags.ENCODING)
    parser.add_argument("--json", **flags.switch("print each result as one line of JSON"))
    parser.add_argument("--color", **flags.switch("print each answer whole, coloured by where its tokens came from"))
    flags.add(parser, "model and drafter", flags.MODEL)
    flags.add(parser, "generation (defaults come from the model, else greedy)", flags.GENERATION)
    flags.add(parser, "several hosts (run the same command on each)", flags.HOSTS)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    values = parser().values(arguments)
    if ("prompt" in values) == ("prompts" in values):
        raise ValueError('give either a prompt, as in `python -m jspec.generate "Hello"`, or --prompts FILE')
    if values.get("json") and values.get("color"):
        raise ValueError("--json has no colours: leave out one of --json and --color")
    if values.get("prompt") == "":
        raise ValueError("the prompt is empty")
    # A setting out of range should not have to wait for the model to load.
    options.per_prompt(flags.pick(values, flags.GENERATION), {}, 1)
    if "out" in values:
        return _in_bulk(values)
    entries = command.entries(values) or [Entry("the prompt", values["prompt"])]
    with command.joined(values) as first:
        totals = _answer(entries, values)
        if first:
            print(*[as_ansi(LEGEND)] * bool(values.get("color")), totals, sep="\n", file=sys.stderr)


def _in_bulk(values: command.Values) -> None:
    if "prompt" in values or values.get("color"):
        raise ValueError("--out is for --prompts FILE, and has no colours")
    settings = flags.pick(values, flags.GENERATION)
    shaping = flags.pick(values, ("model", "dtype", "quantize", "max_length", "generation_config"))
    shaping |= {"lossy": values.get("drafter")} if values.get("verify") == "none" else {}
    bulk = Bulk(values["prompts"], values.get("encoding"), values["out"], settings | shaping, settings.get("n", 1))
    with command.joined(values) as first, bulk.resumed() if first else contextlib.nullcontext():
        from jspec.llm import LLM
        from jspec.parallel import hosts
        from jspec.parallel.kernels import describe

        lines = int(hosts.agree(np.int32(bulk.lines)))
        if not first:
            bulk.follow(lines)
        elif lines and not bulk.finished:
            print(f"Resuming with {bulk.status}", file=sys.stderr)
        if not bulk.finished:
            llm = LLM(**flags.pick(values, flags.MODEL))
            totals = Totals(describe(llm.target.placement), bulk.n)
            bulk.run(llm, settings, totals.add, writes=first)
            if first and totals.results:
                print(totals, file=sys.stderr)
        if first:
            print(bulk.status, file=sys.stderr)


def _answer(entries: Sequence[Entry], values: command.Values) -> "Totals":
    from jspec.llm import LLM
    from jspec.parallel.kernels import describe

    settings = flags.pick(values, flags.GENERATION)
    llm = LLM(**flags.pick(values, flags.MODEL))
    shown = printable if sys.stdout.isatty() else str
    n = settings.get("n", 1)
    totals = Totals(describe(llm.target.placement), n)
    with command.locating(entries):
        if "prompt" in values and n == 1 and not (values.get("json") or values.get("color")):
            stream = llm.stream(values["prompt"], **settings)
            for piece in stream:
                print(shown(piece), end="", flush=True)
            print(flush=True)
            assert stream.result is not None
            totals.add(stream.result)
        else:
            for result in llm.results([entry.prompt for entry in entries], **settings):
                if values.get("json"):
                    print(json.dumps(result.to_dict()), flush=True)
                else:
                    if n > 1:  # stdout is for results alone
                        prompt, sample = divmod(totals.results, n)
                        print(f"--- prompt {prompt + 1}, sample {sample + 1} of {n}", file=sys.stderr, flush=True)
                    text = result.text if llm.tokenizer else " ".join(map(str, result.tokens))
                    print(result.coloured() if values.get("color") else shown(text), flush=True)
                totals.add(result)
    return totals


class Totals:
    """The line of figures. One prompt's speed leaves out its prefill; that of several is over the whole run."""

    def __init__(self, device: str, n: int) -> None:
        self.device, self.n, self.began = device, n, time.perf_counter()
        self.results = self.tokens = self.rounds = self.accepted = 0
        self.expert_load: Any = 0

    def add(self, result: Result) -> None:
        self.last, self.decoded = result.stats, result.decoded
        self.results += 1
        self.tokens += len(result.tokens)
        self.rounds += len(result.stats.accepted)
        self.accepted += sum(result.stats.accepted)
        self.expert_load += np.array(result.stats.expert_load or 0)

    def __str__(self) -> str:
        if self.results == 1:
            speed = self.decoded / max(self.last.decode_seconds, 1e-9)
            also = f"prefill {self.last.prefill_seconds:.1f} s"
        else:
            speed = self.tokens / (time.perf_counter() - self.began - self.last.compile_seconds)
            also = f"{self.results} {'samples' if self.n > 1 else 'prompts'}"
        if np.ndim(self.expert_load):
            also += f", busiest expert {imbalance(self.expert_load):.1f}x the mean"
        also += ", lossy" * self.last.lossy
        per_round = 1 + self.accepted / max(1, self.rounds)
        return (
            f"{self.tokens} tokens, {speed:.1f} tokens/s, {per_round:.2f} tokens per round"
            f" ({also}, compiling {self.last.compile_seconds:.1f} s) on {self.device}"
        )


if __name__ == "__main__":
    gc.set_threshold(50_000)  # importing and tracing make many objects, and few cycles
    command.run(main)
