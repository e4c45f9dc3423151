"""A reply's message, appended to the chat, is written again as the model wrote it."""

import pytest
from transformers import AutoTokenizer

from jspec.text.prompts import encode
from jspec.text.replies.forms import form_of
from jspec.text.replies.parser import ReplyParser
from tests.text.replies.families import FAMILIES, QUESTION, REPEATABLE, TOOLS


def next_chat(message):
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in message["tool_calls"]]
    return [*QUESTION, message, *(results or [{"role": "user", "content": "Sunny?"}])]


@pytest.mark.parametrize("name", REPEATABLE)
def test_the_next_prompt_begins_with_the_last_and_its_reply(name):
    family = FAMILIES[name]
    message = family.reader()(family.reply)
    assert family.prompt(next_chat(message)).startswith(family.prompt() + family.reply)


@pytest.mark.parametrize("name", ["Gemma 4, with content", "gpt-oss, with content"])
def test_content_beside_a_call_comes_before_its_result(name):
    family = FAMILIES[name]
    prompt = family.prompt(next_chat(family.reader()(family.reply)))
    assert prompt.index("Wait.") < prompt.index("Oslo") < prompt.index("Sunny")


@pytest.mark.parametrize("name", ["Qwen3", "SmolLM3", "Mistral", "Gemma 4", "gpt-oss"])
def test_a_message_that_has_been_through_openais_client_is_the_same(name):
    family = FAMILIES[name]
    message = family.reader()(family.reply)
    calls = [
        call | {"function": {"arguments": call["function"]["arguments"], "name": "weather", "parsed_arguments": None}}
        for call in message["tool_calls"]
    ]
    dumped = {"role": "assistant", "content": message["content"], "refusal": None, "parsed": {"text": "again"}}
    dumped |= {"reasoning_content": message["reasoning"], "tool_calls": calls}
    assert family.prompt(next_chat(dumped)) == family.prompt(next_chat(message))


def test_thinking_stays_out_where_the_template_cuts_it_or_has_turned_it_off():
    chat = next_chat({"role": "assistant", "content": "No.", "reasoning": "Hm.", "tool_calls": []})
    assert ">No.Sunny?" in FAMILIES["DeepSeek-R1"].prompt(chat)
    assert "Hm." not in FAMILIES["SmolLM3, not thinking"].prompt(chat)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["SmolLM3", "SmolLM3, not thinking"])
def test_smollm3s_own_tokenizer_gives_the_same_tokens_again(name, tokenizer):
    reply = FAMILIES[name].reply
    options = FAMILIES[name].options
    prompt = encode(QUESTION, tokenizer, tools=TOOLS, chat_template_kwargs=options)
    message = ReplyParser(form_of(tokenizer), tokenizer.decode(prompt), TOOLS).feed(reply, final=True).message()
    assert len(message["tool_calls"]) == 1

    so_far = [*prompt, *tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
    following = encode(next_chat(message), tokenizer, tools=TOOLS, chat_template_kwargs=options)
    assert following[: len(so_far)] == so_far
