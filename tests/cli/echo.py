"""A stand-in that answers in the model's place, so that a test of a command compiles nothing."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jspec import generate
from jspec.result import Result, Stats
from tests.helpers import write_checkpoint, write_tokenizer


class Killed(BaseException):
    pass


class Echo:
    """Answers with the prompt and the sample's number."""

    batch_size, max_length, tokenizer = 1, 100, SimpleNamespace(chat_template="{{ messages }}")
    target = SimpleNamespace(placement=None, config=SimpleNamespace(max_positions=200))
    engine = SimpleNamespace(submit=lambda sequences, last=False: None)

    def __init__(self):
        self.outcomes = {}  # for an answer's text, an exception or the number of tokens at which it is cut
        self.answered = []
        self.options = {}
        self.prompts = []
        self.loads = 0
        self.seconds = 0

    def load(self, **settings):
        self.loads += 1
        return self

    def requests(self, prompts, options, first=0):
        self.options |= {str(prompt): dict(options) for prompt in prompts}
        self.prompts += [prompt for prompt in prompts if prompt != [0]]  # that one only checks the flags
        texts = [f"{prompt}{sample}" for prompt in prompts for sample in range(options.get("n", 1))]
        return [SimpleNamespace(sequence=SimpleNamespace(error=None), result=lambda x=x: self.answer(x)) for x in texts]

    def choice_probabilities(self, prompts, choices):
        return [dict.fromkeys(choices, 1 / len(choices)) for _ in prompts]

    def answer(self, text):
        time.sleep(self.seconds)
        outcome = self.outcomes.get(text)
        if isinstance(outcome, BaseException):
            raise outcome
        self.answered.append(text)
        return Result(text, [7] * (outcome or 1), "length" if outcome else "stop", None, Stats([], 10, 0, 0, 0))


@pytest.fixture(name="llm")
def echo_llm(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path / "cache"))
    tensors = {name: np.zeros((300, 300), np.float32) for name in "abc"}
    write_tokenizer(write_checkpoint(Path("model"), {"model_type": "llama"}, tensors))
    write_prompts(*"abcd")
    echo = Echo()
    monkeypatch.setattr("jspec.llm.LLM", echo.load)
    monkeypatch.setattr("jspec.parallel.kernels.describe", lambda placement: "a stand-in")
    return echo


def write_prompts(*records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def bulk(*more):
    return generate.main(["--model", "model", "--prompts", "in.jsonl", "--out", "out.jsonl", *map(str, more)])


def written():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def texts():
    return [line.get("text") for line in written()]


def half_done(llm, *flags):
    llm.outcomes = {"c0": Killed()}
    with pytest.raises(Killed):
        bulk(*flags)
    llm.outcomes = {}
    return Path("out.jsonl").read_bytes()
