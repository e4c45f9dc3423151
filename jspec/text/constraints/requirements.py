"""What a request's options ask of its reply, checked as far as needs no tokenizer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jspec.runtime.validation import did_you_mean
from jspec.text.constraints.calls import Tool, tools_of
from jspec.text.messages import function_of

CONSTRAINTS = ("json_schema", "regex", "choices")
MOST_CHARACTERS = 100_000
SURROGATE = re.compile("[\ud800-\udfff]")
TOOL_MODES = ("auto", "none", "required")


@dataclass(frozen=True)
class Requirements:
    kind: str | None = None  # one of `CONSTRAINTS`
    text: str = ""  # that option's value
    tools: tuple[Tool, ...] = ()  # those that may be called, if calls are constrained at all
    tool_mode: str = "auto"  # a named function is "required", with that one tool and one call
    several_calls: bool = True
    thinking_budget: int | None = None
    has_tools: bool = False  # whether the prompt shows the model any

    @property
    def option(self) -> str | None:
        """The option to name in an error, or None if the reply is free."""
        if self.tool_mode == "required":
            return "tool_choice"
        if self.kind is not None:
            return self.kind
        if self.tools:
            return "tool_choice" if self.tool_mode == "none" else "parallel_tool_calls"
        return None if self.thinking_budget is None else "thinking_budget"

    @property
    def must_end(self) -> bool:
        """Whether the reply can come to a place where only a stop token may follow."""
        return self.kind is not None or (bool(self.tools) and self.tool_mode != "none")


def requirements_of(options: Mapping[str, Any], tools: Sequence[Any] | None) -> Requirements:
    """`options` are those of one prompt, and `tools` are those that its chat template is given."""
    kind = next((name for name in CONSTRAINTS if options.get(name) is not None), None)
    mode, function = check_tool_choice("tool_choice", options.get("tool_choice") or "auto")
    parallel = options.get("parallel_tool_calls")
    several_calls = function is None and (parallel is None or bool(parallel))
    if mode == "required" and not tools:
        raise ValueError(f"tool_choice={function or mode!r} needs tools, and there are none: give tools")
    if mode == "required" and kind in ("regex", "choices"):
        raise ValueError(f"tool_choice={function or mode!r} leaves no answer to keep to {kind}: give only one of them")

    constrained: tuple[Tool, ...] = ()
    # A pattern or a choice is the whole answer, even if it spells out a call.
    is_whole_answer = kind in ("regex", "choices")
    are_calls_free = mode == "auto" and not kind and several_calls
    if tools and not is_whole_answer and not are_calls_free:
        constrained = tools_of(tools)
    if function is not None:
        names = [tool.name for tool in constrained]
        if function not in names:
            raise ValueError(
                f"tool_choice names {function!r}, which is not among tools: {did_you_mean(function, names)}"
            )
        constrained = (constrained[names.index(function)],)
    return Requirements(
        kind=kind,
        text="" if kind is None else check_constraint(kind, options[kind]),
        tools=constrained,
        tool_mode=mode,
        several_calls=several_calls,
        thinking_budget=options.get("thinking_budget"),
        has_tools=bool(tools),
    )


def check_tool_choice(name: str, given: Any) -> tuple[str, str | None]:
    """Returns one of `TOOL_MODES`, and the function that it names, if any."""
    if isinstance(given, str) and given in TOOL_MODES:
        return given, None
    function = given
    if isinstance(given, Mapping) and given.get("type", "function") == "function":
        function = function_of(given).get("name")
    if not isinstance(function, str) or not function:
        raise ValueError(
            f"{name}={given!r:.80} must be 'auto', 'none', 'required', a tool's name, "
            "or {'type': 'function', 'function': {'name': NAME}}"
        )
    return "required", function


def check_constraint(name: str, given: Any) -> str:
    """As far as needs no compiling. Returns it as text."""
    if name == "regex" and not isinstance(given, str):
        raise ValueError(f"regex must be a string, not {type(given).__name__}")
    if name == "choices":
        is_list_of_strings = isinstance(given, list | tuple) and all(isinstance(choice, str) for choice in given)
        if not is_list_of_strings or not given:
            raise ValueError("choices must be a list of one or more strings")
    try:
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given  # pydantic's
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON ({error})") from None
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters, over the limit of {MOST_CHARACTERS:,}")
    if SURROGATE.search(text):
        raise ValueError(f"{name} is not valid Unicode: it has half of a surrogate pair")
    return text
