"""What is kept on the disk: a warm start traces nothing, and nothing stale or damaged runs."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jspec
from jspec.engine import compiler
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import Sizes
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.runtime import disk_cache, fingerprint
from tests.helpers import Constant, random_model

ROOT = Path(jspec.__file__).parent.parent
START = """
import json, sys, jax, jspec
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **details: events.append(details.get("fun_name")))
settings = dict(jax.config.values)
[result] = jspec.LLM(sys.argv[1], sys.argv[1], dtype="bfloat16", draft_tokens=2).generate([3], max_new_tokens=6)
assert all(jax.config.values[name] == value for name, value in settings.items())
print(json.dumps([result.tokens, result.stats.accepted, events]))
"""
CONSTRAINED_START = """
import json, sys, jax, jspec
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **details: events.append(details.get("fun_name")))
[result] = jspec.LLM(sys.argv[1], kernels=sys.argv[2]).generate([3], choices=[sys.argv[3]])
print(json.dumps([result.text, "jit(rounds)" in events]))
"""


@pytest.mark.slow
def test_a_warm_start_traces_nothing_and_a_changed_source_or_a_damaged_entry_is_compiled_again(chat_model, tmp_path):
    for package in ("jspec", "pallas_kernels"):
        shutil.copytree(ROOT / package, tmp_path / package)

    def start():
        environment = os.environ | {"JSPEC_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-c", START, chat_model]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True))

    tokens, accepted, events = start()
    assert "jit(rounds)" in events
    assert start() == [tokens, accepted, []]

    for entry in tmp_path.rglob("*.jspec"):
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
    assert start()[:2] == [tokens, accepted]

    source = tmp_path / "jspec/models/transformer.py"
    source.write_text(source.read_text().replace("if cap else logits", "if cap else -logits"))
    assert start()[0] != tokens


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.exhaustive)])
def test_a_constrained_program_is_stored_unless_it_holds_a_callback_of_jax(chat_model, tmp_path, kernels):
    def start(choice):
        environment = os.environ | {"JSPEC_CACHE": str(tmp_path)}
        command = [sys.executable, "-c", CONSTRAINED_START, chat_model, kernels, choice]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, text=True))

    assert start("first") == ["first", True]
    assert start("second") == ["second", kernels == "xla"]


def key_of(target, drafter):
    return compiler.Compiler(blueprint_of(target, drafter)).fingerprint


def test_the_fingerprint_follows_all_that_shapes_a_program_and_no_weight(monkeypatch):
    model = random_model()
    key = key_of(model, NGram())
    assert key == key_of(random_model(1).replace(config=dataclasses.replace(model.config, source="elsewhere")), NGram())
    others = [
        key_of(random_model(rope_theta=5.0), NGram()),
        key_of(random_model(rms_norm_eps=0.1), NGram()),
        key_of(random_model(0, jnp.bfloat16), NGram()),
        key_of(random_model(kernels="pallas"), NGram()),
        key_of(model, NGram(draft_tokens=2)),
        key_of(model, Vanilla(model)),
    ]
    with jax.default_matmul_precision("bfloat16"):
        others.append(key_of(model, NGram()))
    monkeypatch.setenv("XLA_FLAGS", "--another")
    others.append(key_of(model, NGram()))
    assert len({key, *others} - {None}) == 1 + len(others)


def test_a_users_drafter_has_no_fingerprint_and_nor_has_source_that_changed_after_the_import(monkeypatch):
    assert key_of(random_model(), Constant()) is None
    monkeypatch.setattr(fingerprint, "IMPORTED_AT", 0)
    assert fingerprint._source.__wrapped__() is None


def test_programs_of_one_text_that_read_different_arguments_are_not_confused():
    own = compiler.Compiler(blueprint_of(random_model(), Constant()))
    first, second = (own._obtain(None, lambda i=i: jax.jit(lambda both: both[i] + 1).lower([0, 0])) for i in (0, 1))
    assert (first([1, 5]), second([1, 5])) == (2, 6)


def test_an_entry_is_found_only_whole_and_under_its_own_key(monkeypatch, tmp_path):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))
    disk_cache.store("one", [1])
    [one] = tmp_path.rglob("*.jspec")
    disk_cache.store("two", [2])
    [two] = set(tmp_path.rglob("*.jspec")) - {one}
    assert (disk_cache.load("one"), disk_cache.load("two")) == ([1], [2])
    shutil.copy(one, two)
    one.write_bytes(one.read_bytes().replace(b"[1]", b"[3]"))
    assert (disk_cache.load("one"), disk_cache.load("two")) == (None, None)


def test_the_cache_keeps_to_its_limit_and_touches_nothing_else(monkeypatch, tmp_path):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))
    monkeypatch.setenv("JSPEC_CACHE_GB", "0.000035")
    (tmp_path / "notes.txt").write_bytes(bytes(50_000))
    for age, name in enumerate("abc"):
        disk_cache.store_bytes(name, bytes(10_000))
        os.utime(disk_cache._path(name), (age, age))
    assert disk_cache.load_bytes("a")
    disk_cache.store_bytes("d", bytes(10_000))
    assert [name for name in "abcd" if disk_cache.load_bytes(name)] == ["a", "c", "d"]
    assert (tmp_path / "notes.txt").exists()


def test_programs_that_are_no_longer_used_are_freed(monkeypatch):
    monkeypatch.setattr(compiler.Compiler, "_build", lambda self, sizes: object())
    own = compiler.Compiler(blueprint_of(random_model(), NGram()))
    for rows in range(2, 20):
        for sizes in (Sizes(1, 1, 1), Sizes(rows, 1, 1)):
            own.start(sizes).result()
    assert sorted(sizes.rows for sizes in own.ready()) == [1, *range(21 - compiler.MOST_SIZES, 20)]
