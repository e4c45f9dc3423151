"""A completion to score has the tokens that its text has in place."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from jspec.text.prompts import completion_ids, encode

MERGES = [("_", "x"), ("_", "y"), ("_", "z"), ("x", "y"), ("_x", "y"), ("0", "1")]


def tokenizer_of(kind):
    from transformers import PreTrainedTokenizerFast

    space = "Ġ" if kind == "bytes" else "▁"
    merges = [(left.replace("_", space), right) for left, right in MERGES]
    pieces = ["<unk>", space, *"xyz,:=01", *(left + right for left, right in merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    tokenizer.decoder = decoders.ByteLevel() if kind == "bytes" else decoders.Metaspace()
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "legacy":  # a space goes before the text after each special token, too
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def pieces_after(prompt, completion, tokenizer):
    pieces = tokenizer.convert_ids_to_tokens(completion_ids(encode(prompt, tokenizer), completion, tokenizer))
    return [piece.replace("▁", "_").replace("Ġ", "_") for piece in pieces]


@pytest.mark.parametrize("kind", ["sentencepiece", "legacy", "bytes"])
@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("x y", ", z", [",", "_z"]),
        ("x y", " z", ["_z"]),
        ("x y", "z", ["z"]),
        ("x y", "", []),
        ("x y " * 50 + "z", ", z", [",", "_z"]),
        ([2, 3], ", z", [",", "_z"]),
        # Here one token would span the two.
        ("x", "y z", ["y", "_z"]),
        ("x ", "y", ["y"]),
        ("0", "1 z", ["1", "_z"]),
    ],
)
def test_a_completion_gains_no_space_and_loses_no_text(kind, prompt, completion, expected):
    assert pieces_after(prompt, completion, tokenizer_of(kind)) == expected


@pytest.mark.parametrize(
    ("kind", "ending", "expected"),
    [
        ("sentencepiece", ":", ["z"]),
        ("sentencepiece", "</s>", ["z"]),
        ("legacy", ":", ["z"]),
        ("legacy", "</s>", ["_z"]),
    ],
)
def test_an_answer_has_the_tokens_that_it_has_in_the_whole_chat(kind, ending, expected):
    tokenizer = tokenizer_of(kind)
    tokenizer.chat_template = "{{ messages[0].content }}" + ending
    assert pieces_after("x", "z", tokenizer) == expected
    assert tokenizer.encode(f"x{ending}z")[-1:] == completion_ids(encode("x", tokenizer), "z", tokenizer)
