"""Real decoding of a ragged batch, opened up round by round."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.models.block import Block
from tests.helpers import Spy, assert_greedy
from tests.scheduling import fixed


@jax.jit(static_argnames="layers")
def _features(target, tokens, layers):
    return target(tokens[None], Block.causal(jnp.zeros(1, jnp.int32), len(tokens)), feature_layers=layers).features[0]


def features_of(target, tokens, layers):
    """From a pass without a cache."""
    return np.float64(_features(target, np.pad(tokens, (0, 64 - len(tokens))), layers))[: len(tokens)]


def as_observed(features):
    """Checks that the drafter was given these, and returns them as they were rounded then."""
    observed = np.float64(Spy.features)
    nearest = observed[[np.nanargmin(np.abs(observed - x).sum(1)) for x in features]]
    np.testing.assert_allclose(nearest, features, atol=1e-4, rtol=1e-4)
    return nearest


def rounds(target, drafter, prompts, new_tokens=12, **options):
    """For each row of each round: the text through the root, the features before it, and the row's draft.

    The first row is greedy, and must equal plain decoding.
    """
    llm = fixed(target, Spy.on(drafter))
    results = llm.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True, **options)
    assert_greedy(target, prompts[0], results[0].tokens)
    found = []
    for row, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        text = [*prompt, *result.tokens]
        features = as_observed(features_of(target, text[:-1], drafter.feature_layers))
        drafts = {x[row]: y for x, y in Spy.seen}
        lengths = [length for length in drafts if len(prompt) < length < len(text)]
        assert len(lengths) == len(result.stats.accepted)
        found += [
            (text[:n], features[: n - 1], jax.tree.map(lambda x, r=row: x[r : r + 1], drafts[n])) for n in lengths
        ]
    return found
