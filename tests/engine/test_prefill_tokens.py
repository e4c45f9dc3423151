"""Two sizes of prefill through the real programs, which a CPU has only if `prefill_tokens` asks for them."""

from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.decoding.drafter import Drafter
from jspec.decoding.observing import PackedChunks, observe_packed
from jspec.decoding.prefill import pass_sizes, prefill
from jspec.decoding.scoring import scores
from jspec.decoding.state import LoopState
from jspec.engine import capacity, compiler
from jspec.engine.capacity import Capacity
from jspec.engine.device import Readiness
from jspec.engine.inputs import prompts_of
from jspec.engine.pass_memory import pass_bytes
from jspec.engine.programs import Programs, lowering_for
from jspec.engine.runner import blueprint_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Demand, DoesNotFit, Sizes
from jspec.methods.vanilla import Vanilla
from jspec.parallel import traits
from tests.compiling import QWEN3_06B, sizes_for
from tests.helpers import assert_greedy, full_logits, random_model, random_prompts
from tests.scheduling import fixed
from tests.test_lowering import for_a_tpu

LONG = {"max_position_embeddings": 1024}
SHAPES = Counter()


class Copier(Drafter):
    """Keeps each position's feature, and counts its calls of each shape in `SHAPES`."""

    def observe(self, target, memory, chunk):
        rows, width = chunk.tokens.shape
        jax.debug.callback(lambda: SHAPES.update([(rows, width)]))
        positions = chunk.start[:, None] + jnp.arange(width)
        real = jnp.arange(width) < chunk.count[:, None]
        return memory.at[jnp.arange(rows)[:, None], positions].add(jnp.where(real, chunk.features[..., 0], 0))


def test_a_cpu_has_one_size_unless_asked():
    target = random_model()
    assert pass_sizes(target) == (32, 32)
    assert pass_sizes(target, 8) == (8, 8)
    assert pass_sizes(target, 100) == (32, 100)
    assert Capacity(target, Drafter()).sizes(Demand(length=100), 1).large_pass == 0


def test_a_pass_needs_a_token_for_each_context_shard(chat_model):
    with pytest.raises(ValueError, match=r"prefill_tokens=1 .* raise it to 2 or more"):
        jspec.LLM(chat_model, mesh={"context": 2}, prefill_tokens=1)


def test_rows_pay_nothing_for_the_large_pass_and_windows_have_room_for_it():
    target = random_model(model_type="mistral", sliding_window=16)
    one, two = (Capacity(target, Drafter(), 4, 64, tokens).sizes(Demand(length=200), 4) for tokens in (None, 128))
    assert two.slots == one.slots
    assert (two.paging.pages[0] - one.paging.pages[0]) * one.paging.page == two.large_pass == 128


def test_the_large_pass_shrinks_to_the_memory_that_is_left(monkeypatch):
    target = random_model()

    def large_pass(free):
        monkeypatch.setattr(capacity, "free_bytes", lambda placement: free)
        return Capacity(target, Drafter(), 1, 256, 4096).sizes(Demand(length=100), 1).large_pass

    assert large_pass(1 << 32) == 4096
    assert large_pass(pass_bytes(target, Drafter(), 2048)) == 1024
    assert large_pass(pass_bytes(target, Drafter(), 64)) == 0


def test_a_large_pass_that_does_not_compile_is_done_without(monkeypatch, caplog):
    def refuse(self, programs, name):
        raise DoesNotFit("too large")

    monkeypatch.setattr(compiler.Compiler, "_one", refuse)
    runner = jspec.LLM(random_model(), prefill_tokens=128).runner
    sizes = runner.sizes_for(Demand(length=100), 1)
    runner.compiler.start_large_pass(sizes).result()
    assert runner.prepare_large_pass(sizes, pytest.fail) is Readiness.FAILED
    assert "lower prefill_tokens" in caplog.text


def test_a_drafter_observes_packed_chunks_in_few_narrow_pieces():
    rows, places, wide = 8, 1024, 128
    context = prompts_of(Sizes(rows, 1200, 1), [Sequence([1], 2)] * rows).context
    target = random_model()
    features = jnp.arange(1.0, places + 1)[:, None]
    start = np.arange(rows)

    @jax.jit
    def observed(offsets, counts):
        chunks = PackedChunks(jax.tree.map(jnp.asarray, context), features, offsets, jnp.asarray(start), counts)
        return observe_packed(target, Copier(), jnp.zeros((rows, 1200)), chunks, wide)

    cases = [
        ([1] * 8, {(8, 16): 1}),
        ([30] * 8, {(8, 16): 2}),
        ([0, 1024, 0, 0, 0, 0, 0, 0], {(1, 128): 8}),
        ([5, 300, 0, 16, 1, 129, 2, 9], {(8, 16): 1, (1, 128): 3 + 2}),
    ]
    for counts, calls in cases:
        SHAPES.clear()
        offsets = np.cumsum(counts) - counts
        expected = np.zeros((rows, 1200))
        for row, count in enumerate(counts):
            expected[row, start[row] : start[row] + count] = 1 + offsets[row] + np.arange(count)
        np.testing.assert_array_equal(observed(offsets, np.array(counts)), expected)
        jax.effects_barrier()
        assert calls == SHAPES


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [
        None,
        pytest.param({"data": 2, "context": 2, "tensor": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"pipeline": 2, "tensor": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_large_passes_give_the_targets_tokens_and_the_drafter_sees_all_of_them(mesh, monkeypatch):
    target = random_model(**LONG)
    llm = fixed(target, Vanilla(target, draft_tokens=2), prefill_tokens=256, batch_size=4, mesh=mesh)
    prompts = random_prompts(150, 9, 400, 14)
    llm.warm_up(prompts, max_new_tokens=7)
    sizes, run = [], llm.runner.prefill
    monkeypatch.setattr(llm.runner, "prefill", lambda chunks, large: sizes.append(large) or run(chunks, large))
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=7), strict=True):
        assert_greedy(target, prompt, result.tokens)
        assert result.stats.accepted == [2, 2]  # the drafter is the target, so a token that it missed would show
    assert sizes[:2] == [True, True]
    assert not sizes[-1]


@pytest.mark.exhaustive
def test_a_row_longer_than_the_pool_of_windows_takes_large_passes():
    target = random_model(model_type="mistral", sliding_window=12, **LONG)
    llm = jspec.LLM(target, cache_tokens=16, batch_size=1, prefill_tokens=128)
    [prompt] = random_prompts(400)
    llm.warm_up(prompt, max_new_tokens=9)
    assert_greedy(target, prompt, llm.generate(prompt, max_new_tokens=9)[0].tokens)


@pytest.mark.exhaustive
def test_a_call_with_large_passes_is_repeated_bit_for_bit_with_its_prompts_cached_or_not():
    llm = jspec.LLM(random_model(0, jnp.bfloat16, "xla"), batch_size=2, prefill_tokens=96)
    prompts = random_prompts(145, 9, 70, 120)
    calls = [llm.generate(prompts, max_new_tokens=20, logprobs=True, cache_salt=salt) for salt in "aab"]
    assert [results[0].stats.cached_tokens for results in calls] == [0, 144, 0]
    first, *others = ([(result.tokens, result.logprobs) for result in results] for results in calls)
    assert others == [first, first]


@pytest.mark.slow
def test_score_takes_large_passes():
    target = random_model()
    [sequence] = random_prompts(192)
    expected = jax.nn.log_softmax(full_logits(target, np.array(sequence)))[np.arange(191), np.array(sequence[1:])]
    np.testing.assert_allclose(scores(target, [sequence], prefill_tokens=80)[0], expected, atol=1e-4)


@pytest.mark.parametrize(("rows", "longest", "tokens"), [(1, 20, 20), (1, 300, 160), (2, 512, 256), (8, 512, 256)])
def test_decode_gives_a_few_long_prompts_large_passes(rows, longest, tokens, monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.CPU._replace(large_prefill_tokens=256, large_prefill_bytes=0))
    target = random_model()
    if not target.placement.backend.is_native:
        pytest.skip("XLA's attention has one size by default")
    seen = []

    def read_chunks(target, drafter, state, counts, drafter_only, width, equal_shares):
        seen.append(width)
        return state

    monkeypatch.setattr("jspec.decoding.prefill.read_chunks", read_chunks)
    prompts = prompts_of(Sizes(rows, 600, 1), [Sequence([1], 2)] * rows)
    jax.eval_shape(lambda x: prefill(target, Drafter(), LoopState.empty(target, Drafter(), x, 1), longest), prompts)
    assert seen == [tokens]


@pytest.mark.exhaustive
def test_decode_with_large_passes_gives_the_targets_tokens(monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.CPU._replace(large_prefill_tokens=256, large_prefill_bytes=0))
    target = random_model(**LONG)
    tokens = np.array(random_prompts(301, 301))
    lengths = np.array([301, 45])
    out = jspec.decode(target, Vanilla(target, draft_tokens=2), tokens, lengths, jax.random.key(0), max_new_tokens=7)
    assert out.rounds.tolist() == [2, 2]
    for row, length in enumerate(lengths):
        assert_greedy(target, tokens[row, :length], out.tokens[row].tolist())


@pytest.mark.exhaustive
def test_the_large_pass_lowers_for_a_tpu(monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.TPU)
    target = for_a_tpu(QWEN3_06B | {"num_hidden_layers": 2})
    drafter = Vanilla(target)
    assert pass_sizes(target) == (256, 2048)
    programs = Programs(blueprint_of(target, drafter), replace(sizes_for(target, drafter, 8, 4352), large_pass=2048))
    with lowering_for(target.placement):
        text = programs.trace("large_prefill").lower(lowering_platforms=("tpu",)).as_text()
    assert 'kernel_name = "tree_attention"' in text
