"""Rows share pages, and neither the text nor the drafter can tell."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.vanilla import Vanilla
from jspec.parallel import traits
from tests.helpers import assert_greedy, perturbed, random_model, random_prompts
from tests.parallel.meshes import drafter_for, moe
from tests.scheduling import fixed
from tests.students import random_student

[SYSTEM] = random_prompts(70, vocab=5)
GEMMA = {"model_type": "gemma3_text", "sliding_window": 12, "sliding_window_pattern": 2, "head_dim": 8}


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.CPU._replace(page=8))


@functools.cache
def target():
    return random_model()


class Witness(jspec.Drafter):
    """Drafts a number that depends on every token that it has observed, and their order."""

    def start(self, target, rows, slots):
        return jnp.zeros(rows, jnp.int32)

    def observe(self, target, total, chunk):
        step = jnp.arange(chunk.tokens.shape[1])
        return total + jnp.where(step < chunk.count[:, None], chunk.tokens * (chunk.start[:, None] + step), 0).sum(1)

    def propose(self, target, total, context, depth):
        position = jnp.arange(context.tokens.shape[1])
        right = total == jnp.where(position < context.lengths[:, None] - 1, context.tokens * position, 0).sum(1)
        return jspec.Draft.chain(context.root, context.root[:, None], valid=right[:, None]), total


def chat(llm, **options):
    """Three turns, and another chat with the same system prompt."""
    prompt, results = SYSTEM, []
    for question in ([1, 2, 3], [4] * 11, [0]):
        results += llm.generate(
            [prompt := [*prompt, *question], [*SYSTEM[:45], (SYSTEM[45] + 1) % 5]], max_new_tokens=9, **options
        )
        prompt += results[-2].tokens
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("ngram+vanilla", marks=pytest.mark.smoke),
        "eagle3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("dspark", "kforcing")),
    ],
)
def test_a_cached_prefix_changes_neither_tokens_nor_drafts(method):
    model = moe()
    drafter = random_student(model) if method == "kforcing" else drafter_for(model, method.removeprefix("ngram+"))
    drafter = LookupFirst.around(drafter) if "+" in method else drafter
    seen = {}
    for kept in (True, False):
        llm = fixed(model, drafter, prefix_cache=kept, batch_size=2)
        seen[kept] = chat(llm, temperature=1.0, seed=0, logprobs=True), drafter_entries(llm)
    (warm, warm_entries), (cold, cold_entries) = seen.values()
    assert [result.stats.cached_tokens for result in cold] == [0] * 6
    assert [result.stats.cached_tokens for result in warm[1::2]] == [40, 45, 45]
    assert all(result.stats.cached_tokens >= least for result, least in zip(warm[2::2], (73, 93), strict=True))
    for a, b in zip(warm, cold, strict=True):
        assert (a.tokens, a.stats.accepted, a.stats.verified) == (b.tokens, b.stats.accepted, b.stats.verified)
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-5)
    np.testing.assert_allclose(warm_entries, cold_entries, atol=1e-4)


def drafter_entries(llm):
    """The keys that the drafter has for a prompt which leaves the system prompt just where a page ends."""
    prompt = [*SYSTEM[:48], (SYSTEM[48] + 1) % 5, 3, 3, 3]
    llm.engine.submit(llm._sequences([prompt], {"max_new_tokens": 30, "temperature": 1.0, "seed": 0}))
    while not llm.engine.admission.decoding():
        llm.engine.step()
    [sequence], position = llm.engine.admission.decoding(), np.arange(len(prompt))
    keys = np.asarray(llm.runner.arrays.pools[-2])
    return keys[sequence.pages.table[0, position // 8], :, position % 8]


@pytest.mark.slow
def test_a_drafter_with_a_memory_of_its_own_still_observes_every_token():
    results = chat(fixed(target(), Witness(draft_tokens=1), batch_size=2))
    assert [result.stats.cached_tokens for result in results[::2]] == [0, 81, 101]
    assert {count for result in results for count in result.stats.verified} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("kept", [True, False])
def test_samples_of_a_prompt_share_one_prefill_and_not_their_noise(kept):
    llm, options = jspec.LLM(target(), batch_size=2, prefix_cache=kept), {"max_new_tokens": 8, "temperature": 1.0}
    prompts = [SYSTEM, [31 - SYSTEM[0], 2, 3]]
    results = llm.generate(prompts, n=5, seed=1, **options)
    assert [result.stats.cached_tokens for result in results] == [0, *[69] * 4, 0, *[2] * 4]
    assert llm.usage.prefilled == 70 + 3 + 2 * 4
    assert len({tuple(result.tokens) for result in results}) == 10
    assert [x.tokens for x in llm.generate(prompts, seed=1, **options)] == [x.tokens for x in results[::5]]
    assert any(pool.kept for pool in llm.engine.admission.pools[0]) == kept


@pytest.mark.slow
def test_no_guess_of_another_callers_token_can_be_tested():
    llm = jspec.LLM(target(), batch_size=2)
    secret = SYSTEM[:30]

    def cost(*prompts, **options):
        before = llm.usage.prefilled
        cached = [result.stats.cached_tokens for result in llm.generate(prompts, max_new_tokens=1, **options)]
        return cached[-1], llm.usage.prefilled - before

    right, wrong = secret[:11], [*secret[:10], 31]
    assert cost(secret) == (0, 30)
    assert cost(right) == cost(wrong) == (8, 3)
    assert cost([*right[:10], secret[10], 30, 30]) == cost([*wrong, 30, 30])
    assert cost(secret) == (29, 1)
    # Nor while the other prompt is still being read.
    llm.warm_up([secret, right])
    assert cost(secret, right, cache_salt="a") == cost(secret, wrong, cache_salt="b") == (0, 41)
    assert cost(secret, cache_salt="a") == (29, 1)
    assert cost(secret, secret, cache_salt=["c", "d"]) == (0, 60)


@pytest.mark.slow
def test_short_prompts_share_a_pass(monkeypatch):
    llm, prompts = jspec.LLM(target(), prefix_cache=False), random_prompts(*[20] * 16)
    passes, prefill = [], llm.runner.prefill
    monkeypatch.setattr(llm.runner, "prefill", lambda *given: passes.append(given) or prefill(*given))
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=1), strict=True):
        assert_greedy(target(), prompt, result.tokens)
    assert len(passes) == 16 * 20 // 32


def test_memory_follows_the_tokens_in_use():
    llm, prompts = jspec.LLM(target(), prefix_cache=False), random_prompts(240, *[3] * 15)
    llm.generate(prompts, max_new_tokens=5)
    assert (llm.usage.cache_bytes, llm.usage.peak_cache_bytes) == (0, (248 + 15 * 8) * 256)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "gemma"])
def test_window_layers_keep_only_their_window(family):
    model = random_model(**GEMMA if family == "gemma" else {"model_type": "mistral", "sliding_window": 12})
    llm, held = jspec.LLM(model, cache_tokens=256 if family == "gemma" else 48, batch_size=1), []
    [prompt] = random_prompts(150)
    llm.engine.submit(sequences := llm._sequences([prompt], {"max_new_tokens": 50}))
    sequences[0].listener = lambda: held.append(len(llm.engine.admission.pools[0][-1].users))
    llm.engine.wait(lambda: not llm.engine.busy)
    assert_greedy(model, prompt, sequences[0].answer)
    assert max(held) <= (12 + 2 * 32) // 8 + 2  # the window, and two chunks that are on the device at once
    [result] = llm.generate(longer := [*prompt, *sequences[0].answer, 1], max_new_tokens=9)
    assert result.stats.cached_tokens == 199
    assert_greedy(model, longer, result.tokens)


@pytest.mark.slow
@pytest.mark.parametrize("verify", ["auto", pytest.param("block", marks=pytest.mark.slow)])
def test_when_pages_run_out_rows_are_recomputed_and_say_the_same(verify):
    drafter, prompts = Vanilla(perturbed(target()), draft_tokens=2), random_prompts(9, 20, 3, 14)
    options = {"max_new_tokens": 70, "temperature": 1.0, "seed": 5, "frequency_penalty": 0.3}
    tight, roomy = (fixed(target(), drafter, verify=verify, cache_tokens=tokens) for tokens in (96, 512))
    for a, b in zip(tight.generate(prompts, **options), roomy.generate(prompts, **options), strict=True):
        assert (a.tokens, a.stats.accepted) == (b.tokens, b.stats.accepted)
    assert tight.usage.prefilled > roomy.usage.prefilled == 9 + 20 + 3 + 14


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", pytest.param("pallas", marks=pytest.mark.exhaustive)])
def test_pages_are_shared_on_all_five_axes(kernels):
    mesh = dict.fromkeys(("data", "pipeline", "context", "expert", "tensor"), 2)
    llm = jspec.LLM(moe(), mesh=mesh, kernels=kernels, batch_size=12)
    prompts = [[*SYSTEM[:length], 1, 2] for length in (70, 3, 41, 1, 8, 22, 5, 60, 2, 7, 33, 19, 4)]
    for _ in range(2):
        results = llm.generate(prompts, max_new_tokens=6)
        for prompt, result in zip(prompts, results, strict=True):
            assert_greedy(moe(), prompt, result.tokens)
    assert results[0].stats.cached_tokens == 70
