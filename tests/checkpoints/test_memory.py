"""Weights that cannot fit are refused before they are fetched or read."""

import json
from types import SimpleNamespace

import jax
import psutil
import pytest

import jspec
from jspec.checkpoints import memory
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.model import empty_model
from jspec.runtime import host_memory
from tests.helpers import write_model
from tests.parity import make_quantized

# 20 billion weights, which take 40.0 GB in bfloat16.
LARGE = {"model_type": "llama", "vocab_size": 131072, "hidden_size": 6144, "intermediate_size": 19800}
LARGE |= {"num_hidden_layers": 40, "num_attention_heads": 48, "num_key_value_heads": 12, "dtype": "bfloat16"}
FITS = FileNotFoundError, "has no weights"  # the next complaint about a folder that holds only a config


@pytest.fixture
def room(monkeypatch):
    return lambda size: monkeypatch.setattr(host_memory, "most_bytes", lambda: int(size))


def config_only(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LARGE | changes))
    return folder


def size_of(model):
    return sum(x.nbytes for x in jax.tree.leaves(model))


def test_40_gb_are_refused_on_24_with_the_sizes_and_the_ways_out(tmp_path, room):
    room(24e9)
    sizes = r"needs at least 40\.0 GB .* has 24\.0 GB free: "
    sizes += r".*'int8' \(about 22\.0 GB\).*'int4' \(about 12\.8 GB\).*mesh"
    for load in (jspec.LLM, jspec.load_model):
        with pytest.raises(ValueError, match=sizes):
            load(config_only(tmp_path))


@pytest.mark.parametrize(
    ("changes", "settings", "gigabytes", "outcome"),
    [
        ({}, {"quantize": "int8"}, 24, FITS),
        ({}, {"quantize": "int8"}, 20, (ValueError, "free: give LLM quantize='int4'")),
        ({}, {"mesh": {"tensor": 2}}, 24, (ValueError, "40.0 GB")),  # a CPU's devices share its memory
        ({}, {"mesh": {"data": 2}}, 41, FITS),
        ({"dtype": "float16"}, {}, 60, (ValueError, "79.9 GB .* dtype='bfloat16'")),
        ({"dtype": "float16"}, {"dtype": "bfloat16"}, 60, FITS),
        ({"dtype": None}, {}, 60, FITS),  # only its tensors can tell
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, {}, 16, FITS),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, 16, (ValueError, "20.8 GB")),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, {}, 16, FITS),
    ],
)
def test_the_config_is_judged_as_it_would_be_held(changes, settings, gigabytes, outcome, tmp_path, room):
    room(gigabytes * 1e9)
    with pytest.raises(outcome[0], match=outcome[1]):
        jspec.LLM(config_only(tmp_path, **changes), **settings)


def test_an_accelerator_holds_only_its_share(tmp_path, monkeypatch):
    chip = SimpleNamespace(memory_stats=lambda: {"bytes_limit": int(26e9), "bytes_in_use": int(2e9)})
    free = memory._free_on_device(chip)
    monkeypatch.setattr(memory, "_is_host", lambda placement: False)
    monkeypatch.setattr(memory, "_free_on_device", lambda device: free)
    with pytest.raises(ValueError, match=r"40\.0 GB .* 24\.0 GB free.*'tensor': 2"):
        jspec.load_model(config_only(tmp_path), mesh={"data": 2})
    for axis in ("tensor", "pipeline"):
        with pytest.raises(FITS[0], match=FITS[1]):
            jspec.load_model(tmp_path, mesh={axis: 2})


def test_shapes_alone_need_no_room(tmp_path, room):
    room(0)
    outline = abstract(empty_model(Checkpoint(config_only(tmp_path)), "auto", None, "xla"))
    assert outline.lm_head.weight.shape == (131072, 6144)


@pytest.mark.parametrize("case", ["awq", "gptq-desc-act", "modelopt-mixed"])
def test_the_tensors_are_judged_to_the_byte(case, tmp_path, room):
    make_quantized.write(case, tmp_path)
    size = size_of(jspec.load_model(tmp_path, mesh={"tensor": 2}))
    room(size - 1)
    with pytest.raises(ValueError, match="needs at least"):
        jspec.load_model(tmp_path, mesh={"tensor": 2})
    room(size)
    jspec.load_model(tmp_path, mesh={"tensor": 2})


def test_a_refusal_names_a_matrix_that_the_mesh_has_widened(tmp_path, room):
    make_quantized.write("gptq-desc-act", tmp_path)
    room(size_of(jspec.load_model(tmp_path)))
    with pytest.raises(ValueError, match=r"mlp\.down_proj .* float32.* tensor axis"):
        jspec.load_model(tmp_path, mesh={"tensor": 2})


def test_a_drafter_cannot_count_on_the_room_of_a_target_that_is_still_being_read(tmp_path, room):
    target = jspec.load_model(write_model(tmp_path))
    room(1.5 * size_of(target))
    with memory.reserving(target, target, "the target", None, []), pytest.raises(ValueError, match="a smaller drafter"):
        jspec.load_drafter(tmp_path, target)
    jspec.load_drafter(tmp_path, target)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "prefix"),
    [
        ("0::/", "", "memory.max", "memory.current", ""),
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("5:cpu:/\n4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
    ids=["container", "job", "version 1"],
)
def test_a_control_group_limits_the_memory(membership, folder, limit, usage, prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=9000, available=8000))
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (9000, 8000)
    (tmp_path / "membership").write_text(membership)
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / folder / limit).write_text("1000\n")
    (tmp_path / folder / usage).write_text("700\n")
    # Shared memory is counted under `file`, but cannot be taken back.
    (tmp_path / folder / "memory.stat").write_text(f"file 500\n{prefix}active_file 30\n{prefix}inactive_file 70\n")
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (1000, 400)
