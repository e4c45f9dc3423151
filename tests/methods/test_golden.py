"""Each method against its authors' implementation, round by round."""

import jax
import numpy as np
import pytest

import jspec
from tests.fixtures import FIXTURES, drafter_folder, drafter_of, expected_of, target_folder, target_of
from tests.helpers import Spy, assert_greedy, full_logits, random_prompts
from tests.scheduling import fixed


def spied(name, row, **sizing):
    """Decodes the fixture's prompt alone (row 0), or as row 1 of a ragged batch. Returns that row's drafts by root."""
    expected = expected_of(name)
    others = random_prompts(40, 3, vocab=128)
    prompts = [others[0], expected["prompt"], others[1]] if row else [expected["prompt"]]
    llm = fixed(target_of(name), Spy.on(drafter_of(name, **sizing)))
    result = llm.generate(prompts, max_new_tokens=34, ignore_eos=True)[row]
    assert result.tokens == expected["tokens"][11:45].tolist()
    return result, {lengths[row] - 1: draft for lengths, draft in Spy.seen}


@pytest.mark.slow
@pytest.mark.parametrize("row", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
@pytest.mark.parametrize("name", FIXTURES)
def test_every_round_of_a_chain(name, row):
    expected, ids = expected_of(name), drafter_of(name).network.target_ids()
    result, drafts = spied(name, row, draft_tokens=5)
    assert result.stats.accepted == expected["num_accepted"].tolist()
    for index, root in enumerate(expected["anchor_pos"]):
        draft = drafts[root]
        np.testing.assert_array_equal(draft.tokens[row, 1:], expected["draft_tokens"][index])
        if draft.origin == "sampled":
            logits = draft.logits[row, :5]
            np.testing.assert_allclose(logits[:, ids], expected["draft_logits"][index], atol=1e-4, rtol=1e-4)
            assert np.isfinite(logits).sum() == 5 * len(ids)
        if "confidence" in expected:
            np.testing.assert_allclose(draft.confidences[row, 1:], expected["confidence"][index], atol=1e-4)


@pytest.mark.slow
def test_the_logits_behind_a_chosen_block(monkeypatch):
    """A z-lab draft carries no logits, so they are read on their way to its confidences."""
    seen = []

    def listen(logits):
        jax.debug.callback(lambda x: seen.append(np.array(x)), logits)
        return logits[..., 0]

    monkeypatch.setattr("jspec.methods.dflash.drafter.top_probability", listen)
    jax.clear_caches()
    spied("dflash", 1)
    np.testing.assert_allclose(np.array(seen)[:8, 1], expected_of("dflash")["draft_logits"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("row", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
@pytest.mark.parametrize("name", ["eagle1", "eagle3"])
def test_every_round_of_a_dynamic_tree(name, row):
    expected = expected_of(name)
    result, drafts = spied(name, row, draft_tokens=4, tree_nodes=13, tree_width=3)
    assert result.stats.accepted == expected["tree_num_accepted"].tolist()
    for index, root in enumerate(expected["tree_anchor_pos"]):
        np.testing.assert_array_equal(drafts[root].tokens[row], expected["tree_tokens"][index])
        np.testing.assert_array_equal(drafts[root].parents[row], expected["tree_parents"][index])


@pytest.mark.parametrize("name", ["eagle1", "dflash"])
def test_the_targets_logits(name):
    expected = expected_of(name)
    np.testing.assert_allclose(full_logits(target_of(name), expected["tokens"]), expected["target_logits"], atol=1e-4)


@pytest.mark.slow
def test_folders_need_no_method_flag_and_a_threshold_cuts_at_the_first_low_confidence():
    expected = expected_of("dspark")
    confidence, whole = expected["confidence"][0], expected["num_accepted"][0]
    kept_counts = set()
    for threshold in (0.0, *(confidence[:whole] + 1e-3), 1.0):
        llm = jspec.LLM(target_folder("dspark"), drafter_folder("dspark"), confidence_threshold=float(threshold))
        [result] = llm.generate(expected["prompt"], max_new_tokens=12, ignore_eos=True)
        kept_counts.add(kept := min(whole, np.cumprod(confidence >= threshold).sum()))
        assert result.stats.accepted[0] == kept
        assert_greedy(target_of("dspark"), expected["prompt"], result.tokens)
    assert {0, whole} <= kept_counts


@pytest.mark.slow
def test_the_mask_id_is_a_token_like_any_other():
    target, drafter, prompt = target_of("dspark"), drafter_of("dspark"), expected_of("dspark")["prompt"]
    options = {"max_new_tokens": 128, "presence_penalty": 1000, "ignore_eos": True}  # so that every id comes once
    [result] = fixed(target, drafter).generate(prompt, **options)
    assert drafter.network.config.mask_token in result.tokens[:-1]
    assert result.tokens == jspec.LLM(target).generate(prompt, **options)[0].tokens
