import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import disk_cache
from jspec.models import fastest, tuning
from jspec.models.weights import map_weights
from tests.helpers import full_logits, random_model

TOKENS = np.arange(0, 64, 7)


@pytest.fixture
def tuned(monkeypatch):
    def tuned(model, form, piece=512, pad=False, **options):
        monkeypatch.setattr(tuning, "SMALL_BYTES", 0)
        monkeypatch.setattr("jspec.models.forms.PIECE_ELEMENTS", piece)
        monkeypatch.setattr(tuning, "PIECE_ELEMENTS", piece)
        monkeypatch.setattr(tuning, "fastest_form", lambda *_: (form, pad))
        return tuning.tune(model, tokens=4, **options)

    return tuned


@pytest.mark.parametrize("form", ["rows", "columns", 16, 64])
@pytest.mark.parametrize("pad", [False, True])
def test_every_form_computes_the_same(tuned, form, pad):
    model = random_model(vocab_size=64, tie_word_embeddings=True, attention_bias=True)
    packed = tuned(model, form, pad=pad)
    assert (packed.embed_tokens.form, len(packed.embed_tokens.pieces)) == (form, 4 if form == 16 else 1)
    np.testing.assert_allclose(full_logits(packed, TOKENS), full_logits(model, TOKENS), atol=1e-5)
    np.testing.assert_allclose(full_logits(packed, TOKENS[:1]), full_logits(model, TOKENS)[:1], atol=1e-5)


def test_small_matrices_that_read_the_same_input_share_a_product(tuned):
    model = random_model(attention_bias=True, mlp_bias=True)
    model = map_weights(lambda name, w: w[...] + name.endswith("bias") * jnp.arange(w.shape[-1]) / 50, model)
    packed = tuned(model, 16, piece=4096)
    assert sum(piece.size for piece in packed.layers[0].self_attn.q_proj.pieces) == (32 + 16 + 16) * 32
    np.testing.assert_allclose(full_logits(packed, TOKENS), full_logits(model, TOKENS), atol=1e-5)


@pytest.mark.parametrize("form", ["rows", 16])
def test_int8_is_close_and_no_token_changes_an_earlier_one(tuned, form):
    model = random_model(vocab_size=64, tie_word_embeddings=True)
    packed = tuned(model, form, int8=True)
    assert packed.layers[0].mlp.down_proj.pieces[0].dtype == jnp.int8
    np.testing.assert_allclose(full_logits(packed, TOKENS), full_logits(model, TOKENS), atol=0.2)
    other_ending = np.array([*TOKENS[:5], 1, 2, 3, 4, 5])
    np.testing.assert_array_equal(full_logits(packed, TOKENS)[:5], full_logits(packed, other_ending)[:5])


def test_one_huge_activation_leaves_the_others_their_precision(tuned):
    model = random_model(hidden_size=64, vocab_size=64)
    model = map_weights(lambda name, w: w[...].at[:, 0].set(0) if name == "lm_head.weight" else w[...], model)
    hidden = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    hidden[:, 0] = 200
    exact = model.head(hidden)
    plain, rotated = (np.std(tuned(model, 16, int8=True, mix=r).head(hidden) - exact) for r in (False, True))
    assert rotated < plain / 2
    assert rotated < 0.25 * exact.std()


@pytest.mark.parametrize("form", ["rows", 16])
def test_consuming_frees_the_original_and_keeps_the_result(tuned, form):
    model, expected = random_model(vocab_size=64), full_logits(random_model(vocab_size=64), TOKENS)
    packed = tuned(model, form, consume=True)
    np.testing.assert_allclose(full_logits(packed, TOKENS), expected, atol=1e-5)
    assert form == "rows" or model.lm_head.weight.get_value().is_deleted()


def test_the_form_is_measured_once_and_a_damaged_record_is_measured_again(monkeypatch, tmp_path):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(fastest, "PROBE_BYTES", 1 << 14)
    first = fastest.fastest_form(64, 32, "float32", 2)
    assert first[0] in fastest.FORMS
    monkeypatch.setattr(fastest, "_race", lambda *_: ("measured again", False))
    assert fastest.fastest_form(64, 32, "float32", 2) == first
    next(disk_cache.folder().rglob("*.json")).write_text("{")
    assert fastest.fastest_form(64, 32, "float32", 2) == ("measured again", False)


def test_int8_is_close_with_tensor_shards_and_a_tied_head():
    model, prompts = random_model(vocab_size=64, tie_word_embeddings=True), [[int(x)] * 3 for x in TOKENS]
    results = jspec.LLM(model, quantize="int8", mesh={"tensor": 2}).generate(prompts, max_new_tokens=1, logprobs=True)
    for prompt, result in zip(prompts, results, strict=True):
        exact = jax.nn.log_softmax(full_logits(model, prompt)[-1])[result.tokens[0]]
        assert 0 < abs(result.logprobs[0] - exact) < 0.2


@pytest.mark.parametrize("slow_alone", [False, True])
def test_one_token_is_padded_where_the_winner_for_two_is_slow_for_one(monkeypatch, slow_alone):
    """On a clock of our own, as on jax 0.11: panels win from two tokens on, and crawl with one."""
    cost, clock = {("rows", 1): 8, (64, 2): 2, (64, 1): 50 if slow_alone else 1}, []

    def one_pass(x, matrices, form):
        clock.append(cost.get((form, len(x)), 9))
        return x

    monkeypatch.setattr(fastest, "PROBE_BYTES", 1)
    monkeypatch.setattr(fastest, "_one_pass", one_pass)
    monkeypatch.setattr(fastest.timeit, "timeit", lambda run, number: (run(), clock[-1])[1])
    with jax.disable_jit():
        assert fastest._race(64, 32, np.dtype("float32"), 2) == (64, slow_alone)
