"""Writes others' formats: speculators for EAGLE-3, DFlash and DSpark, SafeAILab for EAGLE-1, and transformers'."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save

from jspec.checkpoints.config import Raw, transformer_config
from jspec.checkpoints.dflash import CALIBRATION_VERSION
from jspec.checkpoints.eagle import VARIANTS
from jspec.checkpoints.files import CALIBRATION, SMALL_FILES, Checkpoint, write_whole
from jspec.checkpoints.model import canonical_tensors, read_config, stored_config
from jspec.checkpoints.names import published_names
from jspec.checkpoints.network import EXPORT, EXPORT_VERSION
from jspec.methods.dflash import DFlashConfig
from jspec.methods.dspark import DSparkConfig
from jspec.methods.eagle import Eagle1Network
from jspec.models.config import TransformerConfig
from jspec.models.rotary import Rotary

Values = dict[str, np.ndarray]
ARCHITECTURES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}


def write_model(folder: Path, raw: Raw, config: TransformerConfig, values: Values, dtype: DTypeLike) -> None:
    """With the tokenizer of the checkpoint that the model came from."""
    raw = _text_model(raw)
    for name in SMALL_FILES:
        if name != "config.json" and config.source and (file := Path(config.source) / name).is_file():
            write_whole(folder / name, file.read_bytes())
    _write(folder, raw, published_names(values, raw["model_type"]), dtype)


def with_layers(raw: Raw, kept: Sequence[int]) -> Raw:
    """A model's config with only these of its layers."""
    raw, windows = _text_model(raw), transformer_config(raw).windows
    changes: Raw = {"n_layer" if raw["model_type"] == "gpt2" else "num_hidden_layers": len(kept)}
    if "layer_types" in raw or len(set(windows)) > 1:
        changes["layer_types"] = ["sliding_attention" if windows[index] else "full_attention" for index in kept]
    return raw | changes


def _text_model(raw: Raw) -> Raw:
    if raw["model_type"] != "gemma3":
        return raw
    return raw["text_config"] | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}


def write_drafter(
    folder: Path,
    network: Any,
    values: Values,
    depth: int,
    target: Checkpoint,
    temperatures: Sequence[float] | None = None,
) -> None:
    config, theirs = network.config, stored_config(target)
    layers, tensors = _layers(config, theirs.max_positions), canonical_tensors(target, theirs)
    if isinstance(network, Eagle1Network):
        raw = layers | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        raw |= {"bias": config.fc_bias, "qkv_bias": config.layer.qkv_bias}
        borrowed = {}
    else:
        raw = _speculator(config, depth, target, layers)
        head = tensors.get("lm_head.weight", tensors["embed_tokens.weight"])
        borrowed = {} if config.own_head else {"lm_head.weight": head.whole()}
    if not config.own_embedding and (isinstance(network, Eagle1Network) or config.embedding_scale != 1):
        table = tensors["embed_tokens.weight"].whole()
        borrowed["embed_tokens.weight"] = table.astype(np.float32) * config.embedding_scale
    if "d2t" in values:
        ids = np.arange(config.draft_vocab) + values["d2t"]
        values = values | {"d2t": values["d2t"].astype(np.int64), "t2d": np.isin(np.arange(config.vocab), ids)}
    (folder / CALIBRATION).unlink(missing_ok=True)
    _write(folder, raw | {EXPORT: EXPORT_VERSION}, values | borrowed, network.dtype)
    if temperatures is not None:
        _write_json(folder / CALIBRATION, {"version": CALIBRATION_VERSION, "temperatures": list(temperatures)})


def _speculator(config: Any, depth: int, target: Checkpoint, layers: Raw) -> Raw:
    kind = "dspark" if isinstance(config, DSparkConfig) else "dflash" if isinstance(config, DFlashConfig) else "eagle3"
    proposal = {"proposal_type": "greedy", "speculative_tokens": depth, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    raw = {
        "architectures": [ARCHITECTURES[kind]],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target.name, "architectures": target.config.get("architectures") or []},
        },
        "draft_vocab_size": config.draft_vocab,
        "target_hidden_size": config.feature_width,
        "num_target_layers": read_config(target).num_layers,
    }
    if kind == "eagle3":
        flags = {flag: getattr(config, flag) for flag in VARIANTS}
        layers = layers | {"num_aux_hidden_states": len(config.feature_layers)}  # vLLM reads it only here
        return (
            raw
            | flags
            | {"transformer_layer_config": layers, "eagle_aux_hidden_state_layer_ids": config.feature_layers}
        )
    raw |= {
        "transformer_layer_config": layers | ({"is_causal": True} if config.causal else {}),
        "aux_hidden_state_layer_ids": config.feature_layers,
        "block_size": config.block_size,
        "mask_token_id": config.mask_token,
        "sample_from_anchor": config.predicts_next,
        "sliding_window_non_causal": not (config.causal or config.causal_windows),  # vLLM applies it to all layers
    }
    if kind == "dspark":
        raw |= {"markov_rank": config.rank, "markov_head_type": config.head}
        raw |= {
            "enable_confidence_head": config.confidence is not None,
            "confidence_head_with_markov": config.confidence == "hidden+token",
        }
    return raw


def _layers(config: Any, max_positions: int) -> Raw:
    layer, windows = config.layer, config.windows or (None,) * config.num_layers
    raw = {
        "model_type": "qwen3" if layer.qk_norm else "qwen2" if layer.qkv_bias != layer.output_bias else "llama",
        "vocab_size": config.vocab,
        "hidden_size": layer.width,
        "intermediate_size": layer.mlp_width,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.head_dim,
        "hidden_act": {"gelu": "gelu_pytorch_tanh", "exact gelu": "gelu"}.get(layer.activation, layer.activation),
        "rms_norm_eps": layer.norm_eps,
        "attention_bias": layer.output_bias,
        "mlp_bias": layer.mlp_bias,
        "max_position_embeddings": max_positions,
        "rope_theta": config.rotary.base,
        "rope_scaling": _scaling(config.rotary),
        "tie_word_embeddings": False,
        # Without these, some versions of SGLang run a block causally.
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
    }
    if any(windows):
        raw |= {"sliding_window": max(filter(None, windows)), "use_sliding_window": True}
    return raw


def _scaling(rotary: Rotary) -> Raw | None:
    scaled = {"rope_type": rotary.scaling, "factor": rotary.factor}
    ramped, (few, many) = scaled | {"original_max_position_embeddings": rotary.original_positions}, rotary.turns
    yarn = {"beta_slow": few, "beta_fast": many, "truncate": rotary.round_ramp, "attention_factor": rotary.magnitude}
    llama3 = {"low_freq_factor": few, "high_freq_factor": many}
    return {"default": None, "linear": scaled, "llama3": ramped | llama3, "yarn": ramped | yarn}[rotary.scaling]


def _write(folder: Path, raw: Raw, values: Values, dtype: DTypeLike) -> None:
    def stored(name: str, x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x, x.dtype if x.dtype.kind in "ib" or "noise_encoder." in name else dtype)

    tensors = {name: stored(name, x) for name, x in values.items()}
    write_whole(folder / "model.safetensors", save(tensors, {"format": "pt"}))
    _write_json(folder / "config.json", raw | dict.fromkeys(("dtype", "torch_dtype"), np.dtype(dtype).name))


def _write_json(path: Path, content: Raw) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())
