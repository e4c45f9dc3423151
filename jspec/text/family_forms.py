"""What some families were trained on, and their chat templates do not write.

Each function rewrites a chat for a template that leaves a part of it out, or returns it as it is.
"""

import itertools
import re

from jspec.text.messages import Message, function_of, shaped_call, text_of, to_json, usual_role
from jspec.text.templates import Template


def one_system_message(chat: list[Message], template: Template) -> list[Message]:
    """Joins the system messages that open a chat. SmolLM3 and gpt-oss read only the first."""
    opening = list(itertools.takewhile(lambda message: usual_role(message) == "system", chat))
    if len(opening) < 2 or any(message.keys() != {"role", "content"} for message in opening[1:]):
        return chat
    joined = opening[0] | {"content": "\n\n".join(map(text_of, opening))}
    return [joined, *chat[len(opening) :]]


def calls_as_text(chat: list[Message], template: Template) -> list[Message]:
    """SmolLM3's template asks the model for JSON within `<tool_call>`, but does not write past calls so."""
    if "<tool_call>" not in template.source or "tool_calls" in template.source:
        return chat
    return [_with_calls_as_text(message) for message in chat]


def _with_calls_as_text(message: Message) -> Message:
    functions = [function_of(shaped_call(call, json_arguments=False)) for call in message.get("tool_calls", ())]
    if message["role"] != "assistant" or not functions or not all("name" in function for function in functions):
        return message
    texts = [text_of(message)]
    for function in functions:
        arguments = function.get("arguments", function.get("parameters", {}))
        texts.append(f"<tool_call>\n{to_json({'name': function['name'], 'arguments': arguments})}\n</tool_call>")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def one_call_at_a_time(chat: list[Message], template: Template) -> list[Message]:
    """Puts each call in a message of its own, before its result. gpt-oss reads only a message's first call."""
    rewritten = []
    index = 0
    while index < len(chat):
        message = chat[index]
        index += 1
        calls = message.get("tool_calls", [])
        results = _results_in_order(calls, chat[index : index + len(calls)])
        if len(calls) < 2 or not results:
            rewritten.append(message)
            continue
        for call, result in zip(calls, results, strict=True):
            rewritten += [message | {"tool_calls": [call]}, result]
            message = {"role": message["role"], "content": ""}  # its text goes with the first call alone
        index += len(results)
    return rewritten


def _results_in_order(calls: list[Message], following: list[Message]) -> list[Message]:
    """The result of each call, or nothing unless `following` holds exactly those."""
    if len(following) != len(calls) or any(usual_role(message) != "tool" for message in following):
        return []
    call_ids = [str(call.get("id")) for call in calls]
    result_ids = [str(result.get("tool_call_id")) for result in following]
    if set(result_ids) == {"None"}:
        return following
    if sorted(call_ids) != sorted(result_ids):
        return []
    return sorted(following, key=lambda result: call_ids.index(str(result.get("tool_call_id"))))


def system_in_last_user_turn(chat: list[Message], template: Template) -> list[Message]:
    """Some of Mistral's templates open the user's last turn with the system text, but only if no turn follows it."""
    user_turns = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if chat[0].keys() != {"role", "content"} or chat[0]["role"] != "system" or user_turns[-1:] in ([], [len(chat) - 1]):
        return chat
    probe = [{"role": "system", "content": "SystemText"}, {"role": "user", "content": "UserText"}]
    between = re.search(r"SystemText(\s*)UserText", template.attempt(probe))
    if between is None:
        return chat
    last = user_turns[-1]
    joined = chat[last] | {"content": text_of(chat[0]) + between[1] + text_of(chat[last])}
    return [*chat[1:last], joined, *chat[last + 1 :]]


REWRITES = (one_system_message, calls_as_text, one_call_at_a_time, system_in_last_user_turn)
