"""The flags of `LLM` and of `generate`: their Python names, with dashes."""

import argparse
import json
from collections.abc import Collection
from functools import partial
from typing import Any

from jspec.runtime.validation import check_nesting


def number_or(word: str, text: str) -> int | str:
    if text != word and not text.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor {word!r}")
    return text if text == word else int(text)


def mesh(text: str) -> dict[str, int]:
    pairs = [part.split("=") for part in text.split(",")]
    if not all(len(pair) == 2 and pair[1].strip().isdecimal() for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form data=2,tensor=4, with each axis once")
    return {axis.strip(): int(size) for axis, size in pairs}


def _json(kind: type, example: str, text: str) -> Any:
    try:
        check_nesting("it", value := json.loads(text))
        if isinstance(value, kind | list):
            return kind(value)
    except (ValueError, TypeError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f"{text[:80]!r} is not {example}")


json_object = partial(_json, dict, 'a JSON object such as {"enable_thinking": false}')
json_list = partial(_json, list, "a JSON list")


def _flag(kind: Any, metavar: str, description: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": description, **more}


def switch(description: str) -> dict[str, Any]:
    return {"action": argparse.BooleanOptionalAction, "help": description}


MODEL = {
    "model": _flag(str, "ID|DIR", "the target: a Hugging Face id or a folder"),
    "drafter": _flag(str, "ID|DIR", "a checkpoint, 'ngram', 'ngram+ID|DIR' for both, or 'none' for plain decoding"),
    "draft_tokens": _flag(partial(number_or, "auto"), "N|auto", "the depth of a draft; auto chooses in each round"),
    "tree_nodes": _flag(partial(number_or, "static"), "N|static", "draft a tree of N nodes, root included"),
    "tree_width": _flag(int, "K", "the branching of a tree"),
    "confidence_threshold": _flag(float, "C", "drop draft tokens of a lower confidence"),
    "verify": _flag(str, "RULE", "auto, block, token, coupled, or none for a K-Forcing student alone, which is lossy"),
    "dtype": _flag(str, "TYPE", "auto, float32 or bfloat16"),
    "quantize": _flag(str, "int8", "quantise the target, which changes its output slightly"),
    "drafter_quantize": _flag(str, "int8", "auto, int8, int4 or none; this cannot change checked output"),
    "drafter_vocab": _flag(int, "N", "cut the drafter's head to N frequent tokens; checked output stays the same"),
    "max_length": _flag(int, "N", "a limit on prompt and output together"),
    "mesh": _flag(mesh, "AXES", "such as data=2,tensor=4"),
    "kernels": _flag(str, "KIND", "auto, xla or pallas"),
    "batch_size": _flag(int, "N", "rows decoded at once; by default, from the free memory"),
    "generation_config": _flag(json_object, "JSON", "keys that replace those of the model's generation_config.json"),
}
LOADING = ("dtype", "mesh", "kernels")  # those that `load_model` takes
GENERATION = {
    "max_new_tokens": _flag(int, "N", "the most tokens to generate for a prompt"),
    "min_new_tokens": _flag(int, "N", "no end-of-text or stop token comes sooner"),
    "temperature": _flag(float, "T", "0 is greedy"),
    "top_k": _flag(int, "K", "sample among the K likeliest tokens"),
    "top_p": _flag(float, "P", "sample among the likeliest tokens that have this mass"),
    "min_p": _flag(float, "P", "drop tokens less than P times as likely as the best"),
    "repetition_penalty": _flag(float, "X", "above 1, discourage tokens of the prompt and the output"),
    "presence_penalty": _flag(float, "X", "subtract from the logit of a token that was generated"),
    "frequency_penalty": _flag(float, "X", "the same, for each time that it was"),
    "seed": _flag(int, "N", "repeats a sample; with --verify auto, whatever the drafter (except K-Forcing)"),
    "logit_bias": _flag(json_object, "JSON", 'added to the logits of token ids, such as {"42": -100}'),
    "stop": _flag(str, "TEXT", "stop before any of these strings", nargs="+", action="extend"),
    "stop_token_ids": _flag(int, "ID", "stop at any of these tokens", nargs="+", action="extend"),
    "ignore_eos": switch("go on past the model's end-of-text token"),
    "logprobs": switch("add each token's log-probability to --json"),
    "raw": switch("skip the chat template"),
    "chat_template_kwargs": _flag(json_object, "JSON", 'such as {"enable_thinking": false}'),
    "tools": _flag(json_list, "JSON", "the schemas of functions that the model may call"),
}
ENCODING = _flag(str, "NAME", "of the input file, such as cp1252; UTF-8, UTF-16 and UTF-32 need none")
HOSTS = {
    "coordinator": _flag(str, "HOST:PORT", "the address of process 0, or 'auto' to ask a TPU pod or a cluster"),
    "num_processes": _flag(int, "N", "how many there are"),
    "process_id": _flag(int, "I", "which this is, from 0"),
}


def add(parser: argparse.ArgumentParser, title: str, flags: dict[str, Any], several: Collection[str] = ()) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        group.add_argument("--" + name.replace("_", "-"), **settings | ({"nargs": "+"} if name in several else {}))


def pick(values: dict[str, Any], flags: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in flags}
