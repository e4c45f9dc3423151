"""Multi-token prediction: the head that Qwen3.5 keeps in its own checkpoint, as the tensors `mtp.*`.

It is one of the target's attention layers, and drafts as EAGLE does. It takes the target's state after the final
norm, and later its own after a norm of its own. The speculators format holds the same head under other names.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jspec.checkpoints.config import text_model, transformer_config
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw, refuse_other_values
from jspec.checkpoints.model import blaming
from jspec.checkpoints.names import canonical_names, published_names
from jspec.checkpoints.writing import Values, write_checkpoint
from jspec.decoding.drafter import Drafter
from jspec.methods.eagle import losses
from jspec.methods.eagle.drafter import Eagle, Eagle1Network, EagleConfig, Hidden, through
from jspec.methods.recipe import Recipe
from jspec.methods.shared import formats
from jspec.methods.shared.features import FeatureMethod
from jspec.methods.shared.student import Student
from jspec.models.attention import View
from jspec.models.cache import Entries
from jspec.models.config import TransformerConfig
from jspec.models.norm import Norm
from jspec.models.transformer import Layer, Transformer
from jspec.parallel.mesh import Placement

ALONE = "qwen3_5_mtp"  # the `model_type` of a folder that holds nothing but a head
PREFIX = re.compile(r"^(model\.|language_model\.)*mtp\.")
FIXED = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
SPECULATORS_LAYER = "mtp_layers.0."
SPECULATORS_NAMES = {
    "input_proj.weight": "fc.weight",
    "token_layernorm.weight": "pre_fc_norm_embedding.weight",
    "hidden_layernorm.weight": "pre_fc_norm_hidden.weight",
    "final_layernorm.weight": "norm.weight",
}
# Older files have these copies of the target's matrices, in place of which speculators also loads the target's own.
SPECULATORS_COPIES = ("embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight")


class MTPNetwork(Eagle1Network):
    def __init__(self, config: EagleConfig, dtype: DTypeLike, placement: Placement) -> None:
        super().__init__(config, dtype, placement)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = Norm(config.layer, dtype), Norm(config.layer, dtype)
        self.layers = nnx.List([Layer(config.layer, dtype)])
        self.norm = Norm(config.layer, dtype)

    def __call__(self, embedded: Hidden, hidden: Hidden, views: list[View]) -> tuple[Hidden, Entries]:
        x, entries = through(self, self._joined(embedded, hidden), views)
        return self.norm(x, self.scope), entries

    def attention_input(self, embedded: Hidden, hidden: Hidden) -> Array:
        norm = self.layers[0].input_layernorm
        assert norm is not None
        return norm(self._joined(embedded, hidden), self.scope)

    def _joined(self, embedded: Hidden, hidden: Hidden) -> Hidden:
        halves = self.pre_fc_norm_embedding(embedded, self.scope), self.pre_fc_norm_hidden(hidden, self.scope)
        return self.fc(jnp.concatenate(halves, axis=-1), self.scope)


class MTPMethod(FeatureMethod):
    name, network, drafter, model_types = "mtp", MTPNetwork, Eagle, (ALONE,)
    settings, borrows = (), False
    loss = staticmethod(losses.eagle3_loss)

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> EagleConfig:
        if recipe.layers not in (None, 1):
            raise ValueError(f"layers={recipe.layers} does not suit mtp, which has one: leave it out")
        return _config(target)

    def first_weight(self, name: str, shape: tuple[int, ...], random: Any, theirs: Callable[[str], Any]) -> np.ndarray:
        """A norm's scale is stored less 1."""
        return super().first_weight(name, shape, random, theirs) * (len(shape) > 1)

    def is_inside(self, raw: Raw, names: Collection[str] | None) -> bool:
        return bool(_text(raw).get("mtp_num_hidden_layers")) if names is None else any(map(PREFIX.match, names))

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> EagleConfig:
        refuse_other_values(formats.flattened(raw) | _text(raw), FIXED | {"num_nextn_predict_layers": 1})
        own = transformer_config(_text(raw))
        formats.check_fit(target, own.layer.width, own.vocab, own.num_layers)
        return _config(own)

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        with blaming(checkpoint):
            own = _head_tensors(checkpoint.config, tensors)
            text = _text(checkpoint.config)
            own = canonical_names(own, text["model_type"], transformer_config(text))
        return super().read(checkpoint, own, target)

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        """The tensors are named as in the target's checkpoint, where they can take the place of its own."""
        text: Raw = {key: x for key, x in _text(target.config).items() if key != "quantization_config"} | FIXED
        named = published_names(values, text["model_type"], transformer_config(text))
        named = {"mtp." + name.removeprefix("model."): x for name, x in named.items()}
        raw = {"model_type": ALONE, "text_config": text, "ttt_length": student.draft_tokens}
        write_checkpoint(folder, raw | {formats.EXPORT: formats.EXPORT_VERSION}, named, student.network.dtype)

    def obstacles(self, config: Any, target: TransformerConfig) -> dict[str, list[str]]:
        return {"vLLM or SGLang": ["both read the head from the target's own files, so copy its tensors into those"]}


def _head_tensors(raw: Raw, tensors: Tensors) -> Tensors:
    """Named as in the target's checkpoint, without the prefix."""
    if formats.KIND in raw:
        return {_from_speculators(name): x for name, x in tensors.items() if name not in SPECULATORS_COPIES}
    others = [name for name in tensors if not PREFIX.match(name)]
    if others and raw["model_type"] == ALONE:
        raise ValueError(f"{others[0]} is none of the tensors mtp.*")
    return {PREFIX.sub("", name): x for name, x in tensors.items() if PREFIX.match(name)}


def _from_speculators(name: str) -> str:
    if not name.startswith(SPECULATORS_LAYER):
        return name
    rest = name.removeprefix(SPECULATORS_LAYER)
    return SPECULATORS_NAMES.get(rest, f"layers.0.{rest}")


def _text(raw: Raw) -> Raw:
    """The config of the language model that the head was made for."""
    if formats.KIND in raw:
        return text_model(raw[formats.LAYERS])
    return text_model(raw["text_config"] if raw["model_type"] == ALONE else raw)


def _config(target: TransformerConfig) -> EagleConfig:
    if not target.layer.output_gate or target.rotary is None:
        raise ValueError("mtp is made of Qwen3.5's layers, and this model is of another family: use eagle3")
    return EagleConfig(
        layer=target.layer,
        num_layers=1,
        rotary=target.rotary,
        vocab=target.vocab,
        draft_vocab=target.vocab,
        feature_layers=(target.num_layers,),
        feature_width=target.layer.width,
    )
