"""Options as flags: their Python names, with dashes."""

import argparse
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from jspec.cli.schema_files import schema_or_file
from jspec.interface import options
from jspec.runtime.option import Option

if TYPE_CHECKING:
    from jspec.cli.command import Parser

MODEL = {
    "model": Option("the target: a Hugging Face id or a folder", "ID|DIR"),
    "drafter": Option(
        "'auto', a checkpoint, 'mtp', your module:Name, 'recycle', 'ngram' or 'suffix', "
        "any of the last three with a + before another, or 'none'",
        "ID|DIR",
    ),
    **options.SETTINGS,
}
LOADING = options.LOADING
GENERATION = options.OPTIONS | {
    "json_schema": options.OPTIONS["json_schema"]._replace(metavar="JSON|FILE", parse=schema_or_file)
}
HOSTS = {
    "coordinator": Option("the address of process 0, or 'auto' to ask a TPU pod or a cluster", "HOST:PORT"),
    "num_processes": Option("how many there are", "N", int),
    "process_id": Option("which this is, from 0", "I", int),
}
ENCODING: Any = {"metavar": "NAME", "help": "of the input file, such as cp1252; UTF-8, UTF-16 and UTF-32 need none"}


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def switch(description: str) -> dict[str, Any]:
    return {"action": argparse.BooleanOptionalAction, "help": description}


def add(parser: "Parser", title: str, flags: Mapping[str, Option], swept: Collection[str] = ()) -> None:
    """Those that are `swept` take several values, though their option takes one."""
    group = parser.add_argument_group(title)
    for name, option in flags.items():
        text = option.help + ("" if option.default is None else f" ({option.default})")
        form = switch(text) if option.parse is bool else {"type": option.parse, "metavar": option.metavar, "help": text}
        if option.many or name in swept:
            form |= {"nargs": "+", "action": "extend" if option.many else "store"}
        flag = spelling(name)
        if option.word:
            with_word = group.add_argument(
                f"{flag}={option.word}", dest=name, action="store_const", const=option.word, help=argparse.SUPPRESS
            )
            parser.arguments.append(with_word)
        action = group.add_argument(flag, **form)
        action.const = option.word
        parser.arguments.append(action)


def pick(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}
