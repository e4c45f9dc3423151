"""What one row may reuse of another's pages. None of this needs a device."""

import itertools
from array import array

import pytest

from jspec.engine.pages import PageTable, Paging, Pool, reusable_length

PAGING = Paging(8, (None,), (12,))
PROMPT, ANSWER = list(range(100, 120)), list(range(200, 210))


def cached(pool, prompt, answer=(), length=None, salt=b""):
    table = PageTable([pool], PAGING, 8, array("i", [*prompt, *answer]), len(prompt), salt)
    assert table.cover(0, len(table.tokens))
    table.publish(length or len(table.tokens))
    table.release()
    return pool


def reused(pool, prompt, salt=b""):
    return PageTable([pool], PAGING, 8, array("i", prompt), len(prompt), salt).match(len(prompt) - 1, 1)[0]


def test_a_right_guess_reuses_more_than_a_wrong_one_only_at_the_end_of_a_page_or_of_a_text():
    pool, text = cached(Pool(12), PROMPT, ANSWER), PROMPT + ANSWER
    for tail in ([], [1, 1]):
        telling = [
            known + 1
            for known in range(len(text))
            if reused(pool, [*text[: known + 1], *tail]) != reused(pool, [*text[:known], 0, *tail])
        ]
        assert telling == [9, 17, len(PROMPT), 25, len(text)]


@pytest.mark.parametrize("length", range(1, 24))
def test_a_waiting_prompt_expects_what_it_will_find(length):
    pool = cached(Pool(12), PROMPT)
    for prompt in ([*PROMPT, 1, 2, 3][:length], [*PROMPT[:length], 0]):
        assert reusable_length(prompt, PROMPT, PAGING.page) == reused(pool, prompt)


def test_a_conversation_is_reused_as_far_as_a_lagging_drafter_has_read_it():
    pool = cached(Pool(12), PROMPT, ANSWER, length=22)
    assert reused(pool, [*PROMPT, *ANSWER, 1]) == 22
    assert reused(pool, [*PROMPT, *ANSWER[:-1], 1]) == len(PROMPT) - 1


def test_salts_share_nothing_and_a_forgotten_salt_frees_its_pages():
    pool = cached(cached(Pool(12), PROMPT, salt=b"a"), PROMPT[:10], salt=b"b")
    assert [reused(pool, PROMPT, salt) for salt in (b"a", b"b", b"")] == [19, 9, 0]
    pool.forget(b"a")
    assert (reused(pool, PROMPT, b"a"), len(pool.kept)) == (0, 2)


def test_names_go_with_their_pages():
    pool = Pool(12)
    for first, _ in itertools.product(range(50), range(2)):
        cached(pool, [first, *PROMPT], ANSWER)
    assert sorted([*pool.free, *pool.kept]) == list(range(12))
    assert {prefix.page for prefix in pool.prefixes.values()} == set(pool.kept)
    assert pool.text_lengths.total() == len(pool.prefixes) <= 2 * 12
