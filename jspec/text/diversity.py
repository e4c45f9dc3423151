"""How varied a set of samples is. Perplexity rewards repetition, so this is read beside it."""

from collections.abc import Hashable, Sequence
from itertools import pairwise


def distinct_pairs(samples: Sequence[Sequence[Hashable]]) -> float:
    """The share of neighbouring pairs that differ, over all samples. It falls with their number, so compare alike."""
    pairs = [pair for sample in samples for pair in pairwise(sample)]
    return len(set(pairs)) / max(1, len(pairs))
