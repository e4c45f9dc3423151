"""Messages and deltas through `LLM`, with an engine that plays a given reply. Only the last test compiles."""

import asyncio
import json
import pickle

import pytest
from tokenizers import AddedToken

import jspec
from jspec.result import Result
from jspec.text.replies.parser import ReplyParser
from tests.helpers import write_model
from tests.text.replies.families import FAMILIES, OSLO, QUESTION, THINKING_OFF, TOOLS, joined, summary, tagged

QWEN3 = FAMILIES["Qwen3"]
SPECIAL = ("<think>", "</think>", "<tool_call>", "</tool_call>")
FUSED = "</tool_call>\n<tool_call>"  # one token
EOS = 256


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_model(
        tmp_path_factory.mktemp("thinker"), 0, vocab_size=272, eos_token_id=EOS, max_position_embeddings=1024
    )
    tokenizer = QWEN3.tokenizer(SPECIAL)
    tokenizer.add_tokens([AddedToken(FUSED, normalized=False)])
    tokenizer.save_pretrained(folder)
    return jspec.LLM(folder)


class Player:
    """Stands in for the engine. Whenever it is waited for, it adds `step` tokens to a sequence."""

    def __init__(self, sequence, tokens, step):
        self.sequence = sequence
        self.tokens = tokens
        self.step = step
        self.awaited = set()

    def work_in_background(self):
        return False

    def wait(self, ready):
        sequence = self.sequence
        while not ready():
            for token in self.tokens[sequence.answer_length :][: self.step]:
                sequence.tokens.append(token)
                sequence.logprobs.append(-float(sequence.answer_length))
                sequence.top_logprobs.append({token: sequence.logprobs[-1]})
            if sequence.answer_length == len(self.tokens):
                sequence.stopped = self.tokens[-1] == EOS
                sequence.finish()
            sequence.listener()


def played(llm, reply, step=3, prompt="Rain?", **options):
    [request] = llm.requests([prompt], options)
    request.sequence.streamed = True
    request.call.engine = Player(request.sequence, llm.tokenizer.encode(reply, add_special_tokens=False), step)
    return request


def assert_deltas_join(deltas, result):
    assert "".join(delta.text for delta in deltas) == result.text
    for name in ("tokens", "logprobs", "top_logprobs"):
        assert [item for delta in deltas for item in getattr(delta, name)] == getattr(result, name)
    assert joined(deltas) == result.message


@pytest.mark.parametrize("step", [1, 2, 7, 1000])
@pytest.mark.parametrize("skip_special_tokens", [None, True, False])
def test_deltas_join_to_the_result_and_its_message(llm, step, skip_special_tokens):
    reply = QWEN3.reply.replace("Wait.", "Så 🌧")
    request = played(llm, reply + "</s>", step, tools=TOOLS, top_logprobs=1, skip_special_tokens=skip_special_tokens)
    deltas = list(request.deltas())
    result = request.result()
    assert llm.tokenizer.convert_tokens_to_ids(FUSED) in result.tokens
    assert len(deltas) == -(-len(result.tokens) // step)
    assert summary(result.message) == (QWEN3.reasoning, "Så 🌧", QWEN3.calls)
    assert_deltas_join(deltas, result)


@pytest.mark.parametrize("step", [1, 5, 1000])
@pytest.mark.parametrize("skip_special_tokens", [None, True])
@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("m.", ("H", "", ())),
        ("</think>", ("Hm.", "", ())),
        ("it", ("Hm.", "Wa", ())),
        ("Oslo", ("Hm.", 'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "', ())),
        ("</tool_call>", ("Hm.", "Wait.", (OSLO,))),
    ],
)
def test_a_stop_string_ends_the_message_too(llm, step, skip_special_tokens, stop, expected):
    reply = "<think>\nHm.</think>\n\nWait.\n" + tagged(OSLO[1]) + "More</s>"
    request = played(llm, reply, step, tools=TOOLS, top_logprobs=1, stop=stop, skip_special_tokens=skip_special_tokens)
    deltas = list(request.deltas())
    assert summary(request.result().message) == expected
    assert_deltas_join(deltas, request.result())


def test_async_for_gives_the_same_deltas(llm):
    async def collect():
        return [delta async for delta in played(llm, QWEN3.reply, tools=TOOLS).deltas()]

    deltas = asyncio.run(collect())
    assert deltas == list(played(llm, QWEN3.reply, tools=TOOLS).deltas())
    assert deltas[0].logprobs is None


@pytest.mark.parametrize("options", [{"raw": True}, {"prompt": [5, 6]}])
def test_without_the_chat_template_the_text_is_the_content(llm, options):
    request = played(llm, QWEN3.reply, top_logprobs=1, **options)
    deltas = list(request.deltas())
    assert request.result().message == {
        "role": "assistant",
        "content": QWEN3.reply,
        "reasoning": None,
        "tool_calls": [],
    }
    assert_deltas_join(deltas, request.result())


def test_tools_may_be_functions_or_come_with_the_templates_options(llm):
    def weather(city: str):
        """Forecasts.

        Args:
            city: Where.
        """

    for options in ({"tools": [weather]}, {"chat_template_kwargs": {"tools": TOOLS}}):
        assert summary(played(llm, QWEN3.reply, **options).result().message)[2] == QWEN3.calls
    assert played(llm, QWEN3.reply).result().message["tool_calls"] == []


def test_each_prompts_own_options_decide_what_is_a_call(llm):
    reply = tagged(OSLO[1])
    requests = llm.requests(
        ["Rain?"] * 4,
        {
            "tools": [TOOLS, None, TOOLS, TOOLS],
            "tool_choice": [None, None, "none", None],
            "choices": [None, None, None, [reply]],
        },
    )
    messages = []
    for request in requests:
        request.call.engine = Player(request.sequence, llm.tokenizer.encode(reply), step=1000)
        messages.append(summary(request.result().message))
    assert messages == [(None, None, (OSLO,)), *[(None, reply, ())] * 3]


def test_a_reply_is_parsed_only_when_its_message_is_asked_for(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(ReplyParser, "feed")
        result = played(llm, QWEN3.reply, tools=TOOLS).result()
        assert "message" not in result.to_dict()
    pickled = pickle.dumps(result)
    assert b"transformers" not in pickled
    copy = pickle.loads(pickled)
    assert isinstance(copy, Result)
    assert copy == result
    assert summary(copy.message) == (QWEN3.reasoning, QWEN3.content, QWEN3.calls)


@pytest.mark.slow
def test_a_real_engines_call_is_streamed_and_the_next_turn_finds_it_cached(llm):
    city = "Llanfairpwllgwyngyll " * 6  # several pages
    parameters = {"type": "object", "properties": {"city": {"const": city}}, "required": ["city"]}
    options = {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": parameters}}],
        "tool_choice": "weather",
        "chat_template_kwargs": THINKING_OFF,
        "top_logprobs": 1,
    }
    request = llm.submit(QUESTION, **options)
    deltas = list(request.deltas())
    first = request.result()
    assert_deltas_join(deltas, first)
    [call] = first.message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": city}

    chat = [*QUESTION, first.message, {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}]
    second = llm.submit(chat, **options).result()
    assert second.stats.cached_tokens > first.stats.prompt_tokens + len(first.tokens) // 2
    assert second.message["tool_calls"][0]["id"] != call["id"]
