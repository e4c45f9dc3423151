import dataclasses
import pickle
from functools import partial

import pytest

from jspec.result import Result, Stats
from jspec.text.transcript import Transcript


def result_of(text, stop="", **rounds):
    """A token for each byte."""
    decode = partial(Transcript, lambda tokens: bytes(tokens).decode(errors="replace"))
    stats = Stats(prompt_tokens=1, compile_seconds=0, prefill_seconds=0, decode_seconds=0, **rounds)
    return Result(text, list((text + stop).encode()), "length", None, stats).cut_by(decode)


def test_each_token_has_its_origin_and_a_character_is_never_split():
    rounds = {"accepted": [2, 0, 0, 3], "verified": [2, 3, 0, 4], "corrected": [False, True, False, True]}
    result = result_of("aébcde", stop="!", **rounds)
    kinds = ["plain", "accepted", "bonus", "corrected", "plain", "accepted"]
    assert result.spans() == list(zip("aébcde", kinds, strict=True))
    assert result.coloured().startswith("a\x1b[32mé\x1b[0m\x1b[34mb")


@pytest.mark.parametrize("whole", [False, True])
def test_model_output_is_inert_in_a_notebook_and_on_a_terminal(whole):
    text = "</pre><img src=x onerror=alert(1)>\x1b]0;title\x07\x9b2J"
    result = result_of(text, accepted=[99], verified=[99], corrected=[False])
    if whole:
        result = pickle.loads(pickle.dumps(result))
    assert "<img" not in result._repr_html_()
    assert result._repr_html_().count("</pre>") == 2
    assert not set("\x1b\x07\x9b") & set(result.coloured().replace("\x1b[32m", "").replace("\x1b[0m", ""))
    released = ["text", "tokens", "finish_reason", "logprobs", "stats"]
    added = ["top_logprobs", "prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"]
    assert list(dataclasses.asdict(result)) == [*released, *added]


def test_an_empty_answer_shows_nothing():
    assert result_of("", stop="!", accepted=[]).spans() == []
