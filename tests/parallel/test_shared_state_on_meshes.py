"""`recycle` and its table on every axis."""

import re

import jax
import numpy as np
import pytest

import jspec
from jspec.methods.shared.saved_state import STATE_FILE
from tests.helpers import assert_greedy, random_prompts, write_model
from tests.parallel.meshes import ALL_FIVE, VOCAB, moe
from tests.parallel.test_hosts import two_processes

PROGRAM = """
import sys, jspec
from pathlib import Path
from jspec.parallel import hosts
folder, index = Path(sys.argv[1]), int(sys.argv[-1])
hosts.connect(sys.argv[4], 2, index)
llm = jspec.LLM(folder / "target", "recycle", mesh={sys.argv[2]: 2}, draft_tokens=3, tree_nodes=6)
for _ in range(2):
    [result] = llm.generate([1, 2, 3], max_new_tokens=24, cache_salt="a")
    print("outcome", len(result.stats.accepted), *result.tokens)
llm.save_drafter(folder / f"saved-by-{index}")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "rows", "draft_tokens"),
    [
        (ALL_FIVE, 16, 3),  # four rows on each shard, which is enough for a staggered pipeline
        pytest.param(ALL_FIVE, 4, 3, marks=pytest.mark.exhaustive),
        pytest.param({"pipeline": 2}, 4, "auto", marks=pytest.mark.exhaustive),
    ],
)
def test_a_mesh_gives_one_devices_tokens_and_the_devices_of_a_shard_learn_alike(mesh, rows, draft_tokens):
    prompts = random_prompts(*range(1, 4 * rows, 4), vocab=VOCAB)
    llm = jspec.LLM(moe(), "recycle", mesh=mesh, batch_size=rows, draft_tokens=draft_tokens, tree_nodes=6)
    first, again = (llm.generate(prompts, max_new_tokens=16) for _ in range(2))
    for prompt, result, repeat in zip(prompts, first, again, strict=True):
        assert_greedy(moe(), prompt, result.tokens)
        assert repeat.tokens == result.tokens
    assert sum(sum(result.stats.accepted) for result in first) > 0

    for leaf in jax.tree.leaves(llm.runner._shared.current()):
        by_shard = {}
        for part in leaf.addressable_shards:
            values = np.asarray(part.data)
            assert values.any()
            assert np.array_equal(values, by_shard.setdefault(part.index[0].start, values))


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", ["tensor", "data"])
def test_two_processes_draft_alike_from_a_salted_table_and_one_saves(tmp_path, axis):
    target = jspec.load_model(write_model(tmp_path / "target"))
    with two_processes(tmp_path, axis, program=("-c", PROGRAM)) as both:
        outputs = [process.communicate() for process in both]
    own, other = (re.findall(r"outcome (.*)", out) for out, _ in outputs)
    assert len(own) == 2, outputs
    assert own == other
    (first_rounds, *tokens), (later_rounds, *_) = (map(int, line.split()) for line in own)
    assert_greedy(target, [1, 2, 3], tokens)
    assert later_rounds < first_rounds
    assert list(tmp_path.glob("saved-by-*/*")) == [tmp_path / "saved-by-0" / STATE_FILE]
