"""The real client against the server, compared with `LLM` itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from unittest import mock

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import jspec
from jspec.protocol import ServedModel
from jspec.server.access import cache_salt
from jspec.server.dispatch import dispatcher_for
from jspec.server.warm_up import warm_up
from jspec.text.constraints import ConstraintError
from tests.server.serving import CONTEXT, HELLO, NAME, SETTINGS, eventually, serving

# The client warns of its own `completions` and of its own `parsed`.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")]

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}}


def test_after_the_warm_up_no_common_request_waits_for_the_compiler(agent_model, monkeypatch):
    fresh = jspec.LLM(agent_model, **SETTINGS)
    warm_up(dispatcher_for(fresh), ServedModel.of(fresh, NAME))
    waits = mock.Mock(wraps=fresh.engine.waiting_for_the_compiler)
    monkeypatch.setattr(fresh.engine, "waiting_for_the_compiler", waits)
    with serving(fresh) as served:
        served.chat(max_tokens=3)
        served.chat(max_tokens=3, n=2, top_p=0.9, presence_penalty=1)
        served.chat(max_tokens=3, logprobs=True, top_logprobs=20, logit_bias={"5": 1})
        served.chat(max_tokens=3, response_format={"type": "json_object"})
    assert not waits.called


def test_a_chat_is_what_generate_gives_and_fits_the_clients_types(served, llm):
    [expected] = llm.generate(HELLO, max_new_tokens=12)
    reply = served.chat(max_tokens=12, extra_body={"return_token_ids": True})
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    [choice] = reply.choices
    assert choice.message.content == expected.message["content"]
    assert choice.token_ids == expected.tokens
    assert choice.finish_reason == expected.finish_reason
    assert reply.prompt_token_ids == expected.prompt_token_ids
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == len(expected.tokens)
    assert [model.id for model in served.openai.models.list()] == [NAME]
    assert served.openai.models.retrieve(NAME).max_model_len == CONTEXT


def test_a_stream_of_samples_joins_to_the_whole_reply(served):
    fields = {"n": 3, "seed": -7, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = served.chat(**fields)
    assert len({choice.message.content for choice in whole.choices}) == 3

    *chunks, last = served.chat(**fields, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        streamed = [entry.bytes for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)


def test_a_stream_is_events_that_end_with_done(served):
    response = served.http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    text = "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events)
    assert text == served.complete("Hi").choices[0].text


def test_a_completion_streams_its_echo_and_its_logprobs(served):
    prompts = ["Hi", "Good day"]
    whole = served.complete(prompts, logprobs=1, max_tokens=30)
    Completion.model_validate(whole.to_dict(), strict=True)
    pieces = [chunk.choices[0] for chunk in served.complete(prompts, logprobs=1, max_tokens=30, stream=True)]
    echoed = [chunk.choices[0] for chunk in served.complete(prompts, echo=True, max_tokens=30, stream=True)]
    for prompt, choice in zip(prompts, whole.choices, strict=True):
        lists = [piece.logprobs for piece in pieces if piece.index == choice.index and piece.logprobs]
        assert [token for part in lists for token in part.tokens] == choice.logprobs.tokens
        assert [offset for part in lists for offset in part.text_offset] == choice.logprobs.text_offset
        assert "".join(piece.text for piece in echoed if piece.index == choice.index) == prompt + choice.text


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_batch_of_ids_as_lm_eval_reads_it(served, llm, max_tokens):
    context = [0, 40, 41, 42]
    [greedy] = llm.generate(context, max_new_tokens=3, ignore_eos=True)
    continuations = [greedy.tokens, [50, 51]]
    prompts = [context + continuation for continuation in continuations]
    reply = served.complete(prompts, echo=True, max_tokens=max_tokens, logprobs=1, temperature=0, seed=1234)

    are_greedy = []
    for choice, prompt, expected in zip(reply.choices, prompts, llm.score(context, continuations), strict=True):
        lists = choice.logprobs
        assert len(lists.tokens) == len(prompt) + max_tokens
        assert lists.token_logprobs[0] is None
        assert lists.top_logprobs[0] is None
        scored = slice(len(context), len(prompt))
        np.testing.assert_allclose(lists.token_logprobs[scored], expected, atol=1e-4)
        are_greedy.append(lists.token_logprobs[scored] == [max(top.values()) for top in lists.top_logprobs[scored]])
    assert are_greedy == [True, False]
    assert reply.usage.completion_tokens == 2 * max_tokens


def test_parse_gives_an_instance_which_can_be_appended(served):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "blue"]
        sure: bool

    reply = served.openai.chat.completions.parse(model=NAME, messages=HELLO, response_format=Verdict, max_tokens=400)
    message = reply.choices[0].message
    assert isinstance(message.parsed, Verdict)
    assert served.chat([*HELLO, message, *HELLO], max_tokens=1).usage.prompt_tokens > reply.usage.total_tokens


def test_a_tool_loop_needs_no_parsing_and_reuses_its_prefix(served):
    fields = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    first = served.chat(**fields)
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")

    with served.openai.chat.completions.stream(model=NAME, messages=HELLO, **fields) as stream:
        [streamed] = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert streamed.message.tool_calls[0].function.arguments == call.function.arguments

    for message in (choice.message, streamed.message):
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
        second = served.chat([*HELLO, message, result], tools=[WEATHER], max_tokens=4)
        assert second.choices[0].finish_reason in ("stop", "length")
        assert second.usage.prompt_tokens_details.cached_tokens >= 128


def test_reasoning_comes_under_both_names_and_a_constraint_follows_it(served):
    extras = {"thinking_budget": 6, "structured_outputs": {"choice": ["yes", "no"]}}
    fields = {"reasoning_effort": "high", "max_tokens": 60, "extra_body": extras}
    message = served.chat(**fields).choices[0].message
    assert message.reasoning
    assert message.reasoning_content == message.reasoning
    assert message.content in ("yes", "no")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in served.chat(**fields, stream=True)]
    for name in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(name, "") for delta in deltas) == getattr(message, name)
    served.chat([*HELLO, message, *HELLO], max_tokens=1)


def test_a_chat_runs_to_the_end_of_the_context_and_no_further(served):
    long_chat = [{"role": "user", "content": "a" * (CONTEXT - 400)}]
    reply = served.chat(long_chat, extra_body={"ignore_eos": True})
    assert reply.usage.total_tokens == CONTEXT
    assert reply.choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError) as refusal:
        served.chat(long_chat, max_tokens=reply.usage.completion_tokens + 1)
    assert refusal.value.code == "context_length_exceeded"


def test_bad_requests_harm_no_other(served):
    expected = served.chat(max_tokens=50).choices[0].message.content

    def ask(index):
        if index % 2:
            with pytest.raises(openai.BadRequestError, match="logit_bias"):
                served.chat(logit_bias={"99999": 1})
            return expected
        return served.chat(max_tokens=50).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(8))) == {expected}


def test_the_metrics_count_tokens_and_acceptance(served):
    names = ["generation_tokens", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"]
    before = [served.metric(f"{name}_total") for name in names]
    list(served.complete("aaaaaaaa", logit_bias={"66": 100}, max_tokens=31, stream=True))  # 66 is "a"
    generated, drafted, accepted = (served.metric(f"{name}_total") - x for name, x in zip(names, before, strict=True))
    assert (generated, drafted, accepted) == (31, 20, 20)

    by_position = [served.metric("spec_decode_num_accepted_tokens_per_pos_total", position=x) for x in "01"]
    assert sum(by_position) == served.metric("spec_decode_num_accepted_tokens_total")
    assert served.metric("spec_decode_num_drafts_total") >= by_position[0] >= by_position[1] >= 10
    assert served.metric("time_to_first_token_seconds_count") >= 1
    assert served.metric("e2e_request_latency_seconds_count") == served.metric("request_success_total")


def test_keys_share_no_prefix_whatever_salt_they_send(llm):
    with serving(llm, keys=["first-key", "second-key"]) as served:

        def cached(key, **extras):
            client = served.client(key)
            reply = client.completions.create(model=NAME, prompt="a secret " * 20, max_tokens=1, extra_body=extras)
            return reply.usage.prompt_tokens_details.cached_tokens

        assert cached("first-key") == 0
        assert cached("first-key") > 0
        assert cached("first-key", cache_salt="a user") == 0
        assert cached("second-key", cache_salt="a user") == 0
        assert cached("second-key", cache_salt=cache_salt(1, None)) == 0
        assert cached("second-key") == 0


def test_an_error_of_the_engine_is_reported_without_its_text_even_in_a_stream(served, llm, monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("cannot read /home/someone/weights")

    with monkeypatch.context() as patch:
        patch.setattr(llm.runner, "decode", fail)
        with pytest.raises(openai.InternalServerError) as whole:
            served.chat(max_tokens=9, n=3)
        stream = served.chat(max_tokens=9, n=3, stream=True)
        with pytest.raises(openai.APIError) as streamed:
            list(stream)
    for error in (whole.value, streamed.value):
        assert error.body["type"] == "server_error"
        assert "/home" not in str(error.body)
    assert "/home/someone/weights" in caplog.text
    assert served.chat(max_tokens=2).choices


def test_a_constraint_that_fails_partway_is_the_callers_error(served, llm, monkeypatch):
    def fail(*arguments):
        raise ConstraintError("regex is too complex")

    monkeypatch.setattr(llm.runner, "decode", fail)
    with pytest.raises(openai.BadRequestError, match="too complex"):
        served.chat(max_tokens=9)


def test_a_client_that_leaves_a_running_stream_frees_its_row(served, llm):
    before = llm.usage.tokens
    with served.chat(stream=True, extra_body={"ignore_eos": True}) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    eventually(lambda: not llm.engine.busy)
    assert llm.usage.tokens - before < CONTEXT - 100
    assert served.metric("num_requests_running") == 0
