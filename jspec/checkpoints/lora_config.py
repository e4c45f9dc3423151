"""peft's `adapter_config.json`. A key that would change the maths is honoured, or refused by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jspec.runtime.validation import check_integer, check_number

HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "modules_to_save"}
HONOURED |= {"peft_type", "task_type", "init_lora_weights", "base_model_name_or_path", "revision"}
# These chose which tensors were saved, so the tensors say the same. peft too lets a layer's type overrule the last.
SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"}
SHOWN_BY_TENSORS |= {"ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out"}
# These matter only in training, or only beside a key that is refused.
WITHOUT_EFFECT = {"auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "megatron_core"}
WITHOUT_EFFECT |= {"qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"}
WITHOUT_EFFECT |= {"velora_config", "merge_weights"}
# The starts that leave the base as it is. PiSSA, OLoRA, CorDA, LoftQ and others train against an altered one.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica")
NEVER_MERGED = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA) applies only after those tokens",
    "arrow_config": "Arrow chooses among adapters for each token",
}
MERGE_FIRST = "merge it with peft's merge_and_unload(), and give the model that this saves"


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None  # None leaves it to the tensors
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilised: bool
    dora: bool
    copied_modules: tuple[str, ...]  # trained as copies, so that a tied matrix does not follow them

    @classmethod
    def read(cls, raw: Mapping[str, Any], owner: str) -> "LoraConfig":
        try:
            _refuse_other_maths(raw)
            if "lora_alpha" not in raw:
                raise ValueError("lora_alpha is not given, and it scales the whole adapter")
            ranks, alphas = (_patterns(raw, key) for key in ("rank_pattern", "alpha_pattern"))
            return cls(
                rank=check_integer("r", raw["r"], 1) if "r" in raw else None,
                alpha=check_number("lora_alpha", raw["lora_alpha"], -1e9, 1e9),
                rank_pattern={key: check_integer("rank_pattern", rank, 1) for key, rank in ranks.items()},
                alpha_pattern={key: check_number("alpha_pattern", alpha, -1e9, 1e9) for key, alpha in alphas.items()},
                rank_stabilised=bool(raw.get("use_rslora")),
                dora=bool(raw.get("use_dora")),
                copied_modules=tuple(map(str, raw.get("modules_to_save") or ())),
            )
        except (ValueError, TypeError) as error:
            raise ValueError(f"{owner}: {error}") from error

    def scale(self, module: str, rank: int) -> float:
        """Returns the factor of B A in a module whose tensors have this rank."""
        stated = _value_for(module, self.rank_pattern, self.rank)
        if stated not in (None, rank):
            raise ValueError(
                f"the tensors of {module} have rank {rank}, but the config's r and rank_pattern give {stated}"
            )
        alpha = _value_for(module, self.alpha_pattern, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def _refuse_other_maths(raw: Mapping[str, Any]) -> None:
    if raw.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"peft_type {raw['peft_type']!r} is not implemented, only LORA: {MERGE_FIRST}")
    if raw.get("task_type") not in (None, "CAUSAL_LM"):
        raise ValueError(f"task_type {raw['task_type']!r} is not for generating text: give an adapter for CAUSAL_LM")
    if raw.get("init_lora_weights", True) not in PLAIN_STARTS:
        raise ValueError(
            f"init_lora_weights={raw['init_lora_weights']!r} may have altered the base in training: "
            f"save it with path_initial_model_for_weight_conversion, or {MERGE_FIRST}"
        )
    for key, value in raw.items():
        if key in HONOURED | SHOWN_BY_TENSORS | WITHOUT_EFFECT or not value:
            continue
        if key in NEVER_MERGED:
            raise ValueError(f"{key} is set, and {NEVER_MERGED[key]}, so it cannot be merged: run it with peft")
        raise ValueError(f"{key}={value!r} is not implemented: {MERGE_FIRST}")


def _patterns(raw: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    patterns = raw.get(key) or {}
    if not isinstance(patterns, Mapping):
        raise ValueError(f"{key} must map patterns of modules' names to numbers")
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{key} holds {pattern!r}, which is no regular expression ({error})") from error
    return patterns


def _value_for(module: str, patterns: Mapping[str, Any], default: Any) -> Any:
    """The first pattern counts that matches the module's name from one of its dots to its end."""
    for pattern, value in patterns.items():
        if re.search(rf"(?:^|\.)(?:{pattern})$", module):
            return value
    return default
