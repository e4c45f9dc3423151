import re

import numpy as np
import pytest

from tests.helpers import read_checkpoint, write_model
from tests.parallel.test_hosts import two_processes

# Doubling stands in for an update. Process 0 has no time to spend, and process 1 has a great deal.
PROGRAM = """
import sys, jax, jspec
from pathlib import Path
from jspec.trainer.trainer import Trainer
from jspec.parallel import hosts
from jspec.result import Result, Stats
folder, index = Path(sys.argv[1]), int(sys.argv[-1])
hosts.connect(sys.argv[3], 2, index)
def step(self, state, *_):
    return state._replace(weights=jax.tree.map(lambda x: 2 * x, state.weights)), {"loss": 1}
Trainer.step = step
llm = jspec.LLM(folder / "target", folder / "small")
result = Result("", [3, 4], "length", None, Stats([], 2, 0, 0, 0), prompt_token_ids=[1, 2])
print("outcome", llm.learn(result, seconds=1000 * index).steps)
llm.save_drafter(folder / f"saved-by-{index}")
try:
    llm.save_drafter(folder / "small")
except OSError:
    print("outcome refused")
"""


@pytest.mark.slow
def test_hosts_learn_for_one_budget_and_one_of_them_saves(tmp_path):
    write_model(tmp_path / "target")
    small = write_model(tmp_path / "small", seed=1)
    with two_processes(tmp_path, program=("-c", PROGRAM)) as both:
        outputs = [process.communicate() for process in both]
    assert [re.findall(r"outcome (\w+)", out) for out, _ in outputs] == [["1", "refused"]] * 2, outputs
    assert [path.name for path in tmp_path.glob("saved-by-*")] == ["saved-by-0"]
    doubled = {name: 2 * x for name, x in read_checkpoint(small)[1].items()}
    np.testing.assert_equal(read_checkpoint(tmp_path / "saved-by-0")[1], doubled)
