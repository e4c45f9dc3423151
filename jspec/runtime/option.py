"""The kinds of option. One `Option` gives a keyword its default, its check and its help, and a flag its form."""

import inspect
import json
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from jspec.runtime.validation import check_choice, check_integer, check_nesting, check_number, did_you_mean

Function = TypeVar("Function", bound=Callable[..., Any])


class Option(NamedTuple):
    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] = str  # from the text of a flag or a preset; `bool` makes a switch
    check: Callable[[str, Any], Any] = lambda name, value: value  # None is exempt where the type allows it
    default: Any = None
    many: bool = False  # whether its flag takes several values
    off: str | None = None  # what None stands for
    annotation: Any = Any
    word: str | None = None  # a switch's third value, beside True and False


def whole(help: str, lowest: int = 1, highest: int = 2**31 - 1, **more: Any) -> Option:
    return Option(help, "N", int, partial(check_integer, lowest=lowest, highest=highest), **more)


def number(help: str, lowest: float, highest: float, above: bool = False) -> Option:
    return Option(help, "X", float, partial(check_number, lowest=lowest, highest=highest, above=above))


def choice(help: str, *choices: str, **more: Any) -> Option:
    return Option(help, "|".join(choices), str, partial(check_choice, choices=choices), **more)


def whole_or(word: str, help: str, **more: Any) -> Option:
    def parse(text: str) -> int | str:
        if text != word and not text.lstrip("-").isdecimal():
            raise ArgumentTypeError(f"{text!r} is neither a whole number nor {word!r}")
        return text if text == word else int(text)

    return Option(help, f"N|{word}", parse, **more)


def mapping(help: str) -> Option:
    def check(name: str, value: Any) -> None:
        if not isinstance(value or {}, Mapping):
            raise ValueError(f"{name}={value!r} must be a mapping")

    return Option(help, "JSON", partial(from_json, dict), check)


def from_json(kind: type, text: str) -> Any:
    try:
        check_nesting("it", value := json.loads(text))
        if isinstance(value, kind | list):
            return kind(value)
    except (ValueError, TypeError, RecursionError):
        pass
    example = "a JSON list" if kind is list else 'a JSON object such as {"enable_thinking": false}'
    raise ArgumentTypeError(f"{text[:80]!r} is not {example}")


def table(keywords: type) -> dict[str, Option]:
    """The entries of a `TypedDict`, each of which is written as `name: Annotated[type, Option]`."""
    entries = {name: get_args(hint) for name, hint in get_type_hints(keywords, include_extras=True).items()}
    return {name: option._replace(annotation=annotation) for name, (annotation, option) in entries.items()}


def checked(options: Mapping[str, Option], given: Mapping[str, Any]) -> Any:
    """Every option's value: the one that is given, or its default."""
    for name, value in given.items():
        if name not in options:
            raise ValueError(f"{name} is not an option: {did_you_mean(name, options)}")
        option = options[name]
        if value is not None or type(None) not in get_args(option.annotation):
            option.check(name, (value or option.off) if option.off else value)
    return {name: given.get(name, option.default) for name, option in options.items()}


def taking(options: Mapping[str, Option]) -> Callable[[Function], Function]:
    """Spells out a function's `**keywords`, for `help`, `inspect.signature` and a notebook's completion."""

    def spell_out(function: Any) -> Any:
        signature = inspect.signature(function)
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        keywords = [keyword(name, default=x.default, annotation=x.annotation) for name, x in options.items()]
        function.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *keywords])
        lines = (f"    {name}: {option.help}" for name, option in options.items())
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        return function

    return spell_out
