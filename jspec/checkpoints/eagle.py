"""EAGLE checkpoints in the SafeAILab, SpecForge, speculators and DeepSpec formats.

Layer ids mean two things. SafeAILab and speculators count the stream that enters a layer, as we do. SpecForge and
DeepSpec count the one that leaves it.
"""

from collections.abc import Collection
from dataclasses import replace

from jspec.checkpoints.config import Raw, refuse_other_values, size, windows, with_defaults
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.model import blaming
from jspec.checkpoints.network import Tensors, another_target, load_network, network_settings, refuse_unknown_keys
from jspec.drafters.eagle import Eagle, Eagle1Network, Eagle3Network, EagleConfig
from jspec.models.transformer import Transformer

VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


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
    settings = network_settings(raw, _layers(raw), [target.config.depth], names, target)
    # The authors' code builds a Llama layer, whatever `model_type` says.
    settings["layer"] = replace(settings["layer"], qk_norm=False, qkv_bias=bool(raw.get("qkv_bias")))
    config = EagleConfig(**settings, fc_bias=bool(raw.get("bias", True)))
    return Eagle1Network(config, target.dtype, target.placement)


def eagle3_network(raw: Raw, names: Collection[str], target: Transformer) -> Eagle3Network:
    layers = _layers(raw.get("transformer_layer_config", raw))
    settings = network_settings(raw, layers, _streams(raw, target.config.depth), names, target)
    settings.update({flag: bool(raw.get(flag)) for flag in VARIANTS}, own_head=True)
    return Eagle3Network(EagleConfig(**settings), target.dtype, target.placement)


def _layers(raw: Raw) -> Raw:
    raw = with_defaults({"model_type": "llama"} | raw)
    # Trainers differ in how they would apply a window, so one that is switched on is never guessed at.
    if any(windows(raw)) or raw.get("use_sliding_window"):
        raise ValueError("sliding_window is not implemented for EAGLE drafters")
    return raw


def _streams(raw: Raw, target_depth: int) -> list[int]:
    specforge = raw.get("eagle_config") or {}
    known = (
        "eagle_aux_hidden_state_layer_ids",
        "use_aux_hidden_state",
        "use_input_layernorm_in_first_layer",
        "use_last_layernorm",
    )
    refuse_unknown_keys(specforge, "eagle_config", known)
    refuse_other_values(specforge, dict.fromkeys(known[1:], True))
    if outputs := raw.get("target_layer_ids") or specforge.get("eagle_aux_hidden_state_layer_ids"):
        return [layer + 1 for layer in outputs]
    if inputs := raw.get("eagle_aux_hidden_state_layer_ids"):
        return list(inputs)
    if target_depth < 7:
        raise another_target(f"its three default layers need a target of 7 or more, and this one has {target_depth}")
    return [2, target_depth // 2, target_depth - 3]
