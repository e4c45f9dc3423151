"""Each family's tensors under our names, which are Llama's, and back."""

import re

from jspec.checkpoints.families import family_of
from jspec.checkpoints.families.family import Tensors, Values
from jspec.models.config import TransformerConfig


def canonical_names(tensors: Tensors, model_type: str, config: TransformerConfig) -> Tensors:
    """Any `layers.N.…` are renamed, so a drafter that is made of the family's layers can be read this way too."""
    family = family_of(model_type)
    tensors = {re.sub(r"^(model\.|language_model\.)+", "", name): tensor for name, tensor in tensors.items()}
    return family.read({name: x for name, x in tensors.items() if not name.startswith(family.left_out)}, config)


def published_names(values: Values, model_type: str, config: TransformerConfig) -> Values:
    """The inverse of `canonical_names`."""
    family = family_of(model_type)
    values = family.write(dict(values), config)
    return {name if name == "lm_head.weight" else family.root + name: value for name, value in values.items()}
