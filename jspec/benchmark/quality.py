"""What lossy decoding does to the text. Perplexity rewards repetition, so diversity stands beside it."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np

from jspec.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jspec.decoding.scoring import perplexity
from jspec.models.transformer import Transformer
from jspec.result import Result
from jspec.text.diversity import distinct_pairs
from jspec.text.prompts import shared_length


class Judge:
    """The target itself, which scores the tokens, or another model, which scores the text in tokens of its own."""

    def __init__(self, model: Transformer, target: Transformer, theirs: Any, prompts: Sequence[list[int]]) -> None:
        """`theirs` is the target's tokenizer, and the prompts are in its tokens."""
        self.model, self.theirs, self.prompts, self.tokenizer = model, theirs, prompts, None
        if model is not target:
            if not (has_tokenizer(model.config.source) and theirs):
                raise ValueError("a judge reads text, so both it and the model need a tokenizer: use --quality alone")
            self.tokenizer = load_tokenizer(str(model.config.source))

    def __call__(self, results: Sequence[Result]) -> dict[str, Any]:
        before = [ids for ids, _ in zip(cycle(self.prompts), results)]
        whole = [ids + result.tokens for ids, result in zip(before, results, strict=True)]
        if self.tokenizer is not None:
            texts = self.theirs.batch_decode(before, skip_special_tokens=True)
            before = self.tokenizer(texts)["input_ids"]
            whole = self.tokenizer([text + r.text for text, r in zip(texts, results, strict=True)])["input_ids"]
        starts = list(map(shared_length, before, whole))
        words = [result.text.split() if self.theirs else result.tokens for result in results]
        return {
            "perplexity": perplexity(self.model, whole, starts),
            "distinct_pairs": distinct_pairs(words),
            "entropy": float(np.mean([entropy(result.tokens) for result in results])),
            "sample": results[0].text,
        }


def entropy(tokens: Sequence[int]) -> float:
    """Of one sample's own token frequencies, in nats."""
    shares = np.array(list(Counter(tokens).values())) / max(1, len(tokens))
    return float(-(shares * np.log(shares)).sum())
