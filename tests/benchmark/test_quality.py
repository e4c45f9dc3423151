import jax
import numpy as np
import pytest

from jspec.benchmark.quality import distinct_pairs, entropy
from jspec.decoding.scoring import perplexity
from tests.helpers import full_logits, random_model, random_prompts


def test_perplexity_counts_each_sequence_from_its_start_to_its_end():
    model, sequences, starts = random_model(), random_prompts(9, 40), [1, 30]
    scores = []
    for tokens, start in zip(sequences, starts, strict=True):
        logprobs = np.asarray(jax.nn.log_softmax(full_logits(model, np.pad(tokens, (0, 40 - len(tokens))))))
        scores += [logprobs[t - 1, tokens[t]] for t in range(start, len(tokens))]
    assert perplexity(model, sequences, starts) == pytest.approx(np.exp(-np.mean(scores)), rel=1e-5)


def test_repetition_lowers_diversity():
    assert distinct_pairs(["abcd", "ab"]) == 3 / 4
    assert (entropy([1, 1, 1]), entropy([1, 2, 3, 4])) == (0, pytest.approx(np.log(4)))
