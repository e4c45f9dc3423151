import errno
import gc
import itertools
import shutil
from unittest import mock

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

from jspec.trainer.trainer import State
from jspec.training import checkpoints
from jspec.training.checkpoints import Position


def state_at(step):
    return State({"w": jnp.full(3, float(step))}, {}, {}, None)


def restored(out):
    state, position = checkpoints.restore(out, state_at(0))
    return float(state.weights["w"][0]), *position


def names(out):
    return {path.name for path in (out / "checkpoints").iterdir()}


def test_the_last_two_are_kept_whichever_version_wrote_them(tmp_path):
    with ocp.StandardCheckpointer() as older:
        older.save(tmp_path / "checkpoints/1", {"weights-w": jnp.ones(3), "seconds": 0.5})
    assert restored(tmp_path) == (1, 1, 0.5)
    (tmp_path / "checkpoints/7.orbax-checkpoint-tmp").mkdir()
    for step, kept in ((2, {"1", "2"}), (10, {"2", "10"})):
        checkpoints.save(tmp_path, state_at(step), Position(step, 1.5))
        assert (names(tmp_path), restored(tmp_path)) == (kept, (step, step, 1.5))


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_checkpoint_whose_files_are_cut_short_is_skipped_and_blocks_no_other(step, tmp_path):
    for earlier in (1, 3):
        checkpoints.save(tmp_path, state_at(earlier), Position(earlier))
    for file in filter(lambda path: path.is_file(), (tmp_path / "checkpoints/3").rglob("*")):
        file.write_bytes(file.read_bytes()[:9])
    assert restored(tmp_path) == (1, 1, 0)
    checkpoints.save(tmp_path, state_at(step), Position(step))
    assert restored(tmp_path) == (step, step, 0)
    assert names(tmp_path) == {"1", str(step)}
    assert (tmp_path / checkpoints.DAMAGED / "3-1/default").is_dir()


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EIO, "Input/output error"), MemoryError(), ValueError("UNAVAILABLE: the connection was reset")],
    ids=repr,
)
def test_an_error_that_may_pass_is_not_taken_for_damage(error, tmp_path):
    for step in (1, 3):
        checkpoints.save(tmp_path, state_at(step), Position(step))
    with mock.patch.object(ocp.StandardCheckpointer, "restore", side_effect=error) as restore:
        with pytest.raises(OSError, match=r"could not read .*checkpoints/3.*run the command again"):
            restored(tmp_path)
        assert restore.call_count == 1
    assert restored(tmp_path) == (3, 3, 0)


# After a failure, Orbax abandons its other reads.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited")
def test_a_checkpoint_with_any_one_file_cut_short_or_lost_is_read_whole_or_passed_over(tmp_path):
    for step in (1, 3):
        checkpoints.save(tmp_path / "whole", state_at(step), Position(step))
    files = [path for path in (tmp_path / "whole/checkpoints/3").rglob("*") if path.is_file()]
    outcomes = set()
    for number, (file, lost) in enumerate(itertools.product(files, (False, True))):
        out = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        victim = out / file.relative_to(tmp_path / "whole")
        if lost:
            victim.unlink()
        else:
            victim.write_bytes(victim.read_bytes()[:9])
        outcomes.add(restored(out))
    gc.collect()
    assert outcomes == {(1, 1, 0), (3, 3, 0)}
