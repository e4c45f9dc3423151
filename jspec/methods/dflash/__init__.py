"""DFlash's entry. Its checkpoints, and DSpark's, come in the z-lab, speculators and DeepSpec formats.

SpecForge and ModelOpt write z-lab's, with keys of their own.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from jspec.checkpoints.keys import SLIDING, Raw, size, windows
from jspec.methods.dflash import losses
from jspec.methods.dflash.drafter import DFlash, DFlashConfig, DFlashNetwork
from jspec.methods.recipe import Recipe
from jspec.methods.shared import formats, writers
from jspec.methods.shared.features import STREAMS, FeatureMethod, few_streams
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Layer, Transformer
from jspec.runtime.validation import check_choice, check_integer, check_number

HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
MODELOPT_KEYS = ("shift_label", "use_confidence_head")
WINDOW_KEYS = ("use_swa", "swa_window_size")
TRAINING_KEYS = ("num_anchors", "loss_decay_gamma", "confidence_head_alpha")
BLOCK_KEYS = ("mask_token_id", "block_size", "sample_from_anchor", "is_causal", "causal", "attention_mode")
SCALES = {"input_scale": "input_embedding_scale", "output_scale": "output_multiplier"}
SCALES |= {"soft_cap": "final_logit_softcapping"}


class DFlashMethod(FeatureMethod):
    name = "dflash"
    network: Any = DFlashNetwork
    drafter: Any = DFlash
    architecture_words = ("DFlash2", "DFlash", "DSpark", "JetSpec")
    settings = (*FeatureMethod.settings, "window", "loss_decay")
    layers, in_blocks, feature_matrix = 2, True, "fc.weight"
    predicts_next = False  # each paper's own convention
    own_keys: tuple[str, ...] = ()  # of a successor, in `dflash_config`
    always_z_lab = False  # whether it is written in that format even where a speculator could hold it
    loss: Any = staticmethod(losses.loss)

    def default_streams(self, target_layers: int) -> tuple[int, ...]:
        return few_streams(target_layers) or tuple(layer + 1 for layer in spread_layers(5, target_layers))

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> DFlashConfig:
        plain, rarest = super().design(recipe, target, occurrences), target.vocab - 1 - int(occurrences[::-1].argmin())
        plain = replace(plain, layer=replace(plain.layer, qk_norm=True), windows=(recipe.window,) * plain.num_layers)
        return DFlashConfig(
            **vars(plain),
            block_size=recipe.depth + (not self.predicts_next),
            mask_token=rarest,
            predicts_next=self.predicts_next,
            moving_windows=recipe.window is not None,
        )

    def adapted(self, network: Any, recipe: Recipe) -> Any:
        """A successor's backbone will do too, if its layers are plain."""
        if not isinstance(network, DFlashNetwork) or type(network.layers[0]) is not Layer:
            return None
        return DFlashConfig(**{name: getattr(network.config, name) for name in DFlashConfig.__dataclass_fields__})

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        if kind := raw.get(formats.KIND):
            return kind in ("dflash", self.name)
        if {"dflash_config", "markov_rank"} & raw.keys():
            return True
        return "block_size" in raw and ("mask_token_id" in raw or "fc.weight" in names)

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> DFlashConfig:
        formats.check_variant(raw, but=("causal_head", *WINDOW_KEYS, *SCALES.values()))
        known = ("target_layer_ids", *BLOCK_KEYS, *HEAD_KEYS, *MODELOPT_KEYS, *TRAINING_KEYS, *self.own_keys)
        formats.refuse_unknown_keys(raw, "dflash_config", known)
        layers = _layers(raw)
        flat = formats.flattened(raw)
        check_choice("attention_mode", str(flat.get("attention_mode", "gqa")).lower(), ("gqa", "mha"))
        if formats.KIND in raw:
            streams = flat.get(STREAMS) or []
            each = formats.marked_windows(layers) or windows(layers)
            from_anchor = False  # its class says otherwise, but a file without the key is older than the key
        else:
            spread = spread_layers(size(raw, "num_hidden_layers"), target.config.num_layers)
            streams = [layer + 1 for layer in flat.get("target_layer_ids") or spread]
            each = windows(layers)
            deepspec = _is_deepspec(raw)
            if deepspec and any(each):
                raise ValueError("sliding_window is implemented only in the z-lab and speculators formats")
            from_anchor = deepspec or bool(flat.get("projector_type") or flat.get("markov_rank"))
        predicts_next = bool(flat.get("sample_from_anchor", flat.get("shift_label", from_anchor)))
        causal = flat.get("causal_head") or flat.get("is_causal", flat.get("causal"))
        if causal is None and flat.get("use_swa"):
            causal = False
        qwen3 = layers | {"model_type": "qwen3"}
        settings = formats.network_settings(raw, qwen3, streams, names, target, before_norm=formats.KIND in raw)
        if _embeds_as_the_target(raw) and not settings["own_embedding"]:
            settings["input_scale"] = target.config.embedding_scale
        settings |= {name: check_number(key, flat[key], 0) for name, key in SCALES.items() if key in flat}
        return DFlashConfig(
            **settings,
            block_size=check_integer("block_size", flat.get("block_size"), 2 - predicts_next, 64),
            mask_token=check_integer("mask_token_id", flat.get("mask_token_id"), 0, settings["vocab"] - 1),
            predicts_next=predicts_next,
            windows=each,
            causal_windows=causal is None and any(each) and not flat.get("sliding_window_non_causal"),
            causal=bool(causal),
            moving_windows=any(each) and formats.KIND not in raw,
        )

    def read_depth(self, raw: Raw, config: DFlashConfig) -> int:
        return config.proposals

    def copies_embedding(self, raw: Raw) -> bool:
        return not {"dflash_config", formats.KIND} & raw.keys()  # DeepSpec's

    def as_z_lab(self, config: DFlashConfig) -> bool:
        """Each of the two formats has its own kind of window, and only z-lab's has scales."""
        return config.moving_windows if any(config.windows) else self.always_z_lab or bool(_scales(config))

    def stored_copy(self, config: DFlashConfig) -> str | None:
        return None if self.as_z_lab(config) else super().stored_copy(config)

    def own_values(self, config: Any) -> Raw:
        """What a successor adds to the config."""
        return {}

    def config_keys(self, config: DFlashConfig, common: Raw) -> Raw:
        own = _scales(config) | self.own_values(config)
        if self.as_z_lab(config):
            return _z_lab(config, common, own)
        common[formats.LAYERS] |= {"is_causal": True} if config.causal else {}
        return (
            common
            | own
            | {
                "architectures": ["DFlashDraftModel"],
                STREAMS: config.feature_layers,
                "block_size": config.block_size,
                "mask_token_id": config.mask_token,
                "sample_from_anchor": config.predicts_next,
                "sliding_window_non_causal": not (
                    config.causal or config.causal_windows
                ),  # vLLM applies it to all layers
            }
        )

    def obstacles(self, config: Any, target: TransformerConfig) -> dict[str, list[str]]:
        causes = formats.speculator_obstacles(config, target)
        if self.as_z_lab(config):
            reduced = ["the z-lab format has no reduced vocabulary"] * (config.draft_vocab < config.vocab)
            return {"vLLM": causes["vLLM"] + reduced, "SGLang": causes["vLLM"] + reduced}
        if config.causal_windows and not all(config.windows):
            causes["vLLM"].append("it makes every layer causal or none, and here only the sliding ones are")
        return causes


def _is_deepspec(raw: Raw) -> bool:
    return "markov_rank" in raw and not {"dflash_config", formats.KIND} & raw.keys()


def _layers(raw: Raw) -> Raw:
    """Every trainer builds Qwen3's layers, whatever type it copied from the target, but DeepSpec for Gemma."""
    layers = formats.layer_keys(raw) | formats.READ_BY_METHODS
    model_type = layers.get("model_type", "qwen3")
    if _is_deepspec(raw) and model_type.startswith("gemma"):
        raise ValueError(f"a drafter made of {model_type} layers is not implemented")
    flat = formats.flattened(raw)
    if flat.get("use_swa"):  # ModelOpt gives every layer the window, and leaves `layer_types` full
        window = size(flat, "swa_window_size", flat.get("sliding_window"))
        kinds = [SLIDING] * size(layers, "num_hidden_layers")
        layers |= {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}
    return writers.as_built(layers, model_type if model_type in writers.PLAIN_TYPES else "qwen3")


def _embeds_as_the_target(raw: Raw) -> bool:
    """Whether its trainer calls the target's own embedding, which in Gemma scales its rows: z-lab's and ModelOpt's do.

    SpecForge reads the plain rows. Its DSpark has a name of its own, but its DFlash cannot be told from z-lab's.
    """
    if formats.KIND in raw or formats.is_our_export(raw) or _is_deepspec(raw):
        return False
    return "DSparkDraftModel" not in (raw.get("architectures") or ())


def _scales(config: DFlashConfig) -> Raw:
    return {key: x for name, key in SCALES.items() if (x := getattr(config, name)) != getattr(DFlashConfig, name)}


def _z_lab(config: DFlashConfig, common: Raw, own: Raw) -> Raw:
    """One flat Qwen3 config, in which `block_size` stands where older readers look and where newer ones do."""
    raw = common[formats.LAYERS] | {"architectures": ["DFlashDraftModel"], "block_size": config.block_size}
    raw |= {"num_target_layers": common["num_target_layers"], "sample_from_anchor": config.predicts_next}
    raw |= {} if config.causal_windows else {"is_causal": config.causal}
    raw |= {} if config.draft_vocab == config.vocab else {"draft_vocab_size": config.draft_vocab}
    raw |= {} if config.feature_width == config.layer.width else {"target_hidden_size": config.feature_width}
    section = {"block_size": config.block_size, "mask_token_id": config.mask_token}
    return raw | {"dflash_config": section | own | {"target_layer_ids": [x - 1 for x in config.feature_layers]}}


def spread_layers(count: int, target_layers: int) -> list[int]:
    """The layers whose outputs a z-lab drafter reads when its config names none."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]
