"""What a stage of K-Forcing says about its student."""

import jax.numpy as jnp
import numpy as np
import pytest

from jspec import Draft, Drafter
from jspec.methods.kforcing import distance
from tests.toy import TARGET, markov_model


class Fixed(Drafter):
    """Writes 1, 2, 2 after any text."""

    tape_temperature = 1.0

    def propose(self, target, memory, context, depth):
        tokens = jnp.tile(jnp.array([1, 2, 2]), (len(context.lengths), 1))
        return Draft.chain(context.root, tokens).replace(origin="taped"), memory


@pytest.mark.slow
def test_the_verdict_has_the_models_loss_at_each_slot_and_both_writers_distinct_pairs(monkeypatch):
    monkeypatch.setattr(distance, "NEW_TOKENS", 6)
    prompts = [[0], [1, 0]] * 32
    figures = distance.measure(markov_model(TARGET), Fixed(draft_tokens=3), prompts, 1.0, [])

    losses = -np.log(TARGET)
    assert figures["loss_by_slot"][1:] == pytest.approx([losses[1, 2], losses[2, 2]], abs=1e-4)
    # The first slot follows the model's own text, which a window cuts after 0, 0, 1, 2, 3, 3, 4 and 5 tokens.
    last_token = np.mean([np.linalg.matrix_power(TARGET, cut)[0] for cut in (0, 0, 1, 2, 3, 3, 4, 5)], axis=0)
    assert figures["loss_by_slot"][0] == pytest.approx(last_token @ losses[:, 1], abs=0.06)
    pairs = 5 * len(prompts)
    assert (figures["student_distinct_pairs"], figures["teacher_distinct_pairs"]) == (3 / pairs, 9 / pairs)

    verdict = distance.verdict(figures | {"acceptance_by_position": [0.5, 0.2, 0.1]})
    assert "0.9% of its pairs are distinct, against 2.8%" in verdict
    assert f"{losses[1, 2]:.2f}, {losses[2, 2]:.2f} nats" in verdict
