import json
import shutil

import numpy as np
import pytest

import jspec
from jspec import train
from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.text.prompts import encode
from jspec.trainer.batches import pack
from jspec.training.corpus import Corpus
from jspec.training.data import load_corpus
from jspec.training.recipe import DataRecipe
from jspec.training.sources import read_entries
from tests.cli.test_commands import run
from tests.training.setups import documents, target_at

CHAT = [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, ["Hi", "Yes?", "Bye", "Go"], strict=True)]


def corpus_of(model, path, length=200, **settings):
    recipe = DataRecipe(**{"max_new_tokens": 6, "data_batch_size": 2} | settings)
    return load_corpus(path, target_at(model), {"target": "one"}, read_entries(recipe), recipe, length)


def written(folder, *records):
    (folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / "in.jsonl")


@pytest.mark.slow
def test_prompts_are_answered_and_conversations_and_text_are_kept(chat_model, tmp_path):
    prompts = written(tmp_path, {"prompt": "Hi"}, {"messages": CHAT}, {"text": "plain"})
    tokenizer, found = load_tokenizer(chat_model), corpus_of(chat_model, tmp_path / "data", prompts=prompts).documents
    text, answered, conversation = sorted(found, key=lambda document: len(document.tokens))
    prompt, [result] = encode("Hi", tokenizer), jspec.LLM(chat_model).generate("Hi", max_new_tokens=6)
    assert (answered.tokens.tolist(), answered.answers) == (prompt + result.tokens, [(len(prompt), len(prompt) + 6)])
    assert [tokenizer.decode(conversation.tokens[a:b]) for a, b in conversation.answers] == ["Yes?</s>", "Go</s>"]
    assert tokenizer.decode(text.tokens[text.supervised]) == "plain"


@pytest.mark.slow
def test_a_file_that_was_cut_short_is_completed_and_then_reused(chat_model, tmp_path, monkeypatch):
    path, settings = tmp_path / "data", {"prompts": written(tmp_path, *"abcde"), "temperature": 1.0}
    whole = [d.tokens.tolist() for d in corpus_of(chat_model, path, **settings).documents]
    path.write_text("\n".join(path.read_text().splitlines()[:4])[:-9])
    assert [d.tokens.tolist() for d in corpus_of(chat_model, path, **settings).documents] == whole
    monkeypatch.delattr("jspec.training.data.LLM")
    assert (
        len(corpus_of(chat_model, path, **settings).documents)
        == len(corpus_of(chat_model, path, data="x").documents)
        == 5
    )
    with pytest.raises(ValueError, match=r"other temperature \(1.0\)"):
        corpus_of(chat_model, path, prompts=settings["prompts"])
    with pytest.raises(ValueError, match=r"other length \(200\)"):
        corpus_of(chat_model, path, 100, **settings)
    path.write_text(path.read_text().replace(',"length":200,"unshaped":false', ""))
    assert len(corpus_of(chat_model, path, 100, **settings).documents) == 5


@pytest.mark.slow
def test_unwarped_answers_ignore_the_models_own_filters(chat_model, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    recipe = DataRecipe(prompts=written(tmp_path, *"aaaa"), max_new_tokens=6, temperature=1.0)
    for unwarped, different in ((False, 1), (True, 4)):
        arguments = tmp_path / str(unwarped), target_at(model), {"target": "one"}, read_entries(recipe), recipe, 64
        assert len({x.tokens.tobytes() for x in load_corpus(*arguments, unwarped=unwarped).documents}) == different


def test_a_chat_model_writes_its_own_prompts(chat_model, tmp_path):
    found, tokenizer = corpus_of(chat_model, tmp_path / "data", 256, samples=24).documents, load_tokenizer(chat_model)
    prompts = {tokenizer.decode(document.tokens[: document.answers[0][0]]) for document in found}
    assert len(prompts) == len(found) > 1
    assert all(prompt.startswith("<s>[user]") and prompt.endswith("</s>[assistant]") for prompt in prompts)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "not valid JSON"),
        ('{"tokens": [1, 9], "answers": []}', "ids from 0 to 4"),
        ('{"tokens": [1, 2], "answers": [[1, 3]]}', "spans"),
        ('{"tokens": [1, 2]}', "needs `tokens` and `answers`"),
    ],
)
def test_a_bad_line_of_tokens_is_named(line, cause, tmp_path):
    header = '{"format": "jspec-data", "version": 1, "vocab": 5}'
    (tmp_path / "data").write_text(f'{header}\n{{"tokens": [1, 2], "answers": [[1, 2]]}}\n{line}\n')
    with pytest.raises(ValueError, match=f"line 3: .*{cause}"):
        Corpus.open(tmp_path / "data")


def test_of_two_runs_that_make_one_file_one_stops_and_the_file_stays_whole(tmp_path):
    path, (one, two) = tmp_path / "data", documents(5, 6, vocab=9)
    first = Corpus.create(path, {"vocab": 9})
    with pytest.raises(OSError, match="another run is making"):
        Corpus.create(path, {"vocab": 9})
    second = Corpus.open(path)
    first.append(one, 1, 0.0)
    with pytest.raises(OSError, match="another run is making"):
        second.append(one, 1, 0.0)
    first.append(two, 2, 0.0)
    first.finish()
    assert [len(document.tokens) for document in Corpus.open(path).documents] == [5, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "eagle3"], "in.jsonl, line 2: it holds the token id 999"),
        ([], "choose a method"),
        (["--method", "eagle2"], "did you mean eagle"),
        (["--method", "dspark", "--steps", 0], "steps=0 is out of range"),
        (["--method", "eagle3", "--feature-layers", 1, 9], "feature_layers=9 is out of range"),
        (["--method", "eagle1", "--draft-vocab", 9], "eagle1 has no use for draft_vocab"),
        (["--method", "dflash", "--head", "rnn"], "dflash has no use for head"),
        (["--method", "eagle3", "--loss-decay", 7], "eagle3 has no use for loss_decay"),
        (["--method", "eagle3", "--objective", "marginals"], "eagle3 has no use for objective"),
        (["--method", "kforcing", "--objective", "inversion", "--temperature", 0], "a temperature above 0"),
        (["--method", "vanilla", "--layers", 3], "layers=3 is more than the 2"),
        (["--method", "lm", "--width", 128], "for a new model"),
    ],
)
def test_a_mistake_is_one_line_before_any_data_is_made(arguments, message, chat_model, tmp_path, capsys):
    prompts = written(tmp_path, "Hi", [999])
    status, out, err = run(train, capsys, "--model", chat_model, "--prompts", prompts, "--out", tmp_path, *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "data.jsonl").exists()


def test_packing_fills_gaps_and_cuts_what_is_too_long():
    four = documents(5, 12, 4, 6)
    rows = pack(four, 10)
    np.testing.assert_array_equal(rows.first, [[0] * 5 + [5] * 4 + [9], [0] * 10, [0] * 6 + [6, 7, 8, 9]])
    np.testing.assert_array_equal(rows.tokens[0, 5:9], four[2].tokens)
    assert rows.supervised.sum(1).tolist() == [3, 7, 3]
