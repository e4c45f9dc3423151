"""From a body's fields to what the chat template gets, and on to the prompt's tokens."""

from collections.abc import Mapping
from typing import Any

from jspec.protocol.bodies import TemplateFields
from jspec.protocol.errors import ProtocolError
from jspec.protocol.served_model import ServedModel
from jspec.text.prompts import characters, check_ids, encode
from jspec.text.templates import Template

MOST_CHARACTERS_PER_TOKEN = 128  # on average over a prompt
TEMPLATE_EFFORTS = ("low", "medium", "high")  # those that gpt-oss was trained on


def template_arguments(body: TemplateFields, model: ServedModel) -> dict[str, Any]:
    """The options `tools` and `chat_template_kwargs`, where the body sets them."""
    if not model.tokenizer.chat_template:
        raise ProtocolError("the model has no chat template: give a prompt to /v1/completions", "messages")
    variables = dict(body.chat_template_kwargs or {})
    if "chat_template" in variables:  # a template is a program, which could run for ever
        raise ProtocolError("chat_template_kwargs may not replace the chat template", "chat_template_kwargs")
    if body.continue_final_message:
        variables["continue_final_message"] = True
    if body.add_generation_prompt is not None:
        variables["add_generation_prompt"] = body.add_generation_prompt
    if body.reasoning_effort is not None:
        variables = _thinking_switch(body.reasoning_effort, model) | variables
    variables = {**model.template_defaults, **variables}

    arguments: dict[str, Any] = {}
    if variables:
        arguments["chat_template_kwargs"] = variables
    if body.tools:
        arguments["tools"] = [tool.model_dump(exclude_unset=True) for tool in body.tools]
    return arguments


def check_characters(prompt: Any, model: ServedModel) -> None:
    """Tokenising a huge text would take minutes."""
    if (size := characters(prompt)) > MOST_CHARACTERS_PER_TOKEN * model.max_length:
        raise ValueError(f"it has {size} characters, over the context of {model.max_length} tokens: shorten it")


def prompt_ids(prompt: Any, options: Mapping[str, Any], model: ServedModel) -> list[int]:
    check_characters(prompt, model)
    ids = encode(
        prompt,
        model.tokenizer,
        raw=options.get("raw", False),
        chat_template_kwargs=options.get("chat_template_kwargs"),
        tools=options.get("tools"),
    )
    check_ids(ids, model.vocab)
    return ids


def _thinking_switch(effort: str, model: ServedModel) -> dict[str, Any]:
    """The template's own way to ask for an effort. One that only switches thinking on or off knows no degrees."""
    switch: dict[str, Any] = {"reasoning_effort": effort}
    if _takes(switch, model):
        if effort in TEMPLATE_EFFORTS:
            return switch
        way_out = f"use one of {', '.join(TEMPLATE_EFFORTS)}"
    else:
        switch = {"enable_thinking": effort not in ("none", "minimal")}
        if _takes(switch, model):
            return switch
        way_out = "leave it out"
    message = f"this model's chat template has no switch for reasoning_effort={effort!r}: {way_out}"
    raise ProtocolError(message, "reasoning_effort", code="unsupported_value")


def _takes(variables: Mapping[str, Any], model: ServedModel) -> bool:
    try:
        Template(model.tokenizer, variables)
    except ValueError:
        return False
    return True
