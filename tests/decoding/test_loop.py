"""Whatever the drafter, the output is that of plain decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.models.weights import map_weights
from tests.helpers import Constant, Spy, assert_greedy, full_logits, perturbed, random_model, random_prompts
from tests.scheduling import fixed

PROMPTS = [*random_prompts(1, 17, 130), [0, 5, 0, 0]]


@pytest.fixture(scope="module")
def llms():
    target = random_model()
    drafters = {
        "plain": None,
        "ngram": NGram(),
        "model": Vanilla(perturbed(target), draft_tokens=5),
        "self": Vanilla(target, draft_tokens=4),
    }
    return {name: fixed(target, drafter) for name, drafter in drafters.items()}


def tokens_of(results):
    return [result.tokens for result in results]


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize("name", ["plain", "ngram", "model", "self"])
def test_greedy_output_on_a_ragged_batch(llms, name):
    results = llms[name].generate(PROMPTS, max_new_tokens=[40, 1, 33, 40], logprobs=True)
    assert [len(result.tokens) for result in results] == [40, 1, 33, 40]
    assert (results[0].stats.tokens_per_round > 1.1) == (name != "plain")
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_greedy(llms[name].target, prompt, result.tokens)
    expected = jax.nn.log_softmax(full_logits(llms[name].target, np.array(PROMPTS[0] + results[0].tokens))).max(-1)
    np.testing.assert_allclose(results[0].logprobs, expected[:-1], atol=1e-4)


@pytest.mark.parametrize("name", ["ngram", "model", "self"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 0.7, "frequency_penalty": 0.3},
        {"temperature": [0, 0.7, 1.3, 1], "top_p": 0.9, "frequency_penalty": 0.2, "seed": 7},
    ],
)
def test_penalties_and_seeded_sampling_equal_plain(llms, name, options):
    plain, drafted = (llms[which].generate(PROMPTS, max_new_tokens=30, **options) for which in ("plain", name))
    assert tokens_of(drafted) == tokens_of(plain) != tokens_of(llms["plain"].generate(PROMPTS, max_new_tokens=30))
    assert name != "self" or all(set(result.stats.accepted) == {4} for result in drafted)


@pytest.mark.slow
def test_a_seed_gives_each_prompt_its_own_stream_whatever_the_batch(llms):
    options = {"max_new_tokens": [12, 3, 20, 9], "temperature": 1.0}
    together = tokens_of(llms["model"].generate([[1, 2]] * 4, seed=5, **options))
    assert len({tuple(tokens[:3]) for tokens in together}) == 4
    refilled = fixed(llms["model"].target, llms["model"].drafter, batch_size=2)
    assert tokens_of(refilled.generate([[1, 2]] * 4, seed=5, **options)) == together
    own_seeds = tokens_of(llms["model"].generate([[1, 2]] * 4, seed=[1, 2, 5, 6], **options))
    assert own_seeds[2][:12] == together[0] != own_seeds[0]


def test_unseeded_copies_differ_and_a_self_draft_is_always_accepted(llms):
    first, second = (llms["self"].generate([[1, 2]] * 4, max_new_tokens=21, temperature=1.0, top_k=8) for _ in "12")
    assert len({tuple(tokens) for tokens in tokens_of(first + second)}) == 8
    assert all(result.stats.accepted == [4] * 4 for result in first)


def test_the_id_that_pads_the_buffers_is_a_token_like_any_other(llms):
    options = {"max_new_tokens": 32, "presence_penalty": 100}  # so that every id comes once
    assert all(sorted(result.tokens) == list(range(32)) for result in llms["self"].generate(PROMPTS, **options))


def test_every_limit_is_exact(llms):
    limits = list(range(12))
    results = llms["self"].generate([PROMPTS[1]] * 12, max_new_tokens=limits)
    assert tokens_of(results) == [results[-1].tokens[:limit] for limit in limits]
    assert [len(result.tokens) for result in results] == limits
    assert {result.finish_reason for result in results} == {"length"}


def test_a_stop_token_ends_the_output_at_every_offset_of_a_block(llms):
    options = {"max_new_tokens": 12, "presence_penalty": 100}  # so that no token comes twice
    whole = llms["self"].generate(PROMPTS, **options)[1].tokens
    for offset in range(11):
        result = llms["self"].generate(PROMPTS, stop_token_ids=[whole[offset + 1], whole[offset]], **options)[1]
        assert (result.tokens, result.finish_reason) == (whole[: offset + 1], "stop")
        assert result.stats.accepted == [4] * -(-offset // 5)


@pytest.mark.slow
def test_the_context_limit_ends_a_row_and_a_drafters_own_limit_does_not():
    target = random_model()
    llm = fixed(target, Vanilla(random_model(max_position_embeddings=16), draft_tokens=8))
    prompts = random_prompts(252, 256)
    results = llm.generate(prompts, max_new_tokens=10)
    assert [(len(r.tokens), r.finish_reason) for r in results] == [(4, "length"), (0, "length")]
    assert_greedy(target, prompts[0], results[0].tokens)


@pytest.mark.slow
def test_windows_count_positions():
    target, prompts = random_model(model_type="mistral", sliding_window=8), random_prompts(7, 8, 9, 20)
    results = fixed(target, Vanilla(target, draft_tokens=12)).generate(prompts, max_new_tokens=27)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(target, prompt, result.tokens)
        assert result.stats.accepted == [12, 12]


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.0, 0.15])
def test_each_rounds_draft_logits_equal_an_uncached_pass(size):
    target, prompt = random_model(), PROMPTS[1]
    small = perturbed(target, size)
    [result] = fixed(target, Spy.on(Vanilla(small, draft_tokens=4))).generate(prompt, max_new_tokens=41)
    assert (result.stats.accepted == [4] * 8) if size == 0 else {0, 4} < set(result.stats.accepted)
    assert len(Spy.seen) == len(result.stats.accepted)
    for (length,), draft in Spy.seen:
        sequence = [*(prompt + result.tokens)[:length], *draft.tokens[0, 1:]]
        expected = full_logits(small, np.pad(sequence, (0, 64 - len(sequence))))[length - 1 : length + 3]
        np.testing.assert_allclose(draft.logits[0, :4], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("target_vocab", "drafter_vocab"), [(32, 48), (48, 32)])
def test_tables_padded_to_different_sizes(target_vocab, drafter_vocab):
    whole = random_model(vocab_size=48)

    def cut(vocab):
        weights = dict(jspec.models.weights.named_weights(whole))
        return map_weights(lambda name, w: weights[name][...][: w.shape[0]], random_model(vocab_size=vocab))

    llm = fixed(cut(target_vocab), Vanilla(cut(drafter_vocab)))
    greedy, sampled = llm.generate([PROMPTS[1]] * 2, max_new_tokens=60, temperature=[0, 2])
    assert_greedy(llm.target, PROMPTS[1], greedy.tokens)
    assert target_vocab - 16 <= max(sampled.tokens) < target_vocab
    assert sum(sampled.stats.accepted) > 0


def poisoned(model):
    return map_weights(lambda name, w: w[...] * (jnp.nan if name == "layers.mlp.up_proj.weight" else 1), model)


def test_nan_in_the_drafter_is_one_warning_and_in_the_target_an_error(llms):
    target = llms["plain"].target
    options = {"max_new_tokens": 9, "temperature": [0, 1, 1, 0], "seed": [None, 1, None, None], "top_p": 0.9}
    with pytest.warns(RuntimeWarning, match="drafter returned NaN") as caught:
        results = fixed(target, Vanilla(poisoned(target), draft_tokens=4)).generate(PROMPTS, **options)
    assert len([warning for warning in caught if "NaN" in str(warning.message)]) == 1
    assert tokens_of(results)[:2] == tokens_of(llms["plain"].generate(PROMPTS, **options))[:2]
    assert results[2].stats.accepted == [0] * 8
    with pytest.raises(ValueError, match="NaN"):
        jspec.LLM(poisoned(target)).generate(PROMPTS, max_new_tokens=3)


@pytest.mark.slow
def test_ids_outside_the_vocabulary_are_never_accepted(llms):
    for token in (-1, 32):
        [result] = fixed(llms["plain"].target, Constant(token)).generate(PROMPTS[0], max_new_tokens=40)
        assert_greedy(llms["plain"].target, PROMPTS[0], result.tokens)
        assert sum(result.stats.accepted) == 0


@pytest.mark.slow
def test_the_loop_gives_the_same_tokens_through_the_interpreted_kernels():
    target = random_model(num_attention_heads=9, num_key_value_heads=3, head_dim=64, num_hidden_layers=1)
    options = {"max_new_tokens": 12, "temperature": [0, 1], "seed": 0}
    with_kernels, without = (
        fixed(target, Vanilla(perturbed(target)), kernels=kernels, verify="block") for kernels in ("pallas", "xla")
    )
    assert with_kernels.target.placement.backend.interpret
    assert tokens_of(with_kernels.generate(PROMPTS[:2], **options)) == tokens_of(
        without.generate(PROMPTS[:2], **options)
    )


@pytest.mark.slow
def test_drafters_with_the_same_fields_never_share_a_program():
    kinds = [type("Same", (jspec.Drafter,), {"mark": mark}) for mark in range(100)]
    assert jax.tree.structure(kinds[0]()) != jax.tree.structure(kinds[1]())
    mark_of = jax.jit(lambda drafter: drafter.mark)
    assert [mark_of(kind()) for kind in kinds] == list(range(100))
