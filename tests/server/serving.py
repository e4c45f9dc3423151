"""A toy model that thinks and calls tools, and a server for it on loopback."""

import contextlib
import json
import threading
import time

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from jspec.protocol import ServedModel
from jspec.server.access import Access
from jspec.server.app import make_app
from jspec.server.dispatch import dispatcher_for
from jspec.server.listener import listen, url_of
from jspec.server.routes import Routes
from jspec.server.running import HttpServer
from tests.helpers import write_chat_model

NAME = "toy"
CONTEXT = 4096
SETTINGS = {"drafter": "ngram", "draft_tokens": 2, "batch_size": 2}
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "</s>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if not enable_thinking %}\n</think>\n\n{% endif %}{% endif %}"
)


def write_agent_model(folder):
    write_chat_model(folder, max_position_embeddings=CONTEXT)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))
    return folder


class Served:
    """A running server, as its clients see it."""

    def __init__(self, url, key=None):
        self.url = url
        self.port = httpx2.URL(url).port
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = self.client(key or "unused")
        if key:
            self.http.headers["Authorization"] = f"Bearer {key}"

    def client(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct)

    def chat(self, messages=HELLO, **fields):
        return self.openai.chat.completions.create(model=NAME, messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.openai.completions.create(model=NAME, prompt=prompt, **fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextlib.contextmanager
def serving(llm, keys=(), max_queue=1024):
    routes = Routes(dispatcher_for(llm), ServedModel.of(llm, NAME), max_queue)
    ready = threading.Event()
    server = HttpServer(make_app(routes, Access(keys)), ready.set)
    with listen("127.0.0.1", 0, bool(keys)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert ready.wait(60)
        try:
            yield Served(url_of(listener), keys[0] if keys else None)
        finally:
            server.should_exit = True
            thread.join(60)
    assert not thread.is_alive()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
