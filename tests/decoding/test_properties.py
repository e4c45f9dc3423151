"""Random batches, trees, limits and stop tokens, against plain decoding of each prompt alone."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jspec
from jspec import Draft, Drafter
from tests.helpers import random_model
from tests.scheduling import fixed, priced

VOCAB, NODES, DEPTH, ROWS = 4, 12, 4, 8  # so few tokens that a random tree is often right


class RandomTrees(Drafter):
    """Any shape, with equal siblings, gaps, and confidences that mean nothing. It has more nodes than it declares."""

    def propose(self, target, memory, context, depth):
        key = jax.random.fold_in(jax.random.key(0), context.lengths.sum())
        tokens, parents, valid, confidences = jax.random.uniform(key, (4, len(context.lengths), NODES - 1))
        tokens, parents = ((x * n).astype(int) for x, n in ((tokens, VOCAB), (parents, jnp.arange(1, NODES))))
        tree = Draft.tree(context.root, tokens, parents, depth=NODES, valid=valid < 0.9, confidences=confidences)
        tree = tree.keep(tree.depths() <= DEPTH)
        return tree.replace(depth=DEPTH, parents=jnp.where(tree.valid, tree.parents, 0).at[:, 0].set(-1)), memory


@functools.cache
def target():
    return random_model(vocab_size=VOCAB, model_type="mistral", sliding_window=24)


@pytest.fixture(scope="module")
def plain():
    return jspec.LLM(target(), batch_size=1)


token = st.integers(0, VOCAB - 1)
row = st.fixed_dictionaries(
    {
        "prompt": st.lists(token, min_size=1, max_size=70),
        "max_new_tokens": st.integers(0, 30),
        "temperature": st.sampled_from([0, 0.5, 1.5]),
        "top_k": st.integers(0, VOCAB),
        "frequency_penalty": st.sampled_from([0, 0.4]),
        "seed": st.integers(0, 2**64 - 1),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("scheduled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nothing_differs_from_plain_decoding(scheduled, plain):
    drafter = RandomTrees(draft_tokens=DEPTH)
    llm = (jspec.LLM if scheduled else fixed)(target(), drafter, batch_size=ROWS)
    llm.warm_up([[0]] * ROWS)  # or the program of one row would serve while this one compiles
    accepted = []

    # A scheduled pass has few places, so deep nodes get one mostly while some of the rows are empty.
    @settings(derandomize=True, deadline=None, max_examples=100, database=None)
    @given(st.lists(row, min_size=2, max_size=12), st.lists(token, max_size=1), st.sampled_from([0, 0.03, 0.1]))
    def check(rows, stops, price):
        options = {name: [row[name] for row in rows] for name in rows[0]}
        prompts, options["stop_token_ids"] = options.pop("prompt"), stops
        results = (priced(llm, token=price) if scheduled else llm).generate(prompts, **options)
        expected = plain.generate(prompts, **options)
        assert [(r.tokens, r.finish_reason) for r in results] == [(r.tokens, r.finish_reason) for r in expected]
        accepted.extend(count for result in results for count in result.stats.accepted)

    check()
    assert {0, 1, 2, 3} <= set(accepted)
