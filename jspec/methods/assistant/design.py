"""A new assistant's config.json, and the first weights of its head."""

import numpy as np

from jspec.checkpoints.config import with_defaults
from jspec.checkpoints.keys import FULL, SLIDING, Raw
from jspec.checkpoints.writing import Values
from jspec.methods.recipe import Recipe
from jspec.methods.shared.student import projected
from jspec.models.config import TransformerConfig

WIDTH, LAYERS = 256, 4  # as Google's smallest
READ_ONE_IN = 64  # clusters, as Google's 32 of 2,048
SHARED_KEYS = ["model_type", "vocab_size", "num_attention_heads", "head_dim", "num_key_value_heads", "rms_norm_eps"]
SHARED_KEYS += ["hidden_activation", "attention_k_eq_v", "sliding_window", "rope_parameters", "max_position_embeddings"]
# What transformers demands of an assistant.
PLAIN = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
PLAIN |= {"enable_moe_block": False, "use_double_wide_mlp": False}


def new_config(recipe: Recipe, raw: Raw, target: TransformerConfig) -> Raw:
    """`raw` is the target's. All its layers but the last have a window, if any of the target's have."""
    theirs, width, layers = with_defaults(raw), recipe.width or min(WIDTH, target.layer.width), recipe.layers or LAYERS
    kinds = [SLIDING if any(target.windows) else FULL] * (layers - 1) + [FULL]
    wide = {"head_dim": target.layer.head_dim, "num_key_value_heads": target.layer.kv_heads}
    text: Raw = {key: theirs[key] for key in SHARED_KEYS if key in theirs} | PLAIN
    text |= {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "layer_types": kinds}
    text |= {"per_layer_config": {str(index): wide for index, kind in enumerate(kinds) if kind == FULL}}
    unified = "unified" in text["model_type"]
    own = {
        "architectures": [f"Gemma4{'Unified' * unified}AssistantForCausalLM"],
        "model_type": text["model_type"].replace("_text", "_assistant"),
        "text_config": text | {"num_kv_shared_layers": layers},
        "backbone_hidden_size": target.layer.width,
        "tie_word_embeddings": True,
        "use_ordered_embeddings": bool(recipe.centroids),
    }
    if recipe.centroids:
        read = max(2, recipe.centroids // READ_ONE_IN)
        own |= {"num_centroids": recipe.centroids, "centroid_intermediate_top_k": read}
    return own


def new_head(theirs: np.ndarray, width: int, centroids: int, random: np.random.Generator) -> Values:
    """The target's head, narrowed. Tokens whose rows are alike share a cluster."""
    head = projected(theirs, width, random) / np.float32(width**0.5)
    if not centroids:
        return {"lm_head.weight": head}
    order = _ordered(head, np.arange(len(head)), centroids)
    means = head[order].reshape(centroids, -1, width).mean(1)
    return {
        "lm_head.weight": head,
        "masked_embedding.token_ordering": order,
        "masked_embedding.centroids.weight": means,
    }


def _ordered(rows: np.ndarray, ids: np.ndarray, clusters: int) -> np.ndarray:
    """Cuts the ids in two across the direction in which their rows vary most, and each part likewise."""
    if clusters == 1:
        return ids
    centred = rows[ids] - rows[ids].mean(0)
    ids, half = ids[np.argsort(centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1])], clusters // 2
    low, high = np.split(ids, [len(ids) // clusters * half])
    return np.concatenate([_ordered(rows, low, half), _ordered(rows, high, clusters - half)])
