"""Decoding as one pure function of arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.arguments import check_range, is_known
from jspec.decoding.context import Context
from jspec.decoding.drafter import Drafter
from jspec.decoding.loop import run
from jspec.decoding.needs import GREEDY, Needs
from jspec.decoding.prefill import prefill, spare_slots
from jspec.decoding.sampling import Sampling
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.state import LoopState, Prompts
from jspec.decoding.unverified import as_verified_by, check_alone
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from pallas_kernels.backend import round_up


class Decoded(struct.PyTreeNode):
    """Row r generated `tokens[r, :lengths[r]]`, and accepted `accepted[r, :rounds[r]]` draft tokens in its rounds.

    A pure function cannot raise, so a row whose target produced NaN ends there with `failed` set.
    """

    tokens: Int[Array, "rows max_new_tokens"]
    lengths: Int[Array, " rows"]
    logprobs: Float[Array, "rows max_new_tokens"]
    accepted: Int[Array, "rows max_new_tokens"]
    rounds: Int[Array, " rows"]
    stopped: Bool[Array, " rows"]
    failed: Bool[Array, " rows"]


def decode(
    target: Transformer,
    drafter: Drafter | None,
    tokens: Int[ArrayLike, "rows width"],
    lengths: Int[ArrayLike, " rows"],
    key: jax.Array,
    sampling: Sampling | None = None,
    *,
    max_new_tokens: int,
    stop_token_ids: Int[ArrayLike, " stops"] | tuple[int, ...] | list[int] = (),
    verify: str = "auto",
) -> Decoded:
    """Continues the prompts `tokens[r, :lengths[r]]`, each at least one token long. Callable inside `jax.jit`.

    Each row draws its own stream from `key`. `verify="auto"` gives sampled chains block verification; with
    `"coupled"`, the key gives the same tokens with any drafter or none. Only `stop_token_ids` stop a row early.
    `"none"` runs a K-Forcing student alone, which is lossy, and leaves `logprobs` at zero.
    """
    tokens, lengths = jnp.asarray(tokens, jnp.int32), jnp.asarray(lengths, jnp.int32)
    if tokens.ndim != 2 or 0 in tokens.shape or lengths.shape != tokens.shape[:1]:
        raise ValueError(f"tokens must be [rows, width] and lengths [rows], not {tokens.shape} and {lengths.shape}")
    check_range("lengths", lengths, 1, min(tokens.shape[1], target.config.max_positions))
    if is_known(tokens) and is_known(lengths):
        in_prompt = np.arange(tokens.shape[1]) < np.asarray(lengths)[:, None]
        check_range("tokens", np.asarray(tokens)[in_prompt], 0, target.config.vocab - 1)
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens is {max_new_tokens}: it must be 0 or more")
    drafter = Drafter() if drafter is None else drafter
    target = as_verified_by(verify, target, drafter)
    if verify == "none" and sampling is not None:
        check_alone({name: x for name, x in vars(sampling).items() if not isinstance(x, jax.core.Tracer)}, drafter)
    if sampling is not None or target.placement.branching:  # where one program serves both at no cost
        sampling = (sampling or Sampling()).per_row(len(tokens))
    stops = jnp.asarray(stop_token_ids, jnp.int32).reshape(-1)
    return decode_and_report(target, drafter, tokens, lengths, key, sampling, max_new_tokens, stops, verify)[0]


@partial(jax.jit, static_argnames=("max_new_tokens", "verifier", "report"))
def decode_and_report(
    target: Transformer,
    drafter: Drafter,
    tokens: Array,
    lengths: Array,
    key: Array,
    sampling: Sampling | None,
    max_new_tokens: int,
    stops: Any,
    verifier: str,
    report: Callable[[Any], Any] | None = None,
    scheduler: Scheduler | None = None,
) -> tuple[Decoded, Any]:
    """`decode` after its checks. Also returns the arrays, by row, that `report` takes from the drafter's memory."""
    (rows, width), stops = tokens.shape, jnp.asarray(stops, jnp.int32)
    lengths = lengths.clip(1, width)
    context = Context(
        tokens=jnp.pad(tokens, ((0, 0), (0, max_new_tokens + spare_slots(target, drafter)))),
        lengths=lengths,
        prompt_lengths=lengths,
        sampling=(sampling or Sampling()).per_row(rows),
        keys=jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32))(jnp.arange(rows)),
        coupled=jnp.full(rows, verifier == "coupled"),
        needs=GREEDY if sampling is None else Needs(rejection=verifier != "coupled"),
    )
    max_lengths = jnp.minimum(lengths + max_new_tokens, target.config.max_positions)
    prompts = Prompts(context, max_lengths, jnp.broadcast_to(stops, (rows, len(stops))))

    def on_device(target: Transformer, drafter: Drafter, prompts: Prompts, scheduler: Any) -> tuple[Decoded, Any]:
        state = prefill(target, drafter, LoopState.empty(target, drafter, prompts, max(1, max_new_tokens)), width)
        state, _ = run(target, drafter, state, verifier, max_new_tokens, scheduler=scheduler)
        context, record = state.context, state.record
        is_new = jnp.arange(max_new_tokens) < record.tokens[:, None]
        decoded = Decoded(
            tokens=jnp.where(is_new, context.read(context.prompt_lengths, max_new_tokens), 0),
            lengths=record.tokens,
            logprobs=record.logprobs[:, :max_new_tokens],
            accepted=record.accepted[:, :max_new_tokens],
            rounds=record.rounds,
            stopped=record.stopped,
            failed=record.target_nan,
        )
        return decoded, report and report(state.memory)

    by_row = target.placement.spec(("rows",))
    sharded = on_devices(on_device, (target, drafter), (by_row, PartitionSpec()), by_row)
    # Copies of the first rows fill up the last shard.
    filled = jnp.arange(round_up(rows, target.placement.row_shards)) % rows
    prompts = jax.tree.map(lambda x: x[filled], prompts)
    return jax.tree.map(lambda x: x[:rows], sharded(prompts, scheduler))
