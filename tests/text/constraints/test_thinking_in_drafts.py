import re

import numpy as np
import pytest

import jspec
from tests.helpers import full_logits
from tests.text.replies.families import QWEN35


def masked_greedy(llm, sequence):
    """The answer of uncached passes, one token at a time, under a new matcher."""
    matcher = sequence.constraint.matcher()
    mask = np.empty(9, np.uint32)
    tokens = sequence.prompt
    while len(tokens) < sequence.max_length and tokens[-1] != llm.tokenizer.eos_token_id:
        matcher.fill_mask(mask)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[:258]
        logits = np.asarray(full_logits(llm.target, np.pad(tokens, (0, 128 - len(tokens)))))[len(tokens) - 1]
        tokens.append(int(np.where(allowed, logits, -np.inf).argmax()))
        assert matcher.consume(tokens[-1])
    return tokens[sequence.prompt_length :]


@pytest.mark.slow
def test_a_thinking_may_end_in_the_middle_of_a_draft(chat_model):
    llm = jspec.LLM(chat_model, "ngram", draft_tokens=4, batch_size=4)
    llm.tokenizer.chat_template = QWEN35
    options = {"thinking_budget": [3, 4, 5, 6], "regex": ["yes[0-9]{2}"] * 3 + [None], "max_new_tokens": 30}
    results = llm.generate(["Hi"] * 4, **options)
    for result, request in zip(results, llm.requests(["Hi"] * 4, options), strict=True):
        assert result.tokens == masked_greedy(llm, request.sequence)
        assert max(result.stats.accepted) == 4
    assert all(re.fullmatch(r"yes\d\d", result.message["content"]) for result in results[:3])
    assert llm.tokenizer.decode(results[3].tokens[6:17]) == "\n</think>\n\n"
