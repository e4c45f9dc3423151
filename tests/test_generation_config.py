"""What a folder says about generating, and the options that bias tokens."""

import io
import itertools
import json
import shutil

import numpy as np
import pytest
import sentencepiece

import jspec
from jspec.interface.generation_config import UNSUPPORTED, UNSUPPORTED_FILTERS
from tests.helpers import read_checkpoint, write_chat_model, write_checkpoint, write_model

A, B, C, D, OTHER = (ord(letter) - ord("!") + 2 for letter in "ABCDz")
BOS, EOS = 0, 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After A it writes B, <s>, C, </s> and D, and then z for ever. Its second choice is always z."""
    config, tensors = read_checkpoint(folder := write_chat_model(tmp_path_factory.mktemp("scripted")))
    table, head = np.zeros((2, 258, 32), np.float32)
    table[:, 0], head[OTHER] = 1, 1
    for channel, (token, following) in enumerate(itertools.pairwise([A, B, BOS, C, EOS, D]), 1):
        table[token], head[following, channel] = np.eye(32)[channel], 2
    silent = {name: 0 * x for name, x in tensors.items() if "o_proj" in name or "down_proj" in name}
    own = {"model.embed_tokens.weight": table, "lm_head.weight": head, "model.norm.weight": np.ones(32, np.float32)}
    return write_checkpoint(folder, config, tensors | silent | own)


def configured(folder, stated, **settings):
    (folder / "generation_config.json").write_text(json.dumps(stated))
    return jspec.LLM(folder, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stated", "tokens"),
    [
        ({"eos_token_id": 99}, [B, BOS, C, EOS]),
        ({"top_k": -1, "top_p": 0.0, "temperature": 0.6, "typical_p": 0.5, "num_beams": 1}, [B, BOS, C, EOS]),
        ({"do_sample": True, "top_p": 0.0, "temperature": 99}, [B, BOS, C, EOS]),
        ({"stop_strings": ["BC"]}, [B, BOS, C]),
        ({"max_length": 3}, [B, BOS]),
        ({"suppress_tokens": [17, C], "max_new_tokens": 3}, [B, BOS, OTHER]),
        ({"begin_suppress_tokens": [B], "max_new_tokens": 1}, [OTHER]),
        ({"begin_suppress_tokens": [C], "bad_words_ids": [[EOS]]}, [B, BOS, C, EOS]),
        ({"bad_words_ids": [[BOS]], "max_new_tokens": 2}, [B, OTHER]),
        ({"sequence_bias": [[[D], 99.0]], "max_new_tokens": 2}, [D, D]),
        ({"min_new_tokens": 4, "max_new_tokens": 5}, [B, BOS, C, OTHER, OTHER]),
        ({"min_length": 4}, [B, BOS, C, EOS]),
        ({"min_length": 5, "max_length": 5}, [B, BOS, C, OTHER]),
    ],
)
def test_a_key_is_honoured(folder, stated, tokens):
    assert configured(folder, stated).generate([A])[0].tokens == tokens


@pytest.mark.slow
def test_an_old_folder_keeps_its_keys_in_its_config(folder, tmp_path):
    config, tensors = read_checkpoint(folder)
    old = write_checkpoint(tmp_path, config | {"suppress_tokens": [B], "max_length": 20}, tensors)
    assert jspec.LLM(old).generate([A])[0].tokens == [OTHER] * 255


@pytest.mark.parametrize("key", [*UNSUPPORTED, *UNSUPPORTED_FILTERS, "bad_words_ids", "sequence_bias"])
def test_any_other_key_is_refused_by_name_and_can_be_removed(folder, key):
    stated = {key: {"bad_words_ids": [[3, 4]], "sequence_bias": [[[3, 4], 1.0]]}.get(key, 3), "do_sample": True}
    with pytest.raises(ValueError, match=f"generation_config.json.* {key} "):
        configured(folder, stated).results([A])
    assert configured(folder, stated, generation_config={key: None}).generate([]) == []


def test_a_stop_string_may_be_a_special_token(folder):
    llm = configured(folder, {})
    [result] = llm.generate([A], stop="<s>")
    assert (result.text, result.tokens, result.finish_reason) == ("B", [B, BOS], "stop")
    assert "".join(llm.stream([A], stop="<s>C")) == "B"
    assert llm.generate([A], stop="s")[0].text == "BC"


def test_special_tokens_that_carry_structure_stay_in_the_text(folder, tmp_path):
    """Here `<s>` stands for a mark such as gpt-oss's `<|channel|>`: special, but neither a beginning nor an end."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}'
    )
    llm, past_the_end = configured(tmp_path, {}), {"ignore_eos": True, "max_new_tokens": 5}
    [result] = llm.generate([A])
    assert result.text == "".join(llm.stream([A])) == "".join(text for text, _ in result.spans()) == "B<s>C"
    assert llm.generate([A], **past_the_end)[0].text == "B<s>CD"
    assert llm.generate([A], skip_special_tokens=True, **past_the_end)[0].text == "BCD"
    assert llm.generate([A], skip_special_tokens=False, **past_the_end)[0].text == "B<s>C</s>D"
    assert llm.generate([A], stop="<s>C")[0].text == "B"


@pytest.mark.parametrize(
    ("stated", "message", "named"),
    [
        ({"top_k": 20, "top_p": 0.8}, "top_k=20, top_p=0.8: give top_k=0, top_p=1.0", {"top_k": 0, "top_p": 0.8}),
        ({"repetition_penalty": 1.1}, "give repetition_penalty=1.0", {"repetition_penalty": 1}),
        ({"min_new_tokens": 3}, "give min_new_tokens=0", {"min_new_tokens": 3}),
        ({"suppress_tokens": [3]}, "suppress_tokens", None),
    ],
)
def test_sampled_logprobs_refuse_a_filter_that_the_caller_has_not_named(folder, stated, message, named):
    llm = configured(folder, stated | {"do_sample": True})
    with pytest.raises(ValueError, match=message):
        llm.results([A], temperature=0.8, logprobs="sampled")
    llm.results([A], temperature=0.8, logprobs=True)
    configured(folder, stated, generation_config=stated).results([A], temperature=0.8, logprobs="sampled")
    if named:
        llm.results([A], temperature=0.8, logprobs="sampled", **named)


@pytest.mark.slow
def test_each_node_of_a_draft_counts_its_own_new_tokens(folder):
    llm = configured(folder, {}, drafter=folder, draft_tokens=4)
    results = llm.generate([[A], [A], [B]], min_new_tokens=[3, 4, 3], max_new_tokens=5, logit_bias={"200": -5})
    assert [x.tokens for x in results] == [[B, BOS, C, EOS], [B, BOS, C, OTHER, OTHER], [BOS, C, OTHER, OTHER, OTHER]]
    assert [x.stats.accepted for x in results] == [[4]] * 3
    samples = llm.generate(
        [[OTHER]] * 3, temperature=1.0, max_new_tokens=200, logit_bias={A: -np.inf, 150: 50, 151: 51}
    )
    tokens = np.concatenate([x.tokens for x in samples])
    assert set(tokens) == {150, 151}
    assert np.mean(tokens == 151) == pytest.approx(np.e / (1 + np.e), abs=0.09)  # five standard errors


@pytest.mark.smoke
def test_a_folder_with_only_sentencepieces_tokenizer_takes_text(tmp_path):
    lines, model = ["hello world", "the quick brown fox"] * 9, io.BytesIO()
    settings = {"vocab_size": 300, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **settings)
    (write_model(tmp_path, vocab_size=300) / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("hello fox")
    assert jspec.LLM(tmp_path).tokenizer("hello fox", add_special_tokens=False)["input_ids"] == expected
