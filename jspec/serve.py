"""Serves a model over OpenAI's protocol, faster with a drafter and otherwise the same.

  python -m jspec.serve
  python -m jspec.serve --model M --drafter D --port 8000

Without --model or --config, SmolLM2-1.7B-Instruct answers and SmolLM2-135M-Instruct drafts, after a lookup.
"""

import contextlib
import gc
import importlib.util
import json
import os
import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jspec.cli import command, flags
from jspec.interface import options
from jspec.runtime.option import Option
from jspec.runtime.validation import check_integer
from jspec.text.colours import printable

if TYPE_CHECKING:
    from jspec.protocol import ServedModel
    from jspec.server.access import Access
    from jspec.server.dispatch import Dispatcher

KEYS_VARIABLE = "JSPEC_API_KEY"
EXTRA = ("fastapi", "uvicorn", "prometheus-client")
SERVER = {
    "host": Option("the address to listen on; any but loopback needs an API key", "ADDRESS", default="127.0.0.1"),
    "port": Option("0 takes any that is free", "N", int, default=8000),
    "api_key": Option(f"callers must send one of these; {KEYS_VARIABLE} keeps them out of `ps`", "KEY", many=True),
    "served_model_name": Option("the model's name in requests; by default its hub id, or its folder's name", "NAME"),
    "max_queue": Option("the most answers that may run or wait; further requests get 429", "N", int, default=1024),
}
SAMPLING_DEFAULTS = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def parser() -> command.Parser:
    parser = command.Parser("serve", __doc__)
    flags.add(parser, "server", SERVER)
    flags.add(parser, "model and drafter", flags.MODEL)
    defaults = flags.pick(flags.GENERATION, [*SAMPLING_DEFAULTS, "chat_template_kwargs"])
    flags.add(parser, "defaults, for requests that leave them out", defaults)
    flags.add(parser, "several hosts (run the same command on each; process 0 serves)", flags.HOSTS)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    values = {name: option.default for name, option in SERVER.items()} | parser().values(arguments)
    check_integer("max_queue", values["max_queue"], 1)
    settings = _llm_settings(values)
    _check_extra()
    from jspec.server.access import Access
    from jspec.server.listener import listen

    access = Access(_keys(values), values["host"])
    with command.joined(values) as first, contextlib.ExitStack() as cleanup:
        listener = None
        if first:  # before the model loads, so that a taken port is reported at once
            listener = cleanup.enter_context(listen(values["host"], values["port"], access.has_keys))
        from jspec.llm import LLM
        from jspec.protocol import ServedModel
        from jspec.server.dispatch import dispatcher_for

        llm = LLM(**settings)
        name = values["served_model_name"] or _public_name(values["model"])
        model = ServedModel.of(llm, name, values.get("chat_template_kwargs"))
        dispatcher = dispatcher_for(llm)
        if listener is None:
            dispatcher.follow()
        else:
            _serve(dispatcher, model, listener, access, values)


def _serve(
    dispatcher: "Dispatcher", model: "ServedModel", listener: socket.socket, access: "Access", values: command.Values
) -> None:
    from jspec.server.app import make_app
    from jspec.server.listener import url_of
    from jspec.server.routes import Routes
    from jspec.server.running import HttpServer
    from jspec.server.warm_up import warm_up

    print("Warming up. The programs are kept on the disk, so later starts are faster.", file=sys.stderr, flush=True)
    warm_up(dispatcher, model)
    app = make_app(Routes(dispatcher, model, values["max_queue"], aliases=[values["model"]]), access)
    # What loading has made lives for good. Requests' cycles must be collected as usual, and without visiting it.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    greeting = _greeting(url_of(listener), model.name, bool(model.tokenizer.chat_template), access.has_keys)
    with contextlib.closing(dispatcher):
        HttpServer(app, when_ready=lambda: print(greeting, flush=True)).run_until_signalled(listener)


def _llm_settings(values: command.Values) -> command.Values:
    """The defaults for sampling take the place of the model's own."""
    settings = flags.pick(values, flags.MODEL)
    defaults = flags.pick(values, SAMPLING_DEFAULTS)
    options.per_prompt(defaults, {}, 1)  # one that is out of range should not have to wait for the model to load
    if "temperature" in defaults:
        defaults["do_sample"] = defaults["temperature"] > 0
    if defaults:
        settings["generation_config"] = {**settings.get("generation_config", {}), **defaults}
    return settings


def _check_extra() -> None:
    if any(importlib.util.find_spec(package.replace("-", "_")) is None for package in EXTRA):
        raise ValueError(f"serving needs the packages of the `serve` extra: pip install {' '.join(EXTRA)}")


def _keys(values: command.Values) -> list[str]:
    keys = list(values["api_key"] or ())
    if KEYS_VARIABLE in os.environ:
        # An empty one is refused. It is likelier a secret that was not found than a wish for no key.
        keys += os.environ[KEYS_VARIABLE].replace(",", " ").split() or [""]
    return keys


def _public_name(model: str) -> str:
    """Callers are not shown the machine's paths."""
    folder = Path(model).expanduser()
    return Path(os.path.abspath(folder)).name if folder.exists() else model


def _greeting(url: str, name: str, has_template: bool, has_keys: bool) -> str:
    route = "chat/completions"
    body: dict[str, object] = {
        "model": name,
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 100,
    }
    if not has_template:
        route = "completions"
        body = {"model": name, "prompt": "The sky is blue because", "max_tokens": 100}
    headers = "-H 'Content-Type: application/json'"
    if has_keys:
        headers += " -H 'Authorization: Bearer YOUR_KEY'"
    example = f"curl {url}/v1/{route} {headers} -d {shlex.quote(json.dumps(body))}"
    return printable(f"Ready: serving {name} at {url}/v1\n\n  {example}\n")


if __name__ == "__main__":
    gc.set_threshold(1_000_000)  # importing and tracing make many objects, and few cycles
    command.run(main)
