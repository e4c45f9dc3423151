import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from safetensors.numpy import save_file

import jspec
from jspec.checkpoints.config import transformer_config
from jspec.models.weights import to_tensors
from tests.helpers import TINY, read_checkpoint, write_chat_model, write_checkpoint, write_model, write_tokenizer
from tests.stderr import messages


@pytest.fixture
def parts(tmp_path):
    return read_checkpoint(write_model(tmp_path / "original"))


def test_shards_load_as_one_file_does_and_known_leftovers_are_ignored(parts, tmp_path):
    config, tensors = parts
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name, weight in to_tensors(jspec.load_model(tmp_path)).items():
        np.testing.assert_array_equal(weight, tensors.get(name, tensors.get(f"model.{name}")))
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(OSError, match=r"lacks part-1\.safetensors"):
        jspec.load_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1, 2]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "malformed"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_window"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 40}, r"down_proj.weight .* \(32, 48\).*\(32, 40\)"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"num_hidden_layers": 1}, "unknown tensors: layers.1"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(parts, tmp_path, changes, named):
    with pytest.raises(ValueError, match=named):
        jspec.load_model(write_checkpoint(tmp_path, parts[0] | changes, parts[1]))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors of .* is damaged"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", lambda data: data[:-5], "config.json of .* is damaged"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_a_damaged_or_missing_file_is_named(tmp_path, file, damage, message):
    path = write_model(tmp_path) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises((OSError, ValueError), match=message):
        jspec.load_model(tmp_path)


def test_a_tied_config_with_a_head_of_its_own_uses_that_head(parts, tmp_path):
    config, tensors = parts[0] | {"tie_word_embeddings": True}, parts[1]
    model = jspec.load_model(write_checkpoint(tmp_path, config, tensors))
    for loaded in (model, jspec.LLM(tmp_path).target, jspec.load_drafter(tmp_path, model).model):
        np.testing.assert_array_equal(loaded.head.weight[...], tensors["lm_head.weight"])
    copied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    assert jspec.load_model(write_checkpoint(tmp_path, config, copied)).lm_head is None


def test_what_other_tools_leave_in_a_folder_is_passed_over(parts, tmp_path):
    left = {
        "v_head.summary.weight": np.ones((1, 32), np.float32),
        "model.rotary_emb.cos_cached": np.ones(4, np.float32),
    }
    write_checkpoint(tmp_path, parts[0] | {"architectures": ["LlamaModel"]}, parts[1] | left)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    np.testing.assert_array_equal(jspec.load_model(tmp_path).head.weight[...], parts[1]["lm_head.weight"])


@pytest.mark.parametrize(
    ("changes", "positions"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 128),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "original_max_position_embeddings": 32}}, 64),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 256),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 64),
        ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 64),
    ],
)
def test_scaled_rope_stretches_the_context(changes, positions):
    assert transformer_config(TINY | {"max_position_embeddings": 64} | changes).max_positions == positions


def test_threads_may_load_the_first_tokenizers_at_once(chat_model):
    script = f"""
from concurrent.futures import ThreadPoolExecutor
from jspec.checkpoints.tokenizer import load_tokenizer
print([len(tokenizer) for tokenizer in ThreadPoolExecutor(4).map(load_tokenizer, [{str(chat_model)!r}] * 4)])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[258, 258, 258, 258]\n"


def test_a_drafter_with_another_tokenizer_of_the_same_size_is_refused(chat_model, tmp_path):
    other = write_tokenizer(write_chat_model(tmp_path), reverse=True)
    with pytest.raises(ValueError, match="another tokenizer"):
        jspec.LLM(chat_model, other)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("model", "reachable", "message"),
    [
        ("someone/gated", True, "is gated: accept its terms"),
        ("someone/absent", True, "check the spelling"),
        ("someone/model", False, "check the network"),
    ],
)
def test_trouble_with_the_hub_is_one_line(tmp_path, model, reachable, message):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        if reachable:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        else:
            server.server_close()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "jspec.generate", "--model", model, "Hi"]
        done = subprocess.run(command, env=os.environ | hub | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True)
        if reachable:
            server.shutdown()
    [line] = messages(done.stderr)
    assert (done.returncode, done.stdout) == (2, "")
    assert model in line
    assert message in line
