"""DFlash and DSpark checkpoints in the z-lab, SpecForge, speculators and DeepSpec formats."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from jspec.checkpoints.config import Raw, size, windows, with_defaults
from jspec.checkpoints.files import CALIBRATION, Checkpoint
from jspec.checkpoints.model import blaming
from jspec.checkpoints.network import (
    FIXED,
    Tensors,
    check_variant,
    flattened,
    layer_keys,
    load_network,
    marked_windows,
    network_settings,
    refuse_unknown_keys,
)
from jspec.methods.dflash import DFlash, DFlashConfig, DFlashNetwork
from jspec.methods.dspark import DSpark, DSparkConfig, DSparkNetwork
from jspec.models.transformer import Transformer
from jspec.runtime.validation import check_choice, check_integer, check_number

CALIBRATION_VERSION = 1
HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
TRAINING_KEYS = ("num_anchors", "loss_decay_gamma", "confidence_head_alpha")
BLOCK_KEYS = ("mask_token_id", "block_size", "sample_from_anchor", "is_causal", "causal", "attention_mode")
SECTION_KEYS = ("target_layer_ids", *BLOCK_KEYS, *FIXED, *HEAD_KEYS, *TRAINING_KEYS)


def read_dflash(checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> DFlash:
    with blaming(checkpoint):
        network = dflash_network(checkpoint.config, tensors, target)
    deepspec = not {"dflash_config", "speculators_model_type"} & checkpoint.config.keys()
    drafter = block_drafter(load_network(network, tensors, checkpoint.name, target, frozen_copies=deepspec))
    if isinstance(drafter, DSpark) and (calibration := checkpoint.json(CALIBRATION)):
        return drafter.replace(temperatures=_temperatures(calibration, drafter.draft_tokens, checkpoint.name))
    return drafter


def _temperatures(calibration: Raw, proposals: int, owner: str) -> np.ndarray:
    version, values = calibration.get("version"), calibration.get("temperatures")
    if version != CALIBRATION_VERSION:
        raise ValueError(f"{CALIBRATION} of {owner} has version {version!r}, and jspec reads {CALIBRATION_VERSION}")
    if not isinstance(values, list) or len(values) > proposals:
        raise ValueError(f"{CALIBRATION} of {owner} must list at most {proposals} temperatures")
    checked = [check_number(f"a temperature of {owner}", value, 0, above=True) for value in values]
    return np.array(checked + [1] * (proposals - len(values)), np.float32)


def dflash_network(raw: Raw, names: Collection[str], target: Transformer) -> DFlashNetwork:
    """The network that a config and its tensors' names describe, without values."""
    config = _config(raw, names, target)
    if isinstance(config, DSparkConfig):
        return DSparkNetwork(config, target.dtype, target.placement)
    return DFlashNetwork(config, target.dtype, target.placement)


def block_drafter(network: DFlashNetwork) -> DFlash:
    depth = network.config.proposals
    return (
        DSpark(network, draft_tokens=depth)
        if isinstance(network, DSparkNetwork)
        else DFlash(network, draft_tokens=depth)
    )


def _config(raw: Raw, names: Collection[str], target: Transformer) -> DFlashConfig:
    check_variant(raw)
    refuse_unknown_keys(raw.get("dflash_config") or {}, "dflash_config", SECTION_KEYS)
    layers, flat = with_defaults(layer_keys(raw) | {"is_causal": None}), flattened(raw)
    check_choice("attention_mode", str(flat.get("attention_mode", "gqa")).lower(), ("gqa", "mha"))
    if "speculators_model_type" in raw:
        streams = flat.get("aux_hidden_state_layer_ids") or []
        from_anchor = False  # its class says otherwise, but a file without the key is older than the key
    else:
        if any(windows(layers)):
            raise ValueError("sliding_window is implemented only for DFlash drafters in the speculators format")
        outputs = flat.get("target_layer_ids") or spread_layers(
            size(raw, "num_hidden_layers"), target.config.num_layers
        )
        streams = [layer + 1 for layer in outputs]
        deepspec = "dflash_config" not in raw and "markov_rank" in raw
        from_anchor = deepspec or bool(flat.get("projector_type") or flat.get("markov_rank"))
    predicts_next, causal = bool(flat.get("sample_from_anchor", from_anchor)), flat.get("is_causal", flat.get("causal"))
    each = marked_windows(layers) or windows(layers)

    settings, raw = network_settings(raw, layers, streams, names, target), flat
    settings |= {
        "layer": replace(settings["layer"], qk_norm=True),  # Qwen3's layer, whatever the target is
        "block_size": check_integer("block_size", raw.get("block_size"), 2 - predicts_next, 64),
        "mask_token": check_integer("mask_token_id", raw.get("mask_token_id"), 0, settings["vocab"] - 1),
        "predicts_next": predicts_next,
        "windows": each,
        "causal_windows": causal is None and any(each) and not raw.get("sliding_window_non_causal"),
        "causal": bool(causal),
    }
    rank, confident = check_integer("markov_rank", raw.get("markov_rank") or 0, 0), raw.get("enable_confidence_head")
    if not rank and not confident:
        return DFlashConfig(**settings)
    head = raw.get("markov_head_type") or "vanilla"
    check_choice("markov_head_type", head, ("vanilla", "gated", "rnn"))
    with_token = rank and raw.get("confidence_head_with_markov", True)
    reads = None if not confident else "hidden+token" if with_token else "hidden"
    return DSparkConfig(**settings, rank=rank, head=head, confidence=reads)  # type: ignore[arg-type]


def spread_layers(count: int, target_layers: int) -> list[int]:
    """The layers whose outputs a z-lab drafter reads when its config names none."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]
