from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec import Sampling
from jspec.decoding.context import Context
from jspec.decoding.sampling import warp

VOCAB, PROMPT, OUTPUT, PATH = 50, [1, 2, 2], [2, 3, 3], [3, 4, -1]


@jax.jit
def process(logits, sampling):
    tokens, one = jnp.array([PROMPT + OUTPUT + [7, 8]]), jnp.ones(1, int)
    context = Context(tokens, 6 * one, 3 * one, sampling.per_row(1), jnp.zeros((1, 2), jnp.uint32), one > 0)
    return jax.nn.softmax(context.process(logits[None, None], jnp.array([[PATH]])))[0, 0]


def by_sorting(x, s):
    counts = np.bincount(OUTPUT + PATH[:2], minlength=VOCAB)
    seen = (counts > 0) | np.isin(np.arange(VOCAB), PROMPT)
    x = np.where(seen, np.where(x > 0, x / s.repetition_penalty, x * s.repetition_penalty), x)
    x = (x - s.frequency_penalty * counts - s.presence_penalty * (counts > 0)) / s.temperature
    p = np.exp(x - x.max())
    if 0 < s.top_k < VOCAB:
        p[p < np.sort(p)[-s.top_k]] = 0
    descending = np.sort(p)[::-1]
    if s.top_p < 1:
        p[p < descending[np.argmax(np.cumsum(descending) >= s.top_p * p.sum())]] = 0
    p[p < s.min_p] = 0
    return p / p.sum()


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    ties=st.booleans(),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([1e-30, 0.3, 1.0, 2.0]),
        top_k=st.integers(0, VOCAB + 5),
        top_p=st.sampled_from([1e-6, 0.31, 0.9, 1.0]),
        min_p=st.sampled_from([0.0, 0.1, 1.0]),
        repetition_penalty=st.sampled_from([0.5, 1.0, 2.0]),
        presence_penalty=st.sampled_from([0.0, 0.5]),
        frequency_penalty=st.sampled_from([-0.25, 0.0, 1.0]),
    ),
)
def test_processing_equals_the_textbook_version(seed, ties, sampling):
    logits = 2 * np.random.default_rng(seed).standard_normal(VOCAB, np.float32)
    logits = logits.round() if ties else logits
    np.testing.assert_allclose(process(logits, sampling), by_sorting(logits.astype(float), sampling), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("branch", [True, False])
def test_the_filters_neither_sort_nor_scatter_and_branch_only_if_allowed(branch):
    arguments = np.zeros((2, 4, 99_999), np.float32), Sampling(1.0, 5, 0.9).per_row(2)
    text = jax.jit(partial(warp, branch=branch)).lower(*arguments).compile().as_text()
    assert (" conditional(" in text) == branch
    assert 0 < text.count(" while(") == text.count("known_trip_count")
    assert not [name for name in (" sort(", " scatter(", "TopK") if name in text]
