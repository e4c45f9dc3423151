"""What is refused of a batch file. `test_with_an_engine.py` has its responses."""

from pathlib import Path

import pytest

from jspec import generate
from jspec.cli.questions import Questioner
from tests.cli.echo import bulk, echo_llm, write_prompts  # noqa: F401

REQUEST = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}


def test_a_repeated_custom_id_is_refused_before_any_work(llm):
    write_prompts(REQUEST, REQUEST | {"custom_id": "b"}, REQUEST)
    with pytest.raises(ValueError, match="line 3: an earlier request has the custom_id 'a'"):
        bulk()
    assert (llm.loads, Path("out.jsonl").exists()) == (0, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "out.jsonl", "--max-new-tokens", "3"], "leave out --max-new-tokens"),
        (["--out", "out.parquet"], "name a .jsonl file"),
        ([], "add --out"),
    ],
)
def test_flags_that_a_batch_cannot_honour_are_refused(llm, flags, message):
    write_prompts(REQUEST)
    with pytest.raises(ValueError, match=message):
        generate.main(["--model", "model", "--prompts", "in.jsonl", *flags])


def test_a_faulty_line_is_only_its_own_error_even_as_the_first(llm):
    write_prompts({"body": {}}, REQUEST | {"custom_id": 7}, REQUEST | {"custom_id": "b", "method": "GET"}, REQUEST)
    Path("in.jsonl").write_text('{"custom_id": "cut\n' + Path("in.jsonl").read_text())
    *faulty, last = Questioner({}).read("in.jsonl", None)
    causes = "not valid JSON", "has no custom_id", "must be a string", "must be 'POST'"
    assert all(cause in question.error for cause, question in zip(causes, faulty, strict=True))
    assert (last.is_request, last.error) == (True, None)


def test_a_record_with_a_prompt_is_no_request(llm):
    write_prompts(REQUEST | {"prompt": "Summarise this call"})
    assert bulk() == 0
    assert llm.prompts == ["Summarise this call"]
