"""The shape of a new drafter, from the target and the recipe."""

from dataclasses import replace
from typing import Any

import numpy as np

from jspec.checkpoints.dflash import spread_layers
from jspec.methods.dflash import DFlashConfig, DFlashNetwork
from jspec.methods.dspark import DSparkConfig, DSparkNetwork
from jspec.methods.eagle import Eagle1Network, Eagle3Network, EagleConfig
from jspec.methods.network import NetworkConfig
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.rotary import Rotary
from jspec.runtime.validation import check_integer
from jspec.training.recipe import Recipe

NETWORKS: dict[str, Any] = {
    "eagle1": Eagle1Network,
    "eagle3": Eagle3Network,
    "dflash": DFlashNetwork,
    "dspark": DSparkNetwork,
}
DEFAULT_DRAFT_TOKENS = 4


def design(recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> NetworkConfig:
    """Plain layers of the target's sizes, whatever its family, because those are what the formats can hold."""
    block, theirs = recipe.method in ("dflash", "dspark"), target.layer
    sizes = {name: getattr(theirs, name) for name in ("width", "heads", "kv_heads", "head_dim", "norm_eps")}
    draft_vocab = min(recipe.draft_vocab or target.vocab, target.vocab)
    settings: dict[str, Any] = {
        "layer": LayerConfig(**sizes, mlp_width=theirs.mlp_width * max(1, theirs.experts_per_token), qk_norm=block),
        "num_layers": recipe.layers or (2 if block else 1),
        "rotary": Rotary(target.rotary.base) if target.rotary else Rotary(),
        "vocab": target.vocab,
        "draft_vocab": draft_vocab,
        "feature_layers": _feature_layers(recipe, target.num_layers),
        "feature_width": theirs.width,
        "own_head": draft_vocab < target.vocab,
    }
    if not block:
        return EagleConfig(**settings)
    predicts_next = recipe.method == "dspark"  # each paper's own convention
    config = DFlashConfig(
        **settings,
        block_size=(recipe.draft_tokens or DEFAULT_DRAFT_TOKENS) + (not predicts_next),
        mask_token=target.vocab - 1 - int(occurrences[::-1].argmin()),
        predicts_next=predicts_next,
        windows=(None,) * settings["num_layers"],
    )
    return with_heads(config, recipe)


def with_heads(config: Any, recipe: Recipe) -> NetworkConfig:
    """Adds DSpark's heads to a backbone that lacks them, or drops them for DFlash."""
    if not isinstance(config, DFlashConfig):
        return config
    backbone = {name: getattr(config, name) for name in DFlashConfig.__dataclass_fields__}
    if recipe.method == "dflash":
        return DFlashConfig(**backbone)
    if isinstance(config, DSparkConfig) and config.rank:
        return replace(config, confidence=config.confidence or "hidden+token")
    confidence = getattr(config, "confidence", None) or "hidden+token"
    return DSparkConfig(**backbone, rank=recipe.rank, head=recipe.head, confidence=confidence)  # type: ignore[arg-type]


def _feature_layers(recipe: Recipe, num_layers: int) -> tuple[int, ...]:
    if recipe.feature_layers:
        return tuple(check_integer("feature_layers", layer, 0, num_layers) for layer in recipe.feature_layers)
    if recipe.method == "eagle1":
        return (num_layers,)
    if num_layers < 8:  # the papers' choices would collide
        return tuple(sorted({min(1, num_layers - 1), num_layers // 2, num_layers - 1}))
    if recipe.method == "eagle3":
        return (2, num_layers // 2, num_layers - 3)
    return tuple(x + 1 for x in spread_layers(5, num_layers))
