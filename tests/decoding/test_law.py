"""Sampled output follows the target's exact joint law, and rules that look right but are not get caught."""

import jax
import numpy as np
import pytest

from jspec import Sampling, decode
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.testing import check_law, check_lossless, tiny_model
from tests.helpers import Constant, perturbed
from tests.toy import DRAFT, TARGET, markov_law, markov_model

SAMPLES = 60_000
P, Q = np.tile([0.5, 0.3, 0.15, 0.05], (4, 1)), np.tile([0.1, 0.2, 0.3, 0.4], (4, 1))


def sample(table, drafter, verify="auto", sampling=None, tokens=4):
    prompts, lengths = np.zeros((SAMPLES // 6, 1), int), np.ones(SAMPLES // 6, int)
    sampling, target = sampling or Sampling(temperature=1.0), markov_model(table)
    runs = [
        decode(target, drafter, prompts, lengths, jax.random.key(seed), sampling, max_new_tokens=tokens, verify=verify)
        for seed in range(6)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verify", "depth", "accepted"),
    [("token", 2, 1.07), ("auto", 2, 1.13), ("token", 3, 1.272), ("block", 3, 1.413), ("coupled", 2, 439 / 442)],
)
def test_each_verifier_is_lossless_and_accepts_what_theory_says(verify, depth, accepted):
    out = sample(TARGET, Vanilla(markov_model(DRAFT), draft_tokens=depth), verify)
    check_law(out.tokens, markov_law(TARGET))
    assert out.accepted[out.tokens[:, 0] == 0, 0].mean() == pytest.approx(accepted, abs=0.03)


@pytest.mark.slow
def test_a_constant_draft_appears_as_often_as_the_target_wants():
    out = sample(P, Constant(3), "block")
    check_law(out.tokens, markov_law(P))
    assert (out.accepted[:, 0] > 0).mean() == pytest.approx(0.05, abs=0.005)


@pytest.mark.slow
@pytest.mark.smoke
def test_rows_of_one_batch_each_follow_their_own_settings():
    kind = np.arange(SAMPLES // 6) % 4
    sampling = Sampling(temperature=np.array([0, 0.7, 1.3, 1])[kind], top_k=np.where(kind == 3, 2, 0))
    tokens = sample(P, Vanilla(markov_model(Q), draft_tokens=2), sampling=sampling).tokens
    assert (tokens[0::4] == 0).all()
    for row, temperature in ((1, 0.7), (2, 1.3)):
        tempered = P ** (1 / temperature)
        check_law(tokens[row::4], markov_law(tempered / tempered.sum(1, keepdims=True)))
    check_law(tokens[3::4], lambda _: np.array([0.625, 0.375, 0, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_the_law_holds_on_a_transformer_with_filters_and_penalties(drafter):
    target = tiny_model()
    sampling = Sampling(temperature=0.8, top_k=5, top_p=0.85, repetition_penalty=1.3, frequency_penalty=0.2)
    drafter = NGram() if drafter == "ngram" else Vanilla(perturbed(target, 0.3))
    report = check_lossless(drafter, target, sampling=sampling, samples=10_000, prompt=[*range(16), 3], scheduled=False)
    assert report.sampled_tokens_per_round > 1.02


RANDOM = np.random.default_rng(0)


def draw(weights):
    return (np.cumsum(weights, -1) > RANDOM.random((len(weights), 1)) * weights.sum(-1, keepdims=True)).argmax(-1)


def chain_round(root, rule, flaw):
    """Two drafts on the toy model, written out from the papers, with one mistake."""
    row = np.arange(len(root))
    pick = (lambda q: q.argmax(-1)) if flaw == "argmax draft, soft q" else draw
    first = pick(DRAFT[root])
    path = np.stack([root, first, pick(DRAFT[first])], 1)
    p, q = TARGET[path], DRAFT[path] * np.array([1, 1, 0])[:, None]
    own_p, own_q = (np.take_along_axis(x[:, :2], path[:, 1:, None], 2)[..., 0] for x in (p, q))
    real = np.cumprod(own_q >= (0.25 if flaw == "unlikely drafts dropped" else 0), 1)
    q[:, :2] *= real[..., None]
    eta = RANDOM.random((len(root), 1 if flaw == "one uniform for both" else 2))
    w = np.ones((len(root), 3))
    if rule == "token":
        tau = np.cumprod(real * (eta * own_q < own_p), 1).sum(1)
    else:
        for i in (1, 2):
            w[:, i] = np.minimum(1, w[:, i - 1] * own_p[:, i - 1] / own_q[:, i - 1])
        mass = np.maximum(w[..., None] * p - q, 0).sum(-1)
        passed = eta < (w if flaw == "h = w" else mass / (mass + 1 - w))[:, 1:]
        tau = np.cumprod(passed, 1).sum(1) if flaw == "stop at the first failure" else (passed * [1, 2]).max(1)
    residual = np.maximum((1 if flaw == "unscaled residual" else w[..., None]) * p - q, 0)[row, tau]
    if flaw == "final token from p":
        residual = p[row, tau]
    if flaw == "accepted draft discarded":
        residual, tau = np.where(tau[:, None] > 0, p[:, 0], residual), 0 * tau
    emitted = np.roll(path, -1, 1)
    emitted[row, tau] = draw(residual)
    return emitted, tau + 1


def siblings_round(root, flaw):
    """Recursive rejection of two children, with one mistake."""
    row, r, s = np.arange(len(root)), TARGET[root], DRAFT[root]
    if flaw == "duplicate skipped":
        children = np.stack([draw(s), draw(s)], 1)
    else:
        noise = 0 if flaw == "top-k taken for samples" else RANDOM.gumbel(size=s.shape)
        children = np.argsort(-np.log(s) - noise, 1)[:, :2]
    if flaw == "tried in order of q":
        children = np.take_along_axis(children, np.argsort(-np.take_along_axis(s, children, 1), 1), 1)
    token = np.full(len(root), -1)
    for i, child in enumerate(children.T):
        tried = (token < 0) & ((i == 0) | (child != children[:, 0]))
        token = np.where(tried & (RANDOM.random(len(root)) * s[row, child] < r[row, child]), child, token)
        rest = np.maximum(r - s, 1e-12)
        r = np.where(tried[:, None], rest / rest.sum(1, keepdims=True), r)
        if flaw != "duplicate skipped":
            s = np.where(np.arange(3) == child[:, None], 0, s)
            s /= s.sum(1, keepdims=True)
    return np.where(token < 0, draw(r), token)[:, None], 1


def three_tokens(one_round, *arguments):
    row, tokens, length = np.arange(SAMPLES), np.zeros((SAMPLES, 10), int), np.ones(SAMPLES, int)
    for _ in range(3):
        emitted, count = one_round(tokens[row, length - 1], *arguments)
        np.put_along_axis(tokens, length[:, None] + np.arange(emitted.shape[1]), emitted, 1)
        length += count
    return tokens[:, 1:4]


@pytest.mark.parametrize("rule", [(chain_round, "token", None), (chain_round, "block", None), (siblings_round, None)])
def test_the_written_out_rules_pass_without_their_mistakes(rule):
    assert check_law(three_tokens(*rule), markov_law(TARGET)) > 1e-6


@pytest.mark.parametrize(
    "rule",
    [
        (chain_round, "token", "final token from p"),
        (chain_round, "token", "argmax draft, soft q"),
        (chain_round, "token", "unlikely drafts dropped"),
        (chain_round, "token", "accepted draft discarded"),
        (chain_round, "token", "one uniform for both"),
        (chain_round, "block", "h = w"),
        (chain_round, "block", "stop at the first failure"),
        (chain_round, "block", "unscaled residual"),
        (siblings_round, "duplicate skipped"),
        (siblings_round, "tried in order of q"),
        (siblings_round, "top-k taken for samples"),
    ],
    ids=lambda rule: rule[-1],
)
def test_biased_rules_are_caught(rule):
    with pytest.raises(AssertionError, match="biased"):
        check_law(three_tokens(*rule), markov_law(TARGET))


class ReusesNoise(Vanilla):
    def propose(self, target, memory, context, depth):
        return super().propose(target, memory, context.replace(coupled=context.coupled | True), depth)


@pytest.mark.slow
def test_block_verification_of_drafts_that_reuse_their_noise_is_caught():
    out = sample(TARGET, ReusesNoise(markov_model(DRAFT), draft_tokens=2), "block")
    with pytest.raises(AssertionError, match="biased"):
        check_law(out.tokens, markov_law(TARGET))


class JudgesItsOwnToken(Vanilla):
    def propose(self, target, memory, context, depth):
        draft, memory = super().propose(target, memory, context, depth)
        own = jax.numpy.take_along_axis(jax.nn.softmax(draft.logits[:, :-1]), draft.tokens[:, 1:, None], 2)[..., 0]
        return draft.replace(confidences=draft.confidences.at[:, 1:].set(own)), memory


@pytest.mark.slow
def test_a_confidence_that_looks_at_its_own_token_is_caught():
    drafter, settings = JudgesItsOwnToken(markov_model(DRAFT), draft_tokens=1), {"prompt": (0, 1), "samples": 10_000}
    check_lossless(drafter, markov_model(TARGET), scheduled=False, **settings)
    with pytest.raises(AssertionError, match="biased"):
        check_lossless(drafter, markov_model(TARGET), **settings)
