"""Messages as clients write them, through templates with the habits of published ones."""

import json
from types import SimpleNamespace

import pytest

from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.text.prompt_files import read_prompts
from jspec.text.prompts import as_prompts, encode
from jspec.training.recipe import DataRecipe
from jspec.training.sources import read_entries, tokenize

OPEN, CLOSE = (
    "{% for m in messages %}[{{ m.role }}]",
    "</s>\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}",
)
TOOLS_FIRST = "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
TEMPLATES = {
    "plain": OPEN + "{{ m.content }}" + CLOSE,
    "by key": TOOLS_FIRST
    + OPEN
    + "{% if 'tool_calls' in m %}"
    + CALLS
    + "{% else %}{{ m.content }}{% endif %}"
    + CLOSE,
    "content too": TOOLS_FIRST + OPEN + "{{ m.content }}" + CALLS + CLOSE,
    "joining": OPEN
    + "{% if not m.content %}{% for c in m.tool_calls %}{{ c.function.name + '(' + c.function.arguments + ')' }}"
    + "{% endfor %}{% else %}{{ m.content }}{% endif %}"
    + CLOSE,
    "as text": OPEN + "{{ m.content }}" + CALLS.replace(" | tojson", "") + CLOSE,
    "as JSON": OPEN + "{{ m.content | tojson }}" + CLOSE,
    "parts": OPEN + "{% for part in m.content %}{{ part.text }}{% endfor %}" + CLOSE,
    "thinking": OPEN
    + "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
    + CALLS
    + CLOSE,
    "system last": "{% for m in messages[1:] %}[{{ m.role }}]"
    + "{% if m.role == 'user' and loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}"
    + CLOSE,
    "no system": OPEN.replace("messages", "messages if m.role != 'system'") + "{{ m.content }}" + CLOSE,
}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
USER, RESULT = {"role": "user", "content": "Hi"}, {"role": "tool", "tool_call_id": "1", "content": "cold"}


@pytest.fixture(scope="module")
def tokenizers(chat_model):
    each = {name: load_tokenizer(chat_model) for name in TEMPLATES}
    for name, tokenizer in each.items():
        tokenizer.chat_template = TEMPLATES[name]
    return each


def text_of(messages, tokenizer, **options):
    [prompt] = as_prompts(messages)
    return tokenizer.decode(encode(prompt, tokenizer, **options))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "user", "content": [{"type": "text", "text": "Name a fruit"}]}, "[user]Name a fruit"),
        ({"role": "user", "content": [{"type": "input_text", "text": "a"}, "b"]}, "[user]a\nb"),
        ({"role": "developer", "content": "a"}, "[system]a"),
        ({"role": "assistant", "content": "a", "tool_calls": None, "refusal": None}, "[assistant]a"),
        ({"role": "assistant", "content": "a", "tool_calls": []}, "[assistant]a"),
        ({"role": "assistant", "content": None, "refusal": "No"}, "[assistant]No"),
        ({"role": "tool", "content": []}, "[tool][]"),
        ({"role": "tool", "content": {"rain": True}}, '[tool]{"rain": true}'),
        (SimpleNamespace(model_dump=lambda: {"role": "assistant", "content": "a"}), "[assistant]a"),
    ],
)
def test_a_message_means_its_text(message, expected, tokenizers):
    assert text_of([message], tokenizers["by key"]) == f"{expected}</s>\n[assistant]"


@pytest.mark.parametrize("template", ["by key", "content too", "joining", "as text"])
@pytest.mark.parametrize(
    "turn",
    [
        {"tool_calls": [CALL]},
        {"tool_calls": [CALL], "content": None},
        {"tool_calls": [{"function": CALL["function"] | {"arguments": {"city": "Oslo"}}}], "content": ""},
        {"function_call": CALL["function"], "content": None},
    ],
)
def test_a_call_is_rendered_once_as_json(template, turn, tokenizers):
    text = text_of([USER, {"role": "assistant"} | turn, RESULT], tokenizers[template])
    assert text == '[user]Hi</s>\n[assistant]get_weather({"city": "Oslo"})</s>\n[tool]cold</s>\n[assistant]'


def test_a_template_that_reads_parts_or_writes_json_gets_them_as_they_are(tokenizers):
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert text_of([{"role": "user", "content": parts}], tokenizers["parts"]).startswith("[user]ab</s>")
    assert text_of([{"role": "tool", "content": {"t": 3}}], tokenizers["as JSON"]).startswith('[tool]{"t": 3}</s>')


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], {}, "content .* 'image_url'"),
        ([{"role": "assistant", "tool_calls": "f"}], {}, "tool_calls must be a list"),
        ([USER], {"tools": TOOLS[0]}, "tools must be a list"),
        ("Hi", {"tools": TOOLS, "raw": True}, "leave out tools"),
        ([1, 2], {"tools": TOOLS}, "token ids skip"),
    ],
)
def test_what_cannot_be_rendered_is_refused_by_name(messages, options, cause, tokenizers):
    with pytest.raises(ValueError, match=cause):
        text_of(messages, tokenizers["plain"], **options)


def learned(record, tokenizer, folder):
    (folder / "in.jsonl").write_text(json.dumps(record))
    [source] = tokenize(read_entries(DataRecipe(prompts=str(folder / "in.jsonl"))), tokenizer, 258, 999, {})
    tokens = getattr(source, "tokens", source)
    return tokenizer.decode(tokens), [tokenizer.decode(tokens[start:end]) for start, end in source.answers]


@pytest.mark.parametrize(("template", "last"), [("plain", ""), ("thinking", "<think></think>"), ("system last", "")])
def test_every_assistant_turn_is_trained_on(template, last, tokenizers, tmp_path):
    turns = [message for text in ("Hi", "né", "Go") for message in (USER, {"role": "assistant", "content": text})]
    record = {"system": "Be brief.", "messages": turns}
    assert learned(record, tokenizers[template], tmp_path)[1] == ["Hi</s>\n", "né</s>\n", f"{last}Go</s>\n"]
    assert learned(record | {"messages": turns[:-1]}, tokenizers[template], tmp_path)[1] == ["Hi</s>\n", "né</s>\n"]


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_a_records_system_text_tools_and_calls_are_trained_with(tools, tokenizers, tmp_path):
    turns = [USER, {"role": "assistant", "tool_calls": [CALL]}, RESULT, {"role": "assistant", "content": "Froid"}]
    record = {"system": "In French.", "tools": tools, "messages": turns}
    text, answers = learned(record, tokenizers["by key"], tmp_path)
    assert text.startswith("<get_weather>[system]In French.")
    assert answers == ['get_weather({"city": "Oslo"})</s>\n', "Froid</s>\n"]
    assert learned({"messages": turns}, tokenizers["thinking"], tmp_path)[1][0] == answers[0]
    assert learned(record, tokenizers["by key"], tmp_path)[0] == text
    [entry] = read_prompts(str(tmp_path / "in.jsonl"))
    assert text_of([entry.prompt], tokenizers["by key"]).startswith(text)
    with pytest.raises(ValueError, match="line 1: the chat template leaves out tools"):
        learned(record | {"messages": [USER]}, tokenizers["plain"], tmp_path)
