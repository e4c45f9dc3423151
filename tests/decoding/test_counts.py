"""Penalties read counts that the state keeps, and no round reads a row's whole text for them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import Drafter, Sampling
from jspec.benchmark.hlo import Program
from jspec.decoding.context import Context
from jspec.decoding.needs import GREEDY, Needs
from jspec.decoding.state import LoopState, Prompts
from jspec.engine.compiler import compiler_options
from jspec.engine.zeros import zeros_by_row
from jspec.methods.vanilla import Vanilla
from jspec.parallel import traits
from jspec.parallel.mesh import Placement, make_mesh
from tests.compiling import lower_program
from tests.helpers import Constant, full_logits, perturbed, random_model, random_prompts
from tests.scheduling import fixed

PENALTIES = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.5}
VOCAB = 32


def state_of(needs):
    """The first row has generated 2 and 3 before, as one that was preempted has. 9 is no part of either text."""
    tokens = np.array([[1, 2, 2, 3, 9, 9, 9, 9], [4, 4, 9, 9, 9, 9, 9, 9]], np.int32)
    keys = np.zeros((2, 2), np.uint32)
    sampling = Sampling(**PENALTIES).per_row(2)
    context = Context(tokens, np.int32([4, 2]), np.int32([2, 2]), sampling, keys, np.zeros(2, bool), needs=needs)
    prompts = Prompts(context, np.int32([8, 8]), np.int32([[7], [7]]))
    return jax.jit(LoopState.empty, static_argnums=3)(random_model(), Drafter(), prompts, 4)


def test_a_commit_counts_only_the_tokens_that_it_keeps():
    tokens = np.int32([[3, 3, 5], [6, 7, 8]])  # the first row takes two, and the second stops at 7
    state = jax.jit(LoopState.commit)(state_of(Needs()), tokens, np.zeros((2, 3)), np.int32([2, 3]))
    counts = state.context.counts
    assert [np.flatnonzero(row).tolist() for row in counts.in_prompt] == [[1, 2], [4]]
    assert [np.repeat(np.arange(VOCAB), row).tolist() for row in counts.generated] == [[2, 3, 3, 3], [6, 7]]


def test_a_program_without_penalties_holds_no_counts():
    assert state_of(GREEDY).context.counts is None


@pytest.mark.parametrize("vocab", [3, VOCAB, 40])
def test_picked_rows_and_a_drafters_own_vocabulary_are_penalised_as_by_their_text(vocab):
    logits = np.random.default_rng(0).standard_normal((3, 2, vocab), np.float32)
    paths = np.broadcast_to(np.int32([[-1, -1], [2, 0]]), (3, 2, 2))

    @jax.jit
    def processed(context):
        picked = context.map_rows(lambda x: x[::-1]).map_rows(lambda x: x[np.array([0, 1, 1])])
        return picked.process(logits, paths)

    context = state_of(Needs(sampling=False)).context
    kept = processed(context.replace(tokens=0 * context.tokens))
    np.testing.assert_array_equal(kept, processed(context.replace(counts=None)))
    assert (kept != logits).any()


def test_an_accelerator_is_sent_no_zeros_for_a_new_state(monkeypatch):
    monkeypatch.setattr(Placement, "traits", traits.GPU)
    shapes = {"counts": jax.ShapeDtypeStruct((4, VOCAB), jnp.int32), "empty": jax.ShapeDtypeStruct((4, 0), bool)}
    placement = Placement(make_mesh({"data": 2}))
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        zeros = zeros_by_row(shapes, placement)
    assert [x.addressable_shards[0].data.shape for x in zeros.values()] == [(2, VOCAB), (2, 0)]
    assert not np.any(zeros["counts"])


def assert_penalised_greedy(model, prompt, tokens):
    """The oracle counts the text afresh at each position."""
    text = np.array([*prompt, *tokens])
    logits = np.array(full_logits(model, np.pad(text, (0, 256 - len(text)))))
    for step, token in enumerate(tokens):
        scores = logits[len(prompt) + step - 1]
        generated = np.bincount(tokens[:step], minlength=VOCAB)
        seen = np.isin(np.arange(VOCAB), text[: len(prompt) + step])
        scores[seen] /= PENALTIES["repetition_penalty"] ** np.sign(scores[seen])
        scores -= PENALTIES["frequency_penalty"] * generated + PENALTIES["presence_penalty"] * (generated > 0)
        assert token == scores.argmax(), step


@pytest.mark.slow
def test_counts_last_from_step_to_step_and_come_back_after_preemption_and_a_cached_prefix():
    target = random_model()
    llm = fixed(target, Vanilla(perturbed(target), draft_tokens=2), cache_tokens=192)
    prompts = random_prompts(70, 20, 3, 14)
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=110, **PENALTIES), strict=True):
        assert_penalised_greedy(target, prompt, result.tokens)
    assert llm.usage.prefilled > 70 + 20 + 3 + 14

    for _ in range(2):
        [result] = llm.generate(prompts[0], max_new_tokens=20, **PENALTIES)
        assert_penalised_greedy(target, prompts[0], result.tokens)
    assert result.stats.cached_tokens >= 64


def is_behind_a_branch(frame):
    if frame.caller is None:
        return False
    caller, outer = frame.caller
    return caller.opcode == "conditional" or is_behind_a_branch(outer)


@pytest.mark.slow
@pytest.mark.parametrize("samples", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_cpus_round_scatters_only_new_tokens_and_reads_the_counts_only_for_a_penalty(samples):
    """A drafter that `samples` reads the counts too."""
    rows, vocab = 3, 1009
    target = random_model(vocab_size=vocab)
    drafter = Vanilla(target, draft_tokens=2) if samples else Constant()
    lowered = lower_program("rounds", target, drafter, rows, 256, scheduled=True)
    scatter = rf"\}}\) : \(tensor<[\dx]+x{vocab}xi32>, tensor<\w+>, tensor<[\dx]*?(\d+)xi32>\)"
    tokens_scattered = [int(count) for count in re.findall(scatter, lowered.as_text())]
    assert 0 < max(tokens_scattered) <= drafter.nodes

    text = lowered.compile(compiler_options(lowered, target.placement)).as_text()
    assert not re.search(rf"= (s32|pred)\[{rows},{vocab}\]\S* copy\(", text)
    moves = [
        frame
        for instruction, frame, _ in Program(text).round(fused=True)
        if instruction.opcode in ("copy", "gather", "dynamic-slice")
        and re.match(rf"(s32|pred)\[[\d,]+,{vocab}\]", instruction.shape)
    ]
    assert moves
    assert all(map(is_behind_a_branch, moves))
