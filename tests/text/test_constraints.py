import json
import random
import re

import jsonschema
import numpy as np
import pytest

from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.text.constraints import automaton_for, numbers, patterns
from jspec.text.constraints.tokens import over_tokens, spellings

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
}
SCHEMAS = [
    PERSON,
    {"type": "array", "items": {"enum": ['a"b', 1.5, None, {"k": [1]}, "é"]}, "minItems": 1, "maxItems": 3},
    {
        "$defs": {"P": PERSON},
        "properties": {"who": {"anyOf": [{"$ref": "#/$defs/P", "title": "W"}, {"type": "null"}]}, 'q"\\': {"const": 1}},
        "required": ['q"\\', "unlisted"],
        "additionalProperties": {"type": ["boolean", "number"], "exclusiveMinimum": -3, "maximum": 1},
    },
    {
        "prefixItems": [
            {"pattern": r'^(.\d|[^a]"\S)$|^x\\$'},
            {"format": "date"},
            {"format": "email"},
            {"format": "uri"},
        ]
    },
    {"type": "object", "properties": {"anything": {}}, "additionalProperties": False},
]


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return load_tokenizer(chat_model)


def walks(name, given, tokenizer, count=200):
    """Random texts that the automaton allows. Each next state is as likely as any other, so that strings end."""
    automaton, texts, draw = (
        automaton_for(name, given, tokenizer, 258, [1]),
        spellings(tokenizer, 258),
        random.Random(0),
    )
    for _ in range(count):
        state, text = 0, b""
        while True:
            following = np.where(np.arange(258) == 1, 1 << 20, automaton.moves[state, automaton.classes].astype(int))
            following[automaton.moves[state, automaton.classes] < 0] = -1
            state = draw.choice(sorted({*following.tolist()} - {-1}))
            if state == 1 << 20:
                yield text.decode()
                break
            text += texts[draw.choice(np.flatnonzero(following == state))]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_a_schemas_automaton_allows_is_valid(schema, tokenizer):
    texts = set(walks("json_schema", schema, tokenizer))
    assert len(texts) > 30
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("name", "given", "texts"),
    [
        ("choices", ["a", "ab", "", "x.y\n(é"], {"a", "ab", "", "x.y\n(é"}),
        ("regex", r"^a|ab$|\$[\d&&[12]]", {"a", "ab", "$1", "$2"}),
        ("regex", "(?i)^a{1,2}?$", {"a", "A", "aa", "aA", "Aa", "AA"}),
    ],
)
def test_an_automaton_allows_every_text_of_its_constraint(name, given, texts, tokenizer):
    assert set(walks(name, given, tokenizer)) == texts


@pytest.mark.parametrize("low", [-120, -1, 0, 7])
@pytest.mark.parametrize("high", [9, 10, 1099])
def test_bounds_hold_exactly(low, high):
    whole = re.compile(numbers.within({"minimum": low, "exclusiveMaximum": high}, whole=True))
    assert [x for x in range(-1200, 1200) if whole.fullmatch(str(x))] == list(range(low, high))
    real, halves = (
        re.compile(numbers.within({"exclusiveMinimum": low, "maximum": high}, False)),
        np.arange(-1200, 1200, 0.5),
    )
    assert [x for x in halves if real.fullmatch(str(x))] == [x for x in halves if low < x <= high]


def test_long_tokens_are_forced_and_a_missing_byte_is_never_needed():
    texts = [b"", b"a", b"ab", b"abc", b"c", b"b", b"x", b"cd"]
    automaton = over_tokens(*patterns.over_bytes("ab(c|xz)"), texts, [0])
    allowed = lambda *tokens: np.flatnonzero(automaton.moves[automaton.after(tokens), automaton.classes] >= 0)  # noqa: E731
    assert [allowed(*tokens).tolist() for tokens in ([], [2], [3])] == [[1, 2, 3], [4], [0]]
    assert [automaton.forced[automaton.after(tokens)] for tokens in ([], [1], [2])] == [2, 5, -1]


def test_sentencepiece_tokens_are_spelled_with_their_spaces_and_bytes():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({"</s>": 0, "a": 1, "▁b": 2, "<0xC3>": 3}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert spellings(tokenizer, 5) == [b"", b"a", b" b", b"\xc3", b""]


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("regex", "a{9000}", "states, and the limit is 8,192"),
        ("regex", "[ab]*a[ab]{40}", "over 5 seconds"),
        ("regex", "a" * 100_001, "over the limit of 100,000"),
        ("regex", "a(?=b)", r"\(\?= is not implemented"),
        ("regex", "(a$)b", r"\$ is not implemented"),
        ("regex", "a)(b", "not balanced"),
        ("regex", "a{3,1}", "not a valid regular expression"),
        ("choices", "yes", "a list of one or more strings"),
        ("json_schema", "{", "not a valid schema"),
        ("json_schema", {"items": {"type": "integer", "multipleOf": 2}}, "multipleOf at #/items"),
        ("json_schema", {"type": "array", "items": {"$ref": "#"}}, "refers to itself"),
        ("json_schema", {"$ref": "other.json"}, "not a part of this schema"),
        ("json_schema", {"type": "str"}, "type 'str' at # is unknown"),
        ("json_schema", {"type": "number", "minimum": 0.5}, "whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_kept_to_is_refused_by_name(name, given, cause, tokenizer):
    with pytest.raises(ValueError, match=cause):
        automaton_for(name, given, tokenizer, 258, [1])
