"""EAGLE checkpoints in the SafeAILab, SpecForge, ModelOpt, speculators and DeepSpec formats.

Layer ids mean two things. SafeAILab and speculators count the stream that enters a layer, as we do. SpecForge,
ModelOpt and DeepSpec count the one that leaves it.
"""

from collections.abc import Collection
from dataclasses import replace

from jspec.checkpoints.config import Raw, size, windows, with_defaults
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.model import blaming
from jspec.checkpoints.network import (
    FIXED,
    Tensors,
    another_target,
    check_variant,
    flattened,
    layer_keys,
    load_network,
    marked_windows,
    network_settings,
    refuse_unknown_keys,
)
from jspec.methods.eagle import Eagle, Eagle1Network, Eagle3Network, EagleConfig
from jspec.models.transformer import Transformer

VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
UNREAD = ("next_layer_regular", "parallel_draft_heads_num_layers")  # by ModelOpt's own model, with one step


def read_eagle1(checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Eagle:
    with blaming(checkpoint):
        network = eagle1_network(checkpoint.config, tensors, target)
    return Eagle(load_network(network, tensors, checkpoint.name, target, frozen_copies=True))


def read_eagle3(checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Eagle:
    raw = checkpoint.config
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    with blaming(checkpoint):
        network = eagle3_network(raw, tensors, target)
        depth = chain_depth(raw)
    deepspec = "target_layer_ids" in raw
    return Eagle(load_network(network, tensors, checkpoint.name, target, frozen_copies=deepspec), draft_tokens=depth)


def chain_depth(raw: Raw) -> int:
    proposals = (raw.get("speculators_config") or {}).get("proposal_methods") or [{}]
    return size(raw, "ttt_length", proposals[0].get("speculative_tokens") or Eagle.draft_tokens)


def eagle1_network(raw: Raw, names: Collection[str], target: Transformer) -> Eagle1Network:
    """The network that a config and its tensors' names describe, without values."""
    # These keys tell EAGLE-3 from EAGLE-1, in ModelOpt's configs.
    check_variant(raw, but=("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_aux_hidden_state"))
    settings = network_settings(raw, _as_llama(raw), [target.config.num_layers], names, target)
    settings["layer"] = replace(settings["layer"], qkv_bias=bool(raw.get("qkv_bias")))
    config = EagleConfig(**settings, fc_bias=bool(raw.get("bias", True)))
    return Eagle1Network(config, target.dtype, target.placement)


def eagle3_network(raw: Raw, names: Collection[str], target: Transformer) -> Eagle3Network:
    check_variant(raw)
    refuse_unknown_keys(raw.get("eagle_config") or {}, "eagle_config", (LAYER_IDS, *FIXED, *VARIANTS, *UNREAD))
    if "transformer_layer_config" in raw:
        layers = with_defaults({"model_type": "llama"} | layer_keys(raw))
        each = marked_windows(layers)
    else:
        # DeepSpec builds the target's kind of layer, and forks of the others do too: their tensors show it.
        qwen2 = not raw.get("attention_bias") and any("q_proj.bias" in name for name in names)
        own_kind = "target_layer_ids" in raw or qwen2 or any("q_norm" in name for name in names)
        layers, each = _without_window(with_defaults({"model_type": "llama"} | raw)) if own_kind else _as_llama(raw), ()
    settings = network_settings(raw, layers, _streams(raw, target.config.num_layers), names, target)
    settings.update({flag: bool(flattened(raw).get(flag)) for flag in VARIANTS}, own_head=True)
    return Eagle3Network(EagleConfig(**settings, windows=each if any(each) else ()), target.dtype, target.placement)


def _as_llama(raw: Raw) -> Raw:
    """SafeAILab, SpecForge and ModelOpt build a Llama layer with Llama's defaults, whatever `model_type` says."""
    return _without_window(with_defaults(raw | {"model_type": "llama"}))


def _without_window(raw: Raw) -> Raw:
    # These trainers differ in how they would apply a window, so one that is switched on is never guessed at.
    if any(windows(raw)) or raw.get("use_sliding_window"):
        raise ValueError("sliding_window is implemented only for EAGLE-3 drafters in the speculators format")
    return raw


def _streams(raw: Raw, target_layers: int) -> list[int]:
    flat = flattened(raw)
    if outputs := flat.get("target_layer_ids") or (raw.get("eagle_config") or {}).get(LAYER_IDS):
        return [layer + 1 for layer in outputs]
    if inputs := flat.get(LAYER_IDS):
        return list(inputs)
    if target_layers < 7:
        raise another_target(f"its three default layers need a target of 7 or more, and this one has {target_layers}")
    return [2, target_layers // 2, target_layers - 3]
