from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import selfcheck
from pallas_kernels.backend import REFERENCE, Backend
from pallas_kernels.block_verify import block_verify, reference, tiles
from tests.kernels.gpus import INTERPRETED
from tests.toy import DRAFT, TARGET

PALLAS = [Backend("tpu", interpret=True), INTERPRETED]
pallas = pytest.mark.parametrize("backend", PALLAS, ids=lambda backend: backend.name)
every = pytest.mark.parametrize("backend", [REFERENCE, *PALLAS], ids=lambda backend: backend.name)
rules = pytest.mark.parametrize("rule", ["block", "token"])


def verify(p, q, tokens, uniforms, *, length=None, draws=1, **static):
    """One draft, with `draws` different noises for the final token."""

    def repeat(x, dtype):
        return jnp.broadcast_to(jnp.asarray(x, dtype), (draws, *np.shape(x)))

    accepted, final = jax.jit(partial(block_verify, **static))(
        jnp.log(repeat(p, jnp.float32)),
        jnp.log(repeat(q, jnp.float32)),
        repeat(tokens, jnp.int32),
        repeat(len(tokens) if length is None else length, jnp.int32),
        repeat(uniforms, jnp.float32),
        jax.random.gumbel(jax.random.key(0), (draws, len(p[0]))),
    )
    return int(accepted[0]), np.bincount(final, minlength=len(p[0])) / draws


def verify_toy(tokens, uniforms, **options):
    return verify(TARGET[[0, *tokens]], DRAFT[[0, *tokens]], tokens, uniforms, **options)


@pallas
@rules
@pytest.mark.parametrize(("rows", "nodes", "vocab"), [(12, 4, 33_001), (9, 9, 50), (3, 3, 262_144)])
def test_equals_the_definition(backend, rule, rows, nodes, vocab):
    inputs = selfcheck.verification_inputs(rows=rows, nodes=nodes, vocab=vocab)
    inputs["target_logits"][0, :, : vocab * 2 // 3] = -np.inf  # whole tiles filtered out
    actual, expected = (jax.jit(partial(block_verify, rule=rule, backend=b))(**inputs) for b in (backend, REFERENCE))
    np.testing.assert_array_equal(actual, expected)
    assert expected[0].min() < expected[0].max()


@pytest.mark.parametrize(
    ("rule", "tokens", "uniforms", "accepted", "law"),
    [
        ("block", (2, 0), (0.2, 0.5), 1, (0, 1, 0)),
        ("token", (2, 0), (0.2, 0.5), 1, (0, 5 / 6, 1 / 6)),
        ("block", (2, 0), (0.9, 0.9), 0, (2 / 3, 1 / 3, 0)),
        ("block", (2, 1), (0.9, 0.9), 2, (0.2, 0.2, 0.6)),
        ("token", (2, 1), (0.9, 0.9), 0, (2 / 3, 1 / 3, 0)),
    ],
)
def test_worked_examples(rule, tokens, uniforms, accepted, law):
    count, frequencies = verify_toy(tokens, uniforms, rule=rule, draws=40_000)
    assert count == accepted
    np.testing.assert_allclose(frequencies, law, atol=0.01)
    np.testing.assert_array_equal(frequencies == 0, np.array(law) == 0)


@every
@pytest.mark.parametrize(
    ("uniforms", "accepted"),
    [
        ((2 / 7 - 1e-4, 0.0, 3 / 14 + 1e-4), 1),
        ((2 / 7 + 1e-4, 0.0, 3 / 14 + 1e-4), 0),
        ((0.99, 0.99, 3 / 14 - 1e-4), 3),
    ],
)
def test_block_thresholds_are_two_sevenths_zero_and_three_fourteenths(backend, uniforms, accepted):
    assert verify_toy((2, 0, 0), uniforms, backend=backend)[0] == accepted


@every
@rules
@pytest.mark.smoke
def test_edges(backend, rule):
    check = partial(verify, rule=rule, backend=backend, draws=16)
    p, q = [0.0, 0.5, 0.5], [0.5, 0.5, 0.0]
    accepted, law = check([p, p], [q, q], [0], [0.0])
    assert (accepted, law[2]) == (0, 1), "a uniform of 0 must not accept a token of probability 0"
    accepted, law = check([p] * 3, [p] * 3, [1, 2], [0.999, 0.999])
    assert (accepted, law[0]) == (2, 0), "a draft equal to the target is accepted whole"
    for impossible in (q, [np.nan] * 3):
        accepted, law = check([p, p], [impossible] * 2, [2], [0.0])
        assert (accepted, law[0]) == (0, 0)
        assert min(law[1:]) > 0, "a draft that q could not produce is no draft: the final token comes from p"


def test_an_empty_residual_falls_back_to_the_target():
    logits = jnp.log(jnp.array([[[0.0, 0.0, 1.0]]]))
    mass, draw = reference.residuals(logits, logits, jnp.zeros((1, 1)), jnp.zeros((1, 1)), jnp.ones((1, 3)))
    assert (mass.item(), draw.item()) == (0, 2)


@pallas
def test_the_first_use_comparison_passes_a_kernel_and_catches_a_broken_one(backend, monkeypatch):
    compare = partial(
        selfcheck.compare, "block_verify", backend, jax.devices()[0], selfcheck.Shape(9, 3, 64, "float32")
    )
    compare()
    monkeypatch.setattr(tiles, "race", lambda target, draft, *rest: reference.race(draft, target, *rest))
    with pytest.raises(AssertionError, match="differs"):
        compare()
