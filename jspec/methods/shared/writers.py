"""Where a drafter's config does not say what its trainer built, because the trainer copied the target's config."""

import re
from collections.abc import Sequence

from jspec.checkpoints.config import with_defaults
from jspec.checkpoints.keys import SLIDING, Raw

PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The words of an architecture's name that say nothing of the method.
FAMILY_WORDS = ("Llama", "Mistral", "Mixtral", r"Qwen[\d_]*(Moe|Next)?", "Gemma3", "GptOss", "Phi3", "SmolLM3")
CLASS_WORDS = ("ForCausalLM", "ForConditionalGeneration", "Draft", "Model", "Speculator")
# No language model has one of these in the name of its architecture.
NAMES_A_DRAFTER = re.compile("Draft|Speculator|Eagle|DFlash|DSpark|Domino|Medusa", re.IGNORECASE)


def check_architecture(raw: Raw, method_words: Sequence[str]) -> None:
    """Refuses a name with a word that is not known. A variant often has its parent's keys, and even its tensors."""
    words = "|".join([*method_words, *FAMILY_WORDS, *CLASS_WORDS])
    for architecture in raw.get("architectures") or ():
        if not re.fullmatch(f"(_|{words})+", architecture, re.IGNORECASE):
            raise unknown_architecture(architecture)


def unknown_architecture(architecture: str) -> ValueError:
    return ValueError(
        f"the architecture {architecture} is not implemented: "
        "use an EAGLE, DFlash or DSpark drafter that is made of Llama's or Qwen's layers, or drafter='auto'"
    )


def as_built(layers: Raw, model_type: str) -> Raw:
    """The keys of layers that a trainer builds as `model_type`'s, with that family's defaults and rotation."""
    return with_defaults(_with_trained_rotation(layers) | {"model_type": model_type})


def _with_trained_rotation(layers: Raw) -> Raw:
    """Llama's and Qwen3's unscaled RoPE turns the whole of a head, whatever `partial_rotary_factor` says."""
    layers = dict(layers)
    is_scaled = False
    for section in ("rope_parameters", "rope_scaling"):
        if not layers.get(section):
            continue
        # Of settings for each kind of layer, speculators takes those of the sliding kind for all.
        stated = layers[section].get(SLIDING, layers[section])
        # The three positions of M-RoPE are equal in text, which leaves plain RoPE.
        rope = {key: value for key, value in stated.items() if not key.startswith("mrope_") and value != "mrope"}
        if rope.get("rope_type", rope.get("type", "default")) == "default":
            rope.pop("partial_rotary_factor", None)
        else:
            is_scaled = True
        layers[section] = rope
    if not is_scaled:
        layers.pop("partial_rotary_factor", None)
    return layers
