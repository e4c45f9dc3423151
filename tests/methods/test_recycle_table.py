"""The stores and lookups behind `recycle`, against plain Python."""

import collections

import jax
import numpy as np
import pytest

from jspec.methods.recycle.excerpts import COMPARED, RECENT, Excerpts
from jspec.methods.recycle.hashing import address, without_salted
from jspec.methods.recycle.passages import CUES, PASSAGE, PassageStore
from jspec.methods.recycle.prediction_table import KEYS, MOST_WEIGHT, TOP, PredictionTable

NODES = 6
teach = jax.jit(PredictionTable.teach)
read = jax.jit(PredictionTable.read)
address_of = jax.jit(address, static_argnums=(2, 3))


class PlainTable:
    """The same rules in a dictionary. It borrows only the slots, and compares whole keys in place of tags."""

    def __init__(self, size):
        self.size = size
        self.slots = {}

    def keys_of(self, salts, last):
        slots = np.asarray(address_of(salts, last[:, None], KEYS, self.size).slots)[:, 0]
        return [
            [(slot, (*salt, pattern, *tokens[list(pattern)])) for slot, pattern in zip(own, KEYS, strict=True)]
            for own, salt, tokens in zip(slots, salts, last, strict=True)
        ]

    def teach(self, salts, last, tokens, probabilities, weights):
        keys = self.keys_of(salts, last)
        taken = set()
        for node in sorted(np.flatnonzero(weights), key=lambda node: weights[node] < 1):
            for slot, key in keys[node]:
                if slot not in taken:
                    self.write(slot, key, dict(zip(tokens[node], probabilities[node], strict=True)), weights[node])
                taken.add(slot)

    def write(self, slot, key, prediction, weight):
        held_key, held, mean = self.slots.get(slot, (key, 0, {}))
        if held_key != key and held > weight:
            self.slots[slot] = (held_key, held - weight, mean)
            return
        if held_key != key:
            held = 0
        total = collections.Counter({token: held * p / (held + weight) for token, p in mean.items() if held})
        total.update({token: weight * p / (held + weight) for token, p in prediction.items()})
        self.slots[slot] = (key, min(held + weight, MOST_WEIGHT), dict(total.most_common(TOP)))

    def read(self, slot, key):
        held_key, weight, mean = self.slots.get(slot, (key, 0, {}))
        return (weight, mean) if held_key == key else (0, {})


def random_lesson(random):
    return (
        random.integers(0, 2, (NODES, 2)).astype(np.uint32) * random.integers(0, 2, (NODES, 1)).astype(np.uint32),
        random.integers(-1, 2, (NODES, 4)),
        np.array([random.permutation(12)[:TOP] for _ in range(NODES)]),
        random.dirichlet(np.ones(TOP), NODES).astype(np.float32),
        random.choice(np.float32([0, 0.25, 1]), NODES),
    )


def test_the_table_follows_a_plain_model_through_duplicates_and_collisions():
    random = np.random.default_rng(0)
    table = PredictionTable.empty(128)
    plain = PlainTable(128)
    found = []
    for _ in range(80):
        lesson = random_lesson(random)
        salts, last = lesson[:2]
        entries = jax.device_get(read(table, salts, last[:, None]))
        for node, keys in enumerate(plain.keys_of(salts, last)):
            for index, (slot, key) in enumerate(keys):
                weight, mean = plain.read(slot, key)
                held, tokens, probabilities = (array[node, 0, index] for array in entries)
                assert held == weight
                assert {t: p for t, p in zip(tokens, probabilities, strict=True) if p} == pytest.approx(mean, abs=1e-5)
                found.append(weight)
        table = teach(table, *lesson)
        plain.teach(*lesson)
    assert min(found) == 0
    assert max(found) == MOST_WEIGHT


def test_salted_entries_can_be_removed_without_a_trace():
    _, last, tokens, probabilities, _ = random_lesson(np.random.default_rng(0))
    weights = np.ones(NODES, np.float32)
    salts = np.zeros((NODES, 2), np.uint32)
    empty = PredictionTable.empty(128)
    unsalted = teach(empty, salts, last, tokens, probabilities, weights)
    salted = teach(empty, salts + np.uint32([0, 2]), last, tokens, probabilities, weights)
    jax.tree.map(np.testing.assert_array_equal, without_salted(unsalted.tags, unsalted), unsalted)
    jax.tree.map(np.testing.assert_array_equal, without_salted(salted.tags, salted), empty)


def test_the_store_holds_what_followed_each_place_of_an_answer_and_nothing_of_a_prompt():
    text = np.arange(100, 200)[None]
    salt = np.uint32([[1, 2]])
    add = jax.jit(PassageStore.teach, static_argnames="most_added")
    look = jax.jit(PassageStore.read)
    store = PassageStore.empty(100_000)  # in which these few cues do not collide
    length = 20
    for added in (1, 5, 0, 9, 9, 2, 9, 9, 9, 7):
        length += added
        store = add(store, salt, text, np.array([length]), np.array([20]), np.array([added]), most_added=9)
    for end in range(10, length + 1):
        passage = text[0, end : min(end + PASSAGE, length)].tolist() if end >= 20 else []
        expected = passage + [-1] * (PASSAGE - len(passage))
        assert look(store, salt, text, np.array([end]))[0].tolist() == [expected] * len(CUES)
    assert (look(store, np.uint32([[1, 3]]), text, np.array([30])) == -1).all()


def plain_matches(text, committed):
    """The length of each match of the text's ending among the committed tokens, and what followed. The best first."""
    matches = []
    for end in range(committed - 1):
        length = 0
        while length <= min(end, COMPARED - 1) and text[end - length] == text[-1 - length]:
            length += 1
        matches.append((length, end, text[end + 1]))
    return [(length, token) for length, _, token in sorted(matches, reverse=True) if length]


@jax.jit
def voters_of_root_and_child(text, lengths, token):
    excerpts, matched = Excerpts.gather(text, lengths, np.full((1, 1, PASSAGE), -1), (4,))
    return excerpts.voters(matched), excerpts.voters(excerpts.advance(matched, token))


@pytest.mark.parametrize("length", [1, 9, 200, RECENT])
def test_voters_are_the_best_matches_of_a_node(length):
    text = np.random.default_rng(length).integers(0, 4, RECENT + 200)
    root, child = voters_of_root_and_child(text[None], np.array([length]), np.array([[2]]))
    for voters, own in ((root, [*text[:length]]), (child, [*text[:length], 2])):
        pairs = zip(voters.lengths[0, 0].tolist(), voters.tokens[0, 0].tolist(), strict=True)
        assert [pair for pair in pairs if pair[0]] == plain_matches(own, length)[: voters.tokens.shape[-1]]


def test_a_match_before_the_recent_text_is_found_and_followed():
    text = np.arange(RECENT + 200)
    text[-6:] = text[20:26]
    root, child = voters_of_root_and_child(text[None], np.array([len(text)]), np.array([[26]]))
    assert (root.tokens[0, 0, 0], root.lengths[0, 0, 0]) == (26, 6)
    assert (child.tokens[0, 0, 0], child.lengths[0, 0, 0]) == (27, 7)
