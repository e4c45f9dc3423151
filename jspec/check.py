"""Checks that a drafter fits its model, and names the fault if it does not.

  python -m jspec.check --model M --drafter D

It decodes a few prompts and reports acceptance by position. Where that is poor, it tries the usual suspects: the chat
template or thinking mode, the vocabulary map, the anchor slot, the embedding's scale, an assistant's position, the
feature layers, the final norm and the RoPE base. The exit status is 1 if one of them repairs it.
"""

import json
import sys
from collections.abc import Sequence

from jspec.cli import command, flags

MODEL = ("model", "drafter", *flags.LOADING)
GENERATION = ("max_new_tokens", "raw", "chat_template_kwargs")


def parser() -> command.Parser:
    parser = command.Parser("check", __doc__)
    parser.add_argument("--prompts", metavar="FILE", help="in place of the built-in prompts")
    parser.add_argument("--encoding", **flags.ENCODING)
    parser.add_argument("--thorough", **flags.switch("try every suspect, even if acceptance is good"))
    parser.add_argument("--json", **flags.switch("print the report as one line of JSON"))
    flags.add(parser, "model and drafter", flags.pick(flags.MODEL, MODEL))
    flags.add(parser, "generation (48 greedy tokens by default)", flags.pick(flags.GENERATION, GENERATION))
    # So that any preset of `generate` can be checked.
    parser.unread = flags.MODEL.keys() | flags.GENERATION.keys()
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    values = parser().values(arguments)
    if values.get("drafter", "none") == "none":
        raise ValueError("name the drafter to check, with --drafter")
    entries = command.entries(values)

    from jspec.diagnosis import diagnose

    settings = flags.pick(values, ("thorough", *MODEL, *GENERATION))
    with command.locating(entries):
        report = diagnose(prompts=[entry.prompt for entry in entries] or None, **settings)
    print(json.dumps(report.to_dict()) if values.get("json") else report, flush=True)
    if report.fault is not None:
        sys.exit(1)


if __name__ == "__main__":
    command.run(main)
