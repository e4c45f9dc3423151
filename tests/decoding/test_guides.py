"""A guide says what a new matcher would, whatever it has been asked before. Nothing here compiles."""

import random

import numpy as np
import pytest

from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.decoding.guides import Guide, guide_with
from jspec.text.constraints import ConstraintError, constraint_for
from tests.constraints import NESTED, Breaking, Cycle, allowed_by

WORDS = 9


def test_masks_are_those_of_a_new_matcher_in_any_order_of_questions(chat_model):
    constraint = constraint_for("json_schema", NESTED, load_tokenizer(chat_model), 258, [1])
    draw = random.Random(0)

    def allowed_after(tokens):
        matcher = constraint.matcher()
        if 1 in tokens or not all(matcher.consume(token) for token in tokens):
            return None
        mask = np.zeros(WORDS, np.int32)
        matcher.fill_mask(mask)
        return allowed_by(mask)

    def some_path(text, faulty):
        path = []
        for _ in range(draw.randrange(5)):
            allowed = allowed_after(text + path)
            is_wrong = allowed is None or (faulty and draw.random() < 0.2)
            path.append(draw.randrange(300) if is_wrong else draw.choice(allowed))
        return path

    for _ in range(5):
        guide = Guide(constraint, [], [1])
        text = []
        while len(text) < 80 and 1 not in text:
            guide.follow(len(text), ([0] * 4 + text)[-4:])
            for _ in range(6):
                length = max(0, len(text) - draw.choice([0, 0, 0, 3]))  # a device may lag behind another
                path = some_path(text[:length], faulty=True)
                expected = allowed_after(text[:length] + path)
                guide.forced_tokens(length)
                if 1 not in path:
                    assert guide.allows(length, tuple(path)) == (expected is not None)
                assert allowed_by(guide.mask(length, tuple(path), WORDS)) == expected
            text += some_path(text, faulty=False)
        assert not guide.has_failures


def test_drafting_and_verifying_share_their_masks():
    constraint = Cycle()
    guide = Guide(constraint, [])
    for path in [(), (2,), (2, 3), (9,), (), (2,), (2, 3)]:
        guide.mask(0, path, WORDS)
    assert constraint.masks_made == 3


def test_an_error_counts_only_if_the_answer_goes_on_from_where_it_arose():
    guide = Guide(Breaking(after=[2, 3]), [2])
    assert guide.mask(1, (3,), WORDS) is None
    assert allowed_by(guide.mask(1, (4,), WORDS)) == list(range(2, 258))
    assert guide.error_in([2, 4, 5]) is None
    assert guide.error_in([2, 3]) is None
    assert isinstance(guide.error_in([2, 3, 5]), ConstraintError)


def test_an_answer_that_has_left_its_constraint_is_an_error_and_not_free():
    guide = Guide(Cycle(), [2, 9])
    assert guide.mask(2, (), WORDS) is None
    with pytest.raises(RuntimeError, match="left its constraint"):
        raise guide.error_in([2, 9, 5])


def test_a_guide_lives_no_longer_than_its_owner():
    guide = Guide(Cycle(), [])
    handle = guide.handle
    assert guide_with(handle) is guide
    del guide
    assert guide_with(handle) is None
