"""The file of a drafter's shared state: what it is refused for, and what it never overwrites."""

import jax.numpy as jnp
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jspec
from jspec.methods.shared.saved_state import STATE_FILE, with_saved_state, write_state
from tests.engine.successors import Successors
from tests.helpers import random_model, write_chat_model, write_tokenizer


@pytest.fixture(scope="module")
def target(chat_model):
    return jspec.load_model(chat_model)


def table(target, token):
    return Successors().start_shared(target)._replace(following=jnp.full(target.config.vocab, token, jnp.int32))


@pytest.fixture
def saved(target, tmp_path):
    write_state(tmp_path / "table", table(target, 5), target, set())
    return tmp_path / "table"


def test_a_table_comes_back_as_it_was_saved(target, saved):
    assert (with_saved_state(Successors(), saved, target).start_shared(target).following == 5).all()


def test_a_table_for_another_vocabulary_is_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="vocabulary of '258' tokens, not 32"):
        with_saved_state(Successors(), saved, random_model())
    other = write_tokenizer(write_chat_model(tmp_path / "other"), reverse=True)
    with pytest.raises(ValueError, match="another tokenizer"):
        with_saved_state(Successors(), saved, jspec.load_model(other))


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:-1] + b"\x07", lambda x: b""])
def test_a_damaged_table_is_refused(target, saved, damage):
    path = saved / STATE_FILE
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{STATE_FILE} is damaged"):
        with_saved_state(Successors(), saved, target)


def test_a_newer_version_is_refused(target, saved):
    path = saved / STATE_FILE
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | {"jspec_state_version": "2"})
    with pytest.raises(ValueError, match=r"version 2.*upgrade jspec"):
        with_saved_state(Successors(), saved, target)


def test_another_drafters_state_is_refused(target, tmp_path):
    write_state(tmp_path, {"following": jnp.zeros(3)}, target, set())
    with pytest.raises(ValueError, match="does not fit Successors"):
        with_saved_state(Successors(), tmp_path, target)


def test_it_overwrites_neither_a_model_nor_a_table_that_it_does_not_know(target, saved, chat_model):
    with pytest.raises(FileExistsError, match="a model's files"):
        write_state(chat_model, table(target, 6), target, set())
    before = (saved / STATE_FILE).read_bytes()
    with pytest.raises(FileExistsError, match="neither loaded nor saved"):
        write_state(saved, table(target, 6), target, set())
    assert (saved / STATE_FILE).read_bytes() == before
