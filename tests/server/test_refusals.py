"""All that is answered without running the model: bad requests, access, limits and tokenising."""

import contextlib
import http.client
import json
from unittest import mock

import openai
import pytest

from jspec.server import limits
from jspec.server.dispatch import OneProcess
from tests.server.serving import CONTEXT, HELLO, eventually, serving

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
JSON = {"Content-Type": "application/json"}


def error_of(response, status):
    assert response.status_code == status, response.text
    [error] = response.json().values()
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@contextlib.contextmanager
def connection(served):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=30)) as opened:
        yield opened


def status_before_the_body(served, length):
    with connection(served) as opened:
        opened.request("POST", CHAT, headers=JSON | {"Content-Length": str(length)})
        return opened.getresponse().status


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"store": True}, "store"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"best_of": 3}, "best_of"),
        ({"n": 129}, "n"),
        ({"stop": ["x"] * 33}, "stop"),
        ({"stop": "x" * 129}, "stop"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"unread": 1}}, "unread"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"max_tokens": CONTEXT}, "max_tokens"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(served, fields, named):
    error = error_of(served.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields), 400)
    assert named in error["message"]
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "\\ud800": 1}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "not finite"),
        (b'{"prompt": "a", "logit_bias": {"1": 1e999}}', "not finite"),
        (b'{"prompt": "a", "top_p": ' + b"9" * 400 + b"}", "digits"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"prompt": ' + b"[" * 60 + b"]" * 60 + b"}", "nested"),
        (b"[" * 1_000_000, "nested"),
        (b'{"prompt": [258]}', "258"),
        (b'{"prompt": []}', "empty"),
        (json.dumps({"prompt": ["a"] * 257}).encode(), "limit of 256"),
        (json.dumps({"prompt": "a" * 1_000_000}).encode(), "characters"),
        (json.dumps({"prompt": "a" * 999, "echo": True, "logprobs": 20, "n": 128}).encode(), "log-probabilities"),
        (b'{"prompt": "a", "echo": true, "logprobs": 1, "stream": true}', "stream"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_malformed_body_gets_400(served, body, cause):
    assert cause in error_of(served.http.post(COMPLETIONS, content=body, headers=JSON), 400)["message"]


def test_unknown_models_routes_and_methods_get_the_error_object(served):
    with pytest.raises(openai.NotFoundError) as refusal:
        served.openai.chat.completions.create(model="another/model", messages=HELLO)
    assert refusal.value.code == "model_not_found"
    error_of(served.http.get("/v1/models/another/model"), 404)
    error_of(served.http.post("/chat/completions", json={}), 404)
    wrong_method = served.http.get(CHAT)
    error_of(wrong_method, 405)
    assert wrong_method.headers["Allow"] == "POST"


def test_a_large_body_gets_413_whether_or_not_it_states_its_length(served):
    assert status_before_the_body(served, limits.MOST_BODY_BYTES + 1) == 413
    chunked = (b" " * (1 << 20) for _ in range(9))
    error_of(served.http.post(CHAT, content=chunked, headers=JSON), 413)


def test_a_body_that_never_comes_gets_408(served, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert status_before_the_body(served, 10) == 408


def test_without_a_key_a_web_page_cannot_use_the_server(served):
    for host in ("pages.example", "localhost.pages.example:8000", "127.0.0.1.pages.example"):
        error_of(served.http.get("/v1/models", headers={"Host": host}), 403)
    for host in ("localhost:8000", "LOCALHOST", "[::1]:8000"):
        assert served.http.get("/v1/models", headers={"Host": host}).status_code == 200
    for headers in ({}, {"Content-Type": "text/plain"}, {"Content-Type": "text/plain; x=application/json"}):
        error_of(served.http.post("/tokenize", content=b'{"prompt": "a"}', headers=headers), 415)
    preflight = served.http.options(CHAT, headers={"Origin": "null", "Access-Control-Request-Method": "POST"})
    assert not any(name.startswith("access-control") for name in preflight.headers)


def test_a_key_is_checked_before_the_body_and_is_never_shown(llm, caplog):
    caplog.set_level("DEBUG", "jspec")
    with serving(llm, keys=["first-key", "second-key"]) as served:
        assert served.client("second-key").models.list().data
        assert served.http.get("/v1/models", headers={"Host": "any.example"}).status_code == 200
        with pytest.raises(openai.AuthenticationError) as refusal:
            served.client("first-ke").models.list()
        assert status_before_the_body(served, 10) == 401

        del served.http.headers["Authorization"]
        for path in ("/metrics", "/openapi.json", "/unknown"):
            error_of(served.http.get(path), 401)
        assert served.http.get("/health").status_code == 200
    assert "first-ke" not in str(refusal.value) + caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_a_waiting_client_leaves(llm, stream, monkeypatch):
    cancel = mock.Mock(wraps=llm.engine.cancel)
    monkeypatch.setattr(llm.engine, "cancel", cancel)
    small = {"prompt": "a", "max_tokens": 0}
    with serving(llm, max_queue=3) as served:
        error_of(served.http.post(COMPLETIONS, json=small | {"n": 4}), 400)
        with llm.engine.paused():
            with connection(served) as waiting:
                waiting.request("POST", CHAT, json.dumps({"messages": HELLO, "n": 3, "stream": stream}), JSON)
                eventually(lambda: served.metric("num_requests_waiting") == 3)
                full = served.http.post(COMPLETIONS, json=small)
                assert error_of(full, 429)["type"] == "rate_limit_error"
                assert full.headers["Retry-After"]
                assert status_before_the_body(served, 10) == 429
            eventually(lambda: cancel.called)
        eventually(lambda: served.metric("request_success_total", finished_reason="abort") == 3)
        assert served.metric("generation_tokens_total") == 0
        eventually(lambda: served.http.post(COMPLETIONS, json=small | {"n": 3}).status_code == 200)


def test_tokenize_gives_the_tokens_that_a_request_would_have(served, llm):
    def tokens(**body):
        return served.http.post("/tokenize", json=body).json()["tokens"]

    assert tokens(prompt="né") == llm.tokenizer.encode("né")
    assert tokens(prompt="né", add_special_tokens=False) == llm.tokenizer.encode("né")[1:]
    assert tokens(messages=HELLO) == llm.generate(HELLO, max_new_tokens=0)[0].prompt_token_ids
    assert served.http.post("/detokenize", json={"tokens": tokens(prompt="né")}).json() == {"prompt": "<s>né"}
    error_of(served.http.post("/tokenize", json={}), 400)
    error_of(served.http.post("/detokenize", json={"tokens": [258]}), 400)


def test_health_fails_once_the_dispatcher_can_serve_no_more(llm, monkeypatch):
    with serving(llm) as served:
        assert served.http.get("/health").status_code == 200
        monkeypatch.setattr(OneProcess, "can_serve", False)
        error_of(served.http.get("/health"), 503)
