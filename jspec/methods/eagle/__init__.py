"""EAGLE's entries. Its checkpoints come in the SafeAILab, SpecForge, ModelOpt, speculators and DeepSpec formats.

Layer ids mean two things. SafeAILab and speculators count the stream that enters a layer, as we do. SpecForge,
ModelOpt and DeepSpec count the one that leaves it. Ids at the top of a config, where vLLM reads them, are always of
the first kind. In either, the last stream is taken before the final norm.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw, windows
from jspec.decoding.drafter import Drafter
from jspec.methods.eagle import losses
from jspec.methods.eagle.drafter import Eagle, Eagle1Network, Eagle3Network, EagleConfig
from jspec.methods.recipe import Recipe
from jspec.methods.shared import formats, writers
from jspec.methods.shared.features import FeatureMethod, few_streams
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer

VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
UNREAD = ("next_layer_regular", "parallel_draft_heads_num_layers")  # by ModelOpt's own model, with one step
OF_EAGLE_3 = ("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_aux_hidden_state")  # in ModelOpt


class EagleMethod(FeatureMethod):
    drafter = Eagle
    architecture_words = ("Eagle3", "Eagle")

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> EagleConfig:
        return EagleConfig(**vars(super().design(recipe, target, occurrences)))


class Eagle1Method(EagleMethod):
    """EAGLE-2 has the same weights. They are written in SafeAILab's format."""

    name, network, settings = "eagle1", Eagle1Network, ("feature_noise",)
    loss = staticmethod(losses.eagle1_loss)

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        is_named = any("eagle" in architecture.lower() for architecture in raw.get("architectures") or ())
        return is_named or "fc.weight" in names  # its config is most often that of a plain Llama

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> EagleConfig:
        formats.check_variant(raw, but=OF_EAGLE_3)
        settings = formats.network_settings(raw, _as_llama(raw), [target.config.num_layers], names, target)
        settings["layer"] = replace(settings["layer"], qkv_bias=bool(raw.get("qkv_bias")))
        return EagleConfig(**settings, fc_bias=bool(raw.get("bias", True)))

    def copies_embedding(self, raw: Raw) -> bool:
        return True

    def stored_copy(self, config: EagleConfig) -> str:
        return "embed_tokens.weight"

    def config_keys(self, config: EagleConfig, common: Raw) -> Raw:
        llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        return common[formats.LAYERS] | llama | {"bias": config.fc_bias, "qkv_bias": config.layer.qkv_bias}


class Eagle3Method(EagleMethod):
    name, network, feature_matrix = "eagle3", Eagle3Network, "fc.weight"
    loss = staticmethod(losses.eagle3_loss)
    obstacles = staticmethod(formats.speculator_obstacles)

    def default_streams(self, target_layers: int) -> tuple[int, ...]:
        return few_streams(target_layers) or tuple(_streams({}, target_layers))

    def first_weight(self, name: str, shape: tuple[int, ...], random: Any, theirs: Callable[[str], Any]) -> np.ndarray:
        # `fc` is the residual stream, which the layer could not move if it started at full size.
        return super().first_weight(name, shape, random, theirs) * (0.2 if name == "fc.weight" else 1)

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        fuses = any(name.startswith(("midlayer.", "layers.0.hidden_norm")) for name in names)
        is_named = any("eagle3" in architecture.lower() for architecture in raw.get("architectures") or ())
        if formats.flattened(raw).get("use_aux_hidden_state") is False:  # ModelOpt gives its EAGLE-1 that name too
            is_named = False
        has_keys = bool({"draft_vocab_size", "ttt_length"} & raw.keys())
        return super().recognises(raw, names) or fuses or is_named or has_keys

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> EagleConfig:
        formats.check_variant(raw)
        formats.refuse_unknown_keys(raw, "eagle_config", (LAYER_IDS, *VARIANTS, *UNREAD))
        each: tuple[int | None, ...] = ()
        if formats.LAYERS in raw:
            layers = _as_own_type(formats.layer_keys(raw))
            each = formats.marked_windows(layers)
        else:
            # DeepSpec builds the target's kind of layer, and forks of the others do too: their tensors show it.
            qwen2 = not raw.get("attention_bias") and any("q_proj.bias" in name for name in names)
            own_kind = "target_layer_ids" in raw or qwen2 or any("q_norm" in name for name in names)
            layers = _without_window(_as_own_type(raw)) if own_kind else _as_llama(raw)
        streams = _streams(raw, target.config.num_layers)
        settings = formats.network_settings(raw, layers, streams, names, target, before_norm=True)
        settings.update({flag: bool(formats.flattened(raw).get(flag)) for flag in VARIANTS}, own_head=True)
        return EagleConfig(**settings, windows=each if any(each) else ())

    def copies_embedding(self, raw: Raw) -> bool:
        return "target_layer_ids" in raw  # DeepSpec's

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        return super().read(checkpoint, {n.replace("midlayer.", "layers.0."): x for n, x in tensors.items()}, target)

    def config_keys(self, config: EagleConfig, common: Raw) -> Raw:
        common[formats.LAYERS]["num_aux_hidden_states"] = len(config.feature_layers)  # vLLM reads it only here
        flags = {flag: getattr(config, flag) for flag in VARIANTS}
        return {"architectures": ["Eagle3DraftModel"], **common, **flags, LAYER_IDS: config.feature_layers}


def _as_llama(raw: Raw) -> Raw:
    """SafeAILab, SpecForge and ModelOpt build a Llama layer with Llama's defaults, whatever `model_type` says."""
    return _without_window(writers.as_built(raw, "llama"))


def _as_own_type(layers: Raw) -> Raw:
    """DeepSpec builds dense Qwen3 layers for Qwen3's mixtures and successors too, and leaves their type."""
    model_type = layers.get("model_type", "llama")
    return writers.as_built(layers, "qwen3" if model_type.startswith("qwen3") else model_type)


def _without_window(raw: Raw) -> Raw:
    # These trainers differ in how they would apply a window, so one that is switched on is never guessed at.
    if any(windows(raw)) or raw.get("use_sliding_window"):
        raise ValueError("sliding_window is implemented only for EAGLE-3 drafters in the speculators format")
    return raw


def _streams(raw: Raw, target_layers: int) -> list[int]:
    flat = formats.flattened(raw)
    if outputs := flat.get("target_layer_ids"):
        return [layer + 1 for layer in outputs]
    if inputs := raw.get(LAYER_IDS):
        return list(inputs)
    if outputs := (raw.get("eagle_config") or {}).get(LAYER_IDS):
        if target_layers in outputs:  # no layer has that number, so these cannot count outputs
            return list(outputs)
        return [layer + 1 for layer in outputs]
    if inputs := flat.get(LAYER_IDS):
        return list(inputs)
    if target_layers < 7:
        raise formats.another_target(f"its default layers need a target of 7 or more, and this one has {target_layers}")
    return [2, target_layers // 2, target_layers - 3]
