import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from jspec import serve
from tests.server.serving import HELLO, SETTINGS, Served, eventually

NO_MODEL = ["--model", "never/loaded"]


@pytest.fixture(autouse=True)
def _no_loading(monkeypatch):
    monkeypatch.delenv("JSPEC_API_KEY", raising=False)
    monkeypatch.setattr("jspec.llm.LLM", lambda **settings: pytest.fail("the model was loaded"))


def test_an_address_that_others_could_reach_needs_a_key(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *given, **named: pytest.fail("it listened"))
    with pytest.raises(ValueError, match="needs a key"):
        serve.main([*NO_MODEL, "--host", "0.0.0.0"])


def test_an_empty_key_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("JSPEC_API_KEY", "")
    with pytest.raises(ValueError, match="API key is empty"):
        serve.main([*NO_MODEL, "--port", "0"])


def test_a_taken_port_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="choose another --port"):
        serve.main([*NO_MODEL, "--port", str(taken.getsockname()[1])])


def test_a_missing_extra_names_its_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ValueError, match=r"pip install fastapi uvicorn prometheus-client$"):
        serve.main([*NO_MODEL, "--port", "0"])


def test_a_preset_for_generate_keeps_its_template_options():
    values = serve.parser().values(["--config", "qwen3-4b-dflash"])
    assert values["chat_template_kwargs"] == {"enable_thinking": False}


def refuses_connections(served):
    try:
        served.http.get("/health")
    except httpx2.TransportError:
        return True
    return False


@pytest.mark.slow
def test_the_command_serves_its_example_and_sigterm_lets_a_stream_finish(agent_model):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--port=0", "--max-new-tokens=7", '--chat-template-kwargs={"enable_thinking": true}']
    command = [sys.executable, "-m", "jspec.serve", "--model", str(agent_model), *flags]
    environment = os.environ | {"JSPEC_API_KEY": "first-key,second-key"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            ready = re.fullmatch(r"Ready: serving toy at (http://127\.0\.0\.1:\d+)/v1\n", server.stdout.readline())
            assert ready, server.communicate(timeout=60)[1]
            served = Served(ready[1], "second-key")
            server.stdout.readline()
            _, url, *_, body = shlex.split(server.stdout.readline())
            assert served.http.post(url, content=body, headers={"Content-Type": "application/json"}).is_success

            by_path = served.openai.chat.completions.create(model=str(agent_model), messages=HELLO)
            assert by_path.model == "toy"
            assert by_path.usage.completion_tokens == 7
            assert by_path.choices[0].message.reasoning

            extras = {"ignore_eos": True}
            stream = served.chat(
                max_tokens=3000, stream=True, stream_options={"include_usage": True}, extra_body=extras
            )
            assert served.metric("generation_tokens_total") < 3000  # so it has not ended yet
            server.send_signal(signal.SIGTERM)
            eventually(lambda: refuses_connections(served))
            assert list(stream)[-1].usage.completion_tokens == 3000
            output, errors = server.communicate(timeout=60)
        finally:
            server.kill()
    assert server.returncode == 0, errors
    assert "second-key" not in output + errors
    assert "Traceback" not in errors
