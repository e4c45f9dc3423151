import numpy as np
import pytest

from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.methods.ngram import look_up


@pytest.mark.parametrize(
    ("text", "guess", "matched"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5], 2),
        ([7, 1, 2, 3, 4, 5, 9, 2, 6, 1, 2], [3, 4, 5], 2),  # the longer match beats the later one
        ([1, 5, 5, 5, 1, 6, 7, 8, 1], [6, 7, 8], 1),  # the later of equals
        ([4, 0, 4, 0], [4, 0, 4], 2),  # a loop goes on, and 0 is no padding
        ([1, 2, 3, 0], None, 0),
        ([5], None, 0),
    ],
)
def test_look_up(text, guess, matched):
    tokens, length = look_up(prompts_of(Sizes(1, 16, 1), [Sequence(text, 16)]).context, 3)
    assert length.item() == matched
    assert guess is None or np.array_equal(tokens[0], guess)
