"""The shape of the traced program, and what does and does not compile it again."""

import math
import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jspec
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.vanilla import Vanilla
from tests.compiling import compile_program, pool_shapes
from tests.helpers import assert_greedy, compilations, perturbed, random_model, random_prompts
from tests.parallel.meshes import drafter_for
from tests.scheduling import fixed
from tests.students import random_student

TOKENS, LENGTHS = np.array(random_prompts(40, 40)), np.array([40, 3])


def primitives(jaxpr, enter):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if enter(equation.primitive.name):
            for inner in jaxprs_in_params(equation.params):
                yield from primitives(inner, enter)


@pytest.mark.parametrize("drafting", [False, True])
def test_decoding_is_one_while_with_no_callback_and_no_sort(drafting):
    target = random_model()
    arguments = target, Vanilla(target) if drafting else None, TOKENS, LENGTHS, jax.random.key(0), jspec.Sampling()
    jaxpr = jax.make_jaxpr(partial(jspec.decode, max_new_tokens=8))(*arguments).jaxpr
    assert list(primitives(jaxpr, lambda name: name not in ("while", "scan", "cond"))).count("while") == 1
    everything = set(primitives(jaxpr, lambda name: True))
    assert {"dot_general", "ffi_call"} & everything
    assert not [name for name in everything if re.search("callback|debug|infeed|outfeed|sort|top_k", name)]


@pytest.mark.slow
def test_decode_runs_inside_a_users_jit():
    target = random_model()

    @jax.jit
    def rollout(target, drafter, key):
        return jspec.decode(target, drafter, TOKENS, LENGTHS, key, jspec.Sampling(), max_new_tokens=9)

    out = rollout(target, Vanilla(perturbed(target)), jax.random.key(0))
    assert out.lengths.tolist() == [9, 9]
    for row in range(2):
        assert_greedy(target, TOKENS[row, : LENGTHS[row]], out.tokens[row].tolist())


@pytest.mark.slow
def test_new_settings_lengths_and_weights_compile_nothing():
    first, second = random_model(0), random_model(1)
    with compilations() as events:
        llm = fixed(first, Vanilla(first))
        llm.generate([1, 2, 3], max_new_tokens=4)
        assert events, "the listener must be able to see a compilation"
        events.clear()
        llm.generate(random_prompts(100), max_new_tokens=30, temperature=0.7, top_p=0.9, stop_token_ids=[5, 6])
        llm.generate([4], max_new_tokens=9, temperature=1.2, seed=3, top_k=4, repetition_penalty=1.2, logprobs=True)
        [result] = fixed(second, Vanilla(second)).generate([1, 2, 3], max_new_tokens=4)
        assert events == []
    assert_greedy(second, [1, 2, 3], result.tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "kernels"),
    [
        pytest.param("ngram+vanilla", "auto", marks=pytest.mark.smoke),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("eagle3", "auto"), ("vanilla", "xla")]),
        *(pytest.param(name, "auto", marks=pytest.mark.exhaustive) for name in ("dspark", "kforcing")),
    ],
)
def test_prefill_holds_no_scores_for_the_whole_cache_and_nothing_copies_it(method, kernels):
    dtype = jnp.bfloat16 if "+" in method else jnp.float32
    target, slots = random_model(dtype=dtype, kernels=kernels, vocab_size=5, max_position_embeddings=1 << 16), 16384
    drafter = random_student(target) if method == "kforcing" else drafter_for(target, method.removeprefix("ngram+"))
    if "+" in method:  # its pools are searched too, so they have the target's type
        drafter = LookupFirst.around(Vanilla(random_model(1, dtype, vocab_size=5, num_hidden_layers=1)))
    drafter = drafter.resized(draft_tokens=2)
    scheduled = kernels == "auto"
    programs = [compile_program(name, target, drafter, 2, slots, scheduled) for name in ("prefill", "rounds")]
    assert programs[0].memory_analysis().temp_size_in_bytes < 4 * 32 * slots * 4  # heads, tokens, slots, float32
    pools = {math.prod(shape) for shape in pool_shapes(target, drafter, 2, slots)}
    for program in programs:
        made = re.findall(r"= (\w+)\[([\d,]+)\]\S* ([\w-]+)\(", program.as_text())
        large = {(kind, op) for kind, shape, op in made if math.prod(map(int, shape.split(","))) in pools}
        assert large
        assert "copy" not in {op for _, op in large}
        assert dtype == jnp.float32 or {kind for kind, _ in large} == {"bf16"}
        assert program.out_info[1].size <= 2 * 6 * 256  # all that the host fetches


@pytest.mark.slow
def test_a_step_uploads_one_array_and_fetches_one(monkeypatch):
    llm = jspec.LLM(random_model(), "ngram")
    llm.generate([1, 2, 3], max_new_tokens=4)
    counts = Counter()

    def counting(owner, name):
        function = getattr(owner, name)

        def counted(*arguments):
            counts[name] += 1
            with jax.transfer_guard_host_to_device("allow" if owner is jax else "disallow"):
                return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    for owner, name in [(jax, "make_array_from_callback"), *((llm.runner, x) for x in ("prefill", "decode", "_fetch"))]:
        counting(owner, name)
    llm.generate(random_prompts(40), max_new_tokens=30)  # an argument that went up by itself would be refused
    llm.runner._fetcher.submit(int).result()
    assert counts["make_array_from_callback"] == counts["_fetch"] == counts["prefill"] + counts["decode"] > 2


@pytest.mark.slow
def test_few_calls_wait_for_the_compiler_off_the_native_kernels():
    """In bfloat16, where a call cannot start on another size than its own."""
    llm = jspec.LLM(random_model(0, jnp.bfloat16, "xla"))
    llm.generate([1], max_new_tokens=3)
    calls = [(count, {}) for count in (2, 3, 5, 6)]
    calls += [(1, {"logit_bias": {3: -5}}), (1, {"top_logprobs": 5}), (1, {"min_new_tokens": 2, "stop_token_ids": 1})]
    results = [llm.generate([[1]] * count, max_new_tokens=3, **options)[0] for count, options in calls]
    assert [result.stats.compile_seconds > 0 for result in results] == [True, False, False, False, True, False, False]
