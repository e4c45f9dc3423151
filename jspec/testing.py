"""Checks that a drafter leaves the output as it is. Meant for small targets: it decodes thousands of rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import chi2

from jspec.checkpoints.placing import place
from jspec.decoding.context import Context
from jspec.decoding.decode import decode, decode_and_report
from jspec.decoding.drafter import Drafter
from jspec.decoding.ladder import Ladder, is_elastic
from jspec.decoding.sampling import Sampling
from jspec.decoding.scheduler import Scheduler
from jspec.models.block import Block
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise
from jspec.parallel.mesh import make_mesh

__all__ = ["Report", "check_lossless", "tiny_model"]

FALSE_ALARMS = 1e-6  # how often a lossless drafter fails the test of its law
SMALLEST_CELL = 10  # expected samples; rarer outcomes are pooled, for the chi-square law to hold


class Report(NamedTuple):
    """Lossless is not the same as useful: a drafter that is always wrong passes, with one token per round."""

    greedy_tokens_per_round: float
    sampled_tokens_per_round: float
    p_value: float


def tiny_model(
    seed: int = 0, *, vocab: int = 16, layers: int = 2, window: int | None = None, experts: int = 0
) -> Transformer:
    """A random float32 target that compiles in a second or two."""
    routing = {"experts": experts, "experts_per_token": min(2, experts)}
    layer = LayerConfig(width=32, heads=4, kv_heads=2, head_dim=8, mlp_width=64, **routing)  # type: ignore[arg-type]
    config = TransformerConfig(layer=layer, vocab=vocab, max_positions=256, windows=(window,) * layers)
    placement = place(layer, jnp.float32, make_mesh(), "auto")
    return initialise(Transformer(config, jnp.float32, placement), jax.random.key(seed))


def check_lossless(
    drafter: Drafter,
    target: Transformer | None = None,
    *,
    prompt: Sequence[int] = (1, 2, 0, 1, 2),
    sampling: Sampling | None = None,
    verify: str = "auto",
    samples: int = 20_000,
    scheduled: bool = True,
) -> Report:
    """Raises AssertionError unless greedy output equals plain decoding and sampled output follows the target's law.

    The law is that of the first token and the three after it, jointly, because many biased rules get one token right.
    `sampling` is temperature 1 among the best three tokens by default, and `target` is `tiny_model()`.
    With `scheduled`, the law must also hold when only the most confident nodes are verified.
    """
    target = tiny_model() if target is None else target
    sampling = sampling or Sampling(temperature=1.0, top_k=3)

    tokens, lengths = np.tile(prompt, (3, 1)), np.array([len(prompt), -(-len(prompt) // 2), 1])
    arguments = tokens, lengths, jax.random.key(0), sampling.replace(temperature=0.0)
    drafted, plain = (decode(target, x, *arguments, max_new_tokens=24, verify=verify) for x in (drafter, None))
    if not np.array_equal(drafted.tokens, plain.tokens):
        raise AssertionError(f"greedy output is\n{drafted.tokens}\nbut plain decoding gives\n{plain.tokens}")

    rows = min(samples, 2000)
    tokens, lengths = np.tile(prompt, (rows, 1)), np.full(rows, len(prompt))
    runs = [
        decode(target, drafter, tokens, lengths, jax.random.key(seed), sampling, max_new_tokens=4, verify=verify)
        for seed in range(-(-samples // rows))
    ]
    law = next_token_law(target, prompt, sampling, 4)
    p_value = check_law(np.concatenate([run.tokens for run in runs]), law)
    if scheduled and drafter.draft_tokens and verify != "none":
        shards = target.placement.row_shards
        each = max(2, -(-rows // shards))
        ladder = Ladder(each, (each, each + each * drafter.draft_tokens // 2), is_elastic(target.placement))
        scheduler = Scheduler.indifferent(ladder, drafter.draft_steps).pin(drafter.draft_steps, 1)
        prompts = np.tile(prompt, (each * shards, 1)), np.full(each * shards, len(prompt))
        run = partial(decode_and_report, target, drafter, *prompts, scheduler=scheduler)
        cut = [run(jax.random.key(len(runs) + seed), sampling, 4, (), verify)[0].tokens for seed in range(len(runs))]
        p_value = min(p_value, check_law(np.concatenate(cut), law))
    greedy, sampled = (
        1 + sum(int(run.accepted.sum()) for run in some) / max(1, sum(int(run.rounds.sum()) for run in some))
        for some in ([drafted], runs)
    )
    return Report(greedy, sampled, p_value)


Law = Callable[[tuple[int, ...]], np.ndarray]


def next_token_law(target: Transformer, prompt: Sequence[int], sampling: Sampling, longest: int) -> Law:
    """The target's distribution after the prompt and some more tokens, from a pass without a cache."""

    @jax.jit
    def law(target: Transformer, tokens: jax.Array, length: jax.Array) -> jax.Array:
        hidden = target(tokens, Block.causal(jnp.zeros(1, jnp.int32), tokens.shape[1])).hidden
        unused = jnp.zeros((1, 2), jnp.uint32), jnp.ones(1, bool)
        context = Context(tokens, length, jnp.array([len(prompt)]), sampling.per_row(1), *unused)
        return jax.nn.softmax(context.process(target.logits(hidden[:, length - 1])))[0, 0]

    def after(more: tuple[int, ...]) -> np.ndarray:
        tokens = np.array([[*prompt, *more, *[0] * (longest - len(more))]])
        return np.asarray(law(target, tokens, np.array([len(prompt) + len(more)])), np.float64)

    return after


def check_law(samples: np.ndarray, law: Law) -> float:
    """A chi-square test of whole sequences against their exactly enumerated law. Returns its p-value."""
    counts = Counter(tuple(row[:end]) for row in samples.tolist() for end in range(len(row) + 1))
    cells: list[tuple[float, float]] = []  # observed and expected

    def visit(prefix: tuple[int, ...], expected: float) -> None:
        if len(prefix) == samples.shape[1]:
            cells.append((counts[prefix], expected))
            return
        shares = expected * law(prefix)
        for token in np.flatnonzero(shares == 0).tolist():
            if counts[(*prefix, token)]:
                raise AssertionError(f"sampled {(*prefix, token)}, to which the target gives probability 0")
        common = np.flatnonzero(shares >= SMALLEST_CELL).tolist()
        for token in common:
            visit((*prefix, token), shares[token])
        cells.append((counts[prefix] - sum(counts[(*prefix, t)] for t in common), shares[shares < SMALLEST_CELL].sum()))

    visit((), len(samples))
    table = np.array(cells)
    rare = table[:, 1] < SMALLEST_CELL
    observed, expected = np.vstack([table[~rare], table[rare].sum(0)]).T
    statistic = ((observed - expected) ** 2 / np.maximum(expected, SMALLEST_CELL)).sum()
    p_value = float(chi2.sf(statistic, max(1, int((~rare).sum()))))
    if not p_value > FALSE_ALARMS:
        distance = np.abs(observed - expected).sum() / 2 / len(samples)
        raise AssertionError(f"the samples are biased: total variation {distance:.3f}, p-value {p_value:.1e}")
    return p_value


def total_variation(p: np.ndarray, q: np.ndarray) -> float:
    return float(np.abs(p - q).sum() / 2)
