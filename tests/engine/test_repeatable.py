"""Off the native kernels, bfloat16 rounds by the size of a pass. One call must still give the same tokens twice."""

import itertools
import random
import threading
import types

import jax.numpy as jnp
import pytest

import jspec
from jspec.engine import runner
from tests.helpers import random_model, random_prompts


@pytest.mark.slow
def test_a_call_is_repeated_bit_for_bit_whatever_the_clock_and_the_cache_say(monkeypatch):
    llm = jspec.LLM(random_model(0, jnp.bfloat16, "xla"), "ngram", batch_size=2)
    prompts = random_prompts(45, 9, 70, 20, vocab=4)

    def call(slowest, **options):
        noise = random.Random(slowest)
        clock = itertools.accumulate(slowest * noise.random() ** 3 + 1e-4 for _ in itertools.count())
        lock = threading.Lock()

        def now():
            with lock:
                return next(clock)

        monkeypatch.setattr(runner, "time", types.SimpleNamespace(perf_counter=now))
        results = llm.generate(prompts, max_new_tokens=[60, 30, 50, 40], logprobs=True, **options)
        return [(x.tokens, x.logprobs, x.stats.verified) for x in results], results[0].stats.cached_tokens

    sizes = set()
    for options in ({"cache_salt": "greedy"}, {"cache_salt": "seeded", "temperature": 0.3, "seed": 0}):
        (first, cached_first), (second, cached_second) = call(0.001, **options), call(2, **options)
        assert (cached_first, cached_second) == (0, 44)
        assert first == second
        sizes |= {count for _, _, verified in first for count in verified}
    assert len(sizes) > 1  # the scheduler still chooses
