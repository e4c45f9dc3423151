import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from jspec import generate
from jspec.cli.questions import _checked
from jspec.text.constraints import ConstraintError
from tests.text.constraints.walks import Walker, intake_of, toy


def plain(**options):
    return Walker(toy("Qwen2.5"), **options)


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({"choices": ["a", "ab", "", "x.y\n(é/"]}, {"a", "ab", "", "x.y\n(é/"}),
        ({"regex": r"^a|ab$|\$[\d&&[12]]"}, {"a", "ab", "$1", "$2"}),
        ({"regex": "(?i)^a{1,2}?$"}, {"a", "A", "aa", "aA", "Aa", "AA"}),
        ({"regex": r"\d/"}, {f"{digit}/" for digit in range(10)}),
    ],
)
def test_the_masks_allow_every_text_of_a_constraint_and_no_other(options, texts):
    walker = plain(**options)
    assert {walker.text(tokens) for tokens in walker.walks(150)} == texts


def test_a_forced_text_may_be_split_in_any_way_and_its_hint_has_the_longest_tokens():
    walker = plain(choices=['"}>x'])
    assert walker.next_texts() == {'"', '"}'}
    assert walker.constraint.matcher().forced_tokens() == walker.ids('"}') + walker.ids(">x")


def test_special_tokens_and_ids_that_the_tokenizer_lacks_are_never_text():
    walker = plain(regex="(?s).+")
    allowed = walker.allowed(walker.constraint.matcher())
    assert max(allowed) < len(walker.tokenizer)
    assert {"<|im_end|>", "</s>"}.isdisjoint(walker.next_texts())


def test_each_stop_token_is_allowed_only_where_the_text_is_complete():
    walker = plain(regex="a[bc]", stop_token_ids=toy("Qwen2.5").convert_tokens_to_ids(["<|im_end|>", "c"]))
    assert walker.next_texts("a") == {"b"}
    assert walker.next_texts("ab") == walker.next_texts("ab", "</s>") == {"</s>", "<|im_end|>", "c"}


def test_a_mask_does_not_come_from_a_branch_that_was_taken_back():
    pair = {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}, {"const": 1}], "minItems": 3}
    single = {"type": "array", "prefixItems": [{"const": 2}, {"type": "string"}], "minItems": 2, "maxItems": 2}
    walker = plain(json_schema={"anyOf": [pair, single]})
    [comma] = walker.ids('",')
    matcher = walker.after('[1,"x')
    assert comma in walker.allowed(matcher)
    matcher.rollback(4)
    assert all(matcher.consume(token) for token in walker.ids('2,"x'))
    assert comma not in walker.allowed(matcher)


def test_the_mask_follows_from_the_tokens_alone():
    schema = {"properties": {"name": {"type": "string"}, "items": {"type": "array", "items": {"$ref": "#"}}}}
    plain(json_schema=schema | {"type": "object", "required": ["name"]}).check_matcher()


def sentencepiece():
    backend = Tokenizer(models.BPE({"</s>": 0, "a": 1, "▁b": 2, "<0xC3>": 3, "<0xA9>": 4}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_sentencepiece_tokens_have_their_spaces_and_bytes():
    assert list(Walker(sentencepiece(), [1], choices=[" béa"]).walks(1)) == [[2, 3, 4, 1]]


def test_a_text_that_the_tokens_cannot_spell_is_an_error():
    walker = Walker(sentencepiece(), [1], choices=["az"])
    with pytest.raises(ConstraintError, match="choices: the model's tokens cannot spell"):
        walker.allowed(walker.after("a"))


def test_a_limit_that_is_met_in_mid_answer_is_an_error_and_never_an_end():
    walker = plain(regex="[xy](a{1000}){1000}")
    matcher = walker.after("x")
    with pytest.raises(ConstraintError, match="regex: it is too complex"):
        matcher.forced_tokens()
    with pytest.raises(ConstraintError):
        walker.allowed(matcher)
    assert walker.next_texts("y") == {"a"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a" * 100_001}, "over the limit of 100,000"),
        ({"regex": "a(?=b)"}, "(?= is not implemented"),
        ({"regex": "(a$)b"}, "$ is not implemented"),
        ({"regex": "a)(b"}, "not balanced"),
        ({"regex": "a{3,1}"}, "invalid repetition"),
        ({"regex": r"[^\s\S]"}, "no text can keep to it"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"choices": "yes"}, "a list of one or more strings"),
        ({"regex": ["a", "b"]}, "regex has 2 values for 1 prompts"),
        ({"regex": ["a"], "choices": ["b"]}, "prompt 0: give only one of regex and choices"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_cannot_be_kept_to_is_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        plain(**options)


def test_each_prompt_may_have_its_own_constraint_and_tools():
    walker = plain(regex="a")
    options = {
        "regex": ["r", None, None, None, None],
        "choices": [None, ["c"], None, None, None],
        "json_schema": [None, None, {"const": 7}, None, None],
        "tools": [None, None, None, [{"name": "f"}], None],
        "tool_choice": [None, None, None, "f", None],
    }
    *constrained, free = intake_of(walker.tokenizer).sequences(["Hi"] * 5, options)
    texts = []
    for sequence in constrained:
        walker.constraint = sequence.constraint
        texts += [walker.text(tokens).strip() for tokens in walker.walks(1)]
    assert texts == ["r", "c", "7", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>']
    assert free.constraint is None


def test_only_a_flag_or_a_preset_reads_a_schema_from_a_file(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{\r\n  "const": "é"\r\n}\r\n', encoding="utf-8-sig")
    (tmp_path / "p.yaml").write_text(f"model: m\njson_schema: {path}")
    for arguments in (["--model", "m", "--json-schema", str(path)], ["--config", str(tmp_path / "p.yaml")]):
        assert json.loads(generate.parser().values(arguments)["json_schema"]) == {"const": "é"}
    assert _checked("json_schema", str(path)) == str(path)
    with pytest.raises(ValueError, match="json_schema"):
        plain(json_schema=str(path))
