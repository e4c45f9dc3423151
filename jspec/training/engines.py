"""What would keep vLLM or SGLang from running a drafter as it was trained, from reading their loaders."""

from typing import Any

from jspec.methods.dflash import DFlashConfig, DFlashNetwork
from jspec.methods.dspark import DSparkConfig
from jspec.methods.eagle import Eagle3Network
from jspec.methods.kforcing import PushForward
from jspec.models.config import TransformerConfig


def obstacles(network: Any, target: TransformerConfig) -> list[str]:
    """A sentence for each engine that has any."""
    causes = {}
    if isinstance(network, PushForward):
        causes = {"vLLM or SGLang": ["neither has K-Forcing"]}
    elif isinstance(network, DFlashNetwork | Eagle3Network):
        causes = {"vLLM": _for_vllm(network.config, target), "SGLang": _for_sglang(network.config, target)}
    return [f"Do not expect {engine} to run this drafter: {'; '.join(x)}." for engine, x in causes.items() if x]


def _for_vllm(config: Any, target: TransformerConfig) -> list[str]:
    causes = []
    if isinstance(config, DSparkConfig) and config.rank and config.head != "vanilla":
        causes.append(f"it builds only the vanilla Markov head, and this one is {config.head}")
    if isinstance(config, DFlashConfig) and config.causal_windows and not all(config.windows):
        causes.append("it makes every layer causal or none, and here only the sliding ones are")
    if target.num_layers in config.feature_layers:
        causes.append(
            f"feature layer {target.num_layers} comes after the target's final norm, which its features never do"
        )
    return causes


def _for_sglang(config: Any, target: TransformerConfig) -> list[str]:
    if not isinstance(config, DSparkConfig) or not config.rank:
        return ["of the speculators format, it reads only DSpark with a Markov head"]
    layers = list(config.feature_layers)
    needs = {
        "the whole vocabulary": config.draft_vocab == config.vocab,
        "the target's width": config.layer.width == target.layer.width,
        "feature layers that rise, from 1 or more": layers == sorted(set(layers)) and layers[0] >= 1,
    }
    return [f"it needs {need}" for need, met in needs.items() if not met]
