"""Earlier replies, brought to the shape in which a chat template writes them as the model did.

The next prompt then begins with the last one and its reply, so that the cache of prefixes already holds them.
"""

import re

from jspec.text.family_forms import calls_as_text
from jspec.text.messages import Message, text_of
from jspec.text.replies.forms import (
    GEMMA_CALLS,
    HARMONY,
    REASONING_KEYS,
    THINK_TAGS,
    ReplyForm,
    Start,
    Thinking,
    form_in,
)
from jspec.text.templates import Template

PROBE = "ProbeText"
MISTRAL_CALLS_START = re.compile(r"""\{\{- (?=["']\[TOOL_CALLS\] ?\[)""")


def with_replies_as_written(chat: list[Message], template: Template) -> list[Message]:
    """The chat with each reply's reasoning where the template will write it, if there is such a place."""
    if not any(message["role"] == "assistant" for message in chat):
        return chat
    form = form_in(template.source)
    key = _reasoning_key(template.source)
    if key is None:
        if form.thinking is None or not _keeps_thinking_in_content(chat, template, form):
            return chat
        return [_with_thinking_in_content(message, form.thinking) for message in calls_as_text(chat, template)]

    last_user = max((index for index, message in enumerate(chat) if message["role"] == "user"), default=-1)
    thinking_is_off = template.options.get("enable_thinking") is False
    rewritten = []
    for index, message in enumerate(chat):
        if reasoning := _reasoning_of(message):
            message = _without_reasoning(message) | {key: reasoning}
        if "tool_calls" in message:
            in_this_turn = index > last_user
            # gpt-oss refuses content beside both thinking and a call. Gemma 4 would end its turn after the result.
            if (form == HARMONY and reasoning) or (form.calls == GEMMA_CALLS and in_this_turn):
                message = _with_content_as_reasoning(message, key)
            # Qwen3's prompt had an empty thinking, which its template writes again only for some reasoning.
            if form.thinking == THINK_TAGS and thinking_is_off and not reasoning and "</think>" not in text_of(message):
                message = message | {key: "\n"}
        rewritten.append(message)
    return rewritten


def amended(source: str, chat: list[Message], has_tools: bool) -> str:
    """The source of a template, mended where it has no place for something that the model itself reads or writes."""
    if has_tools and "xml_tools" in source and not re.search(r"\b(if|or|in|=) tools\b", source):
        source = "{%- set xml_tools = tools -%}" + source  # SmolLM3's first template
    if any(message["content"] and "tool_calls" in message for message in chat):
        source = MISTRAL_CALLS_START.sub("{{- message.content + ", source)
    return source


def _reasoning_key(source: str) -> str | None:
    """The key of a message under which a template looks for reasoning."""
    for key in REASONING_KEYS:
        if re.search(rf"""\b(m|msg|message)(\.|\[["']|\.get\(["']){key}\b""", source):
            return key
    return None


def _reasoning_of(message: Message) -> str:
    if message["role"] != "assistant":
        return ""
    texts = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text), "")


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _with_content_as_reasoning(message: Message, key: str) -> Message:
    if not message["content"]:
        return message
    texts = [_reasoning_of(message), text_of(message)]
    return message | {key: "\n\n".join(filter(None, texts)), "content": ""}


def _keeps_thinking_in_content(chat: list[Message], template: Template, form: ReplyForm) -> bool:
    """SmolLM3's template does, unless thinking is off. Others cut it out, as their models were trained."""
    assert form.thinking is not None
    if not any(map(_reasoning_of, chat)):
        return False
    first_reply = next(index for index, message in enumerate(chat) if message["role"] == "assistant")
    opening = chat[:first_reply]
    reply = {"role": "assistant", "content": form.thinking.opening + PROBE + form.thinking.closing}
    probe = [{"role": message["role"], "content": text_of(message)} for message in opening]
    probe += [reply, {"role": "user", "content": "?"}]
    text = template.attempt(probe, add_generation_prompt=True, continue_final_message=False)
    return PROBE in text and form.start(text) is not Start.PAST_THINKING


def _with_thinking_in_content(message: Message, thinking: Thinking) -> Message:
    reasoning = _reasoning_of(message)
    if not reasoning or text_of(message).lstrip().startswith(thinking.open):
        return message
    content = thinking.opening + reasoning + thinking.closing + text_of(message)
    return _without_reasoning(message) | {"content": content}
