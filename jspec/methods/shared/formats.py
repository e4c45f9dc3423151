"""What the formats of drafters that read features share: the config of the network, and its fit to the target."""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.checkpoints.config import layer_config
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw, refuse_other_values, rotary_config, size, windows
from jspec.checkpoints.model import read_config
from jspec.checkpoints.tensors import fill
from jspec.methods.shared.network import BEFORE_FINAL_NORM
from jspec.methods.shared.writers import PLAIN_TYPES
from jspec.models.config import TransformerConfig
from jspec.models.linear import Linear
from jspec.models.quantization import same_matrix
from jspec.models.rotary import Rotary
from jspec.models.transformer import Transformer
from jspec.runtime.validation import check_choice

EXPORT, EXPORT_VERSION = "jspec_export", 2
KIND, LAYERS = "speculators_model_type", "transformer_layer_config"
# Ours: no published format says whether the id after the target's last layer is before or after its final norm.
LAST_FEATURE = "jspec_last_feature"
SECTIONS = (LAYERS, "eagle_config", "dflash_config")
LAYER_KEYS = ["rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"]
LAYER_KEYS += ["hidden_act", "rms_norm_eps", "sliding_window", "layer_types"]
# The one value that is implemented, of keys that change a drafter's maths and add no tensor to show it.
_ON = "use_input_layernorm_in_first_layer", "use_last_layernorm", "use_aux_hidden_state", "is_neox_style"
_OFF = "use_mtp_layernorm", "parallel_drafting", "causal_head", "use_swa", "attention_sink_bias"
_UNSCALED = "attention_value_scale", "input_embedding_scale", "output_multiplier", "logit_scale"
FIXED: Raw = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False) | dict.fromkeys(_UNSCALED, 1)
FIXED |= {"parallel_draft_step": 1, "projector_type": "dspark", "final_logit_softcapping": 0}
FIXED |= {"swa_window_size": None, "draft_ffn_type": "dense"}
# A language model's config may not set these, but a drafter's may. This hides them from the checks of the former.
READ_BY_METHODS: Raw = dict.fromkeys(("is_causal", "final_logit_softcapping"))


def flattened(raw: Raw) -> Raw:
    """Writers disagree on the level at which a key stands, so it counts at any. A method's own section wins."""
    levels = [raw.get(LAYERS), raw, *map(raw.get, SECTIONS[1:])]
    flat = {key: value for level in levels for key, value in (level or {}).items() if value is not None}
    if flat.get(EXPORT, EXPORT_VERSION) != EXPORT_VERSION:
        raise ValueError(f"{EXPORT} is {flat[EXPORT]!r}, and this jspec reads up to version {EXPORT_VERSION}")
    return flat


def layer_keys(raw: Raw) -> Raw:
    """The part of a config that describes the layers."""
    if (nested := raw.get(LAYERS)) is None:
        return raw
    beside = {key: raw[key] for key in LAYER_KEYS if raw.get(key) is not None}
    for key, value in beside.items():
        theirs = nested.get(key) if nested.get(key) is not None else (nested.get("rope_parameters") or {}).get(key)
        if theirs not in (None, value):
            raise ValueError(f"{key} is {value!r} at the top, but {theirs!r} in {LAYERS}: keep one")
    return nested | beside


def marked_windows(layers: Raw) -> tuple[int | None, ...]:
    """As in vLLM, `layer_types` alone switches a window on. Empty without that key."""
    return windows(layers | {"use_sliding_window": True}) if layers.get("layer_types") else ()


def check_variant(raw: Raw, but: Collection[str] = ()) -> None:
    for level in (raw, *(raw.get(name) or {} for name in SECTIONS)):
        refuse_other_values(level, {key: value for key, value in FIXED.items() if key not in but})


def _is_first_export(raw: Raw) -> bool:
    """Version 1 of our exports has no mark, but no other writer gives both names of the type, and no version."""
    marks = {EXPORT, "transformers_version", "speculators_version"}
    ours = {"qkv_bias", "speculators_config"} & raw.keys()
    return bool(ours) and {"dtype", "torch_dtype"} <= raw.keys() and not marks & raw.keys()


def is_our_export(raw: Raw) -> bool:
    return EXPORT in raw or _is_first_export(raw)


def another_target(cause: str) -> ValueError:
    return ValueError(f"this drafter was made for another target: {cause}")


def check_fit(target: Transformer, width: int, vocab: int, layers: int) -> None:
    for key, made_for, actual in (
        ("hidden size", width, target.config.layer.width),
        ("vocabulary size", vocab, target.config.vocab),
        ("number of layers", layers, target.config.num_layers),
    ):
        if made_for != actual:
            raise another_target(f"its {key} is {made_for}, and this one's is {actual}")


def network_settings(
    raw: Raw,
    layer: Raw,
    streams: Sequence[Any],
    names: Collection[str],
    target: Transformer,
    *,
    before_norm: bool = False,
) -> Raw:
    """The fields of a `NetworkConfig`. `raw` is the whole config, and `layer` its part that describes the layers.

    `before_norm` says that the format's own trainer takes the target's last stream before the final norm.
    """
    if layer["model_type"] not in PLAIN_TYPES:
        raise ValueError(f"a drafter made of {layer['model_type']} layers is not implemented")
    config, width, vocab = target.config, size(layer, "hidden_size"), size(layer, "vocab_size")
    scale = config.embedding_scale if _is_first_export(raw) else 1.0
    is_ours = is_our_export(raw)
    raw = flattened(raw)
    feature_width, draft_vocab = size(raw, "target_hidden_size", width), size(raw, "draft_vocab_size", vocab)
    check_fit(target, feature_width, vocab, size(raw, "num_target_layers", config.num_layers))
    if not streams or not all(isinstance(stream, int) and 0 <= stream <= config.num_layers for stream in streams):
        last = config.num_layers
        raise another_target(f"its layer ids mean the hidden states {list(streams)}, and this one has 0 to {last}")
    if _reads_before_norm(raw, before_norm and not is_ours):
        streams = [BEFORE_FINAL_NORM if stream == config.num_layers else stream for stream in streams]
    if draft_vocab > vocab:
        raise ValueError(f"draft_vocab_size ({draft_vocab}) is larger than vocab_size ({vocab})")
    return {
        "layer": layer_config(layer),
        "num_layers": size(layer, "num_hidden_layers"),
        "rotary": rotary_config(layer),
        "vocab": vocab,
        "draft_vocab": draft_vocab,
        "feature_layers": tuple(streams),
        "feature_width": feature_width,
        "embedding_scale": scale,
        # What cannot be borrowed is required, so that its absence is an error.
        "own_embedding": "embed_tokens.weight" in names or width != feature_width,
        "own_head": "lm_head.weight" in names or width != feature_width or draft_vocab != vocab,
    }


def _reads_before_norm(flat: Raw, by_default: bool) -> bool:
    if LAST_FEATURE not in flat:
        return by_default
    check_choice(LAST_FEATURE, flat[LAST_FEATURE], ("before_norm", "after_norm"))
    return flat[LAST_FEATURE] == "before_norm"


def layer_ids(feature_layers: Sequence[int], target_layers: int) -> tuple[int, ...]:
    """As the formats count them, where one id means the last stream on either side of the final norm."""
    return tuple(target_layers if layer == BEFORE_FINAL_NORM else layer for layer in feature_layers)


def refuse_unknown_keys(raw: Raw, name: str, known: Collection[str]) -> None:
    section = raw.get(name) or {}
    if unknown := [key for key, x in section.items() if key not in (*known, *FIXED) and x not in (None, False)]:
        raise ValueError(f"{name}.{unknown[0]} belongs to a variant that is not implemented")


def load_network(network: Any, tensors: Tensors, owner: str, target: Transformer, *, frozen_copies: bool) -> Any:
    tensors = dict(tensors)
    _check_vocabulary_map(tensors, network.config.vocab, network.config.draft_vocab, owner)
    network = fill(network, tensors, owner)
    cosine = _likeness(network.embed_tokens, target.embed_tokens) if frozen_copies and network.embed_tokens else 1
    if cosine < 0.5:  # fine-tuning a target leaves this near 1
        cause = f"its copy of the embedding has a cosine of {cosine:.2f} with this one"
        raise ValueError(f"{owner}: {another_target(cause)}")
    # Borrowing instead saves two of the drafter's largest matrices.
    pairs = {"embed_tokens": (network.embed_tokens, target.embed_tokens), "lm_head": (network.lm_head, target.head)}
    return network.replace(**{name: None for name, (own, theirs) in pairs.items() if _same(own, theirs, target)})


def _same(own: Linear | None, theirs: Linear, target: Transformer) -> bool:
    if own is None or not isinstance(own.weight, nnx.Param):
        return False
    return same_matrix(own.weight, theirs.weight, target.placement)


def _likeness(own: Linear, theirs: Linear) -> float:
    ids = jnp.linspace(0, own.outputs - 1, 256, dtype=jnp.int32)
    a, b = own.lookup(ids), theirs.lookup(ids)
    return float((a * b).sum() / jnp.sqrt((a * a).sum() * (b * b).sum()))


def _check_vocabulary_map(tensors: Tensors, vocab: int, draft_vocab: int, owner: str) -> None:
    """`d2t` holds offsets, and `t2d` marks the same ids. Only the first is kept, and only if it is not the identity."""
    members = tensors.pop("t2d", None)
    offsets = tensors.get("d2t") if draft_vocab < vocab else tensors.pop("d2t", None)
    if offsets is None:
        return
    if offsets.shape != (draft_vocab,) or offsets.dtype.kind != "i":
        raise ValueError(f"d2t of {owner} must be {draft_vocab} integers, not {offsets.shape} of {offsets.dtype}")
    ids = np.arange(draft_vocab) + offsets.whole()
    if ids[0] < 0 or ids[-1] >= vocab or (np.diff(ids) <= 0).any():
        raise ValueError(f"d2t of {owner} is damaged: j + d2t[j] must rise with j, and stay below {vocab}")
    if members is not None and draft_vocab < vocab and not np.array_equal(np.flatnonzero(members.whole()), ids):
        raise ValueError(f"t2d of {owner} does not mark the ids that d2t gives: one of them is damaged")


def speculator(kind: str, config: Any, depth: int, target: Checkpoint) -> Raw:
    """The keys that every drafter has in the speculators format."""
    theirs = read_config(target)
    proposal = {"proposal_type": "greedy", "speculative_tokens": depth, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return {
        KIND: kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target.name, "architectures": target.config.get("architectures") or []},
        },
        "draft_vocab_size": config.draft_vocab,
        "target_hidden_size": config.feature_width,
        "num_target_layers": theirs.num_layers,
        LAYERS: _layers(config, theirs.max_positions),
    }


def speculator_obstacles(config: Any, target: TransformerConfig) -> dict[str, list[str]]:
    last = target.num_layers
    normed = f"feature layer {last} comes after the target's final norm, which its features never do"
    unread = "of the speculators format, it reads only DSpark with a Markov head"
    return {"vLLM": [normed] * (last in config.feature_layers), "SGLang": [unread]}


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
