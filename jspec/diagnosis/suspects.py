"""The usual causes of low acceptance, each as a change that would undo it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jspec.decoding.drafter import Drafter
from jspec.llm import LLM
from jspec.methods.shared.formats import LAST_FEATURE, layer_ids
from jspec.methods.shared.growth import GrowingDrafter
from jspec.methods.shared.network import BEFORE_FINAL_NORM, DraftNetwork
from jspec.models.rotary import Rotary
from jspec.models.transformer import Transformer
from jspec.models.weights import map_weights
from jspec.result import Result
from jspec.text.prompts import encode

COMMON_BASES = (1e4, 5e5, 1e6)


class Trial(NamedTuple):
    suspect: str
    change: str
    drafter: Drafter
    options: dict[str, Any]  # of `generate`


def suspects(given: Trial, llm: LLM, prompts: Sequence[Any], results: Sequence[Result]) -> Iterator[Trial]:
    """Those that compile nothing come first."""
    yield from _templates(given, llm, prompts)
    network = getattr(given.drafter, "network", getattr(given.drafter, "model", None))
    if isinstance(network, DraftNetwork):
        yield from _vocabulary_maps(given, network, llm.target, results)
        if isinstance(given.drafter, GrowingDrafter):
            yield from (Trial(*misreading, given.options) for misreading in given.drafter.misreadings(llm.target))
        if network.has_layer_ids:
            yield from _feature_layers(given, network, llm.target)
            yield from _final_norm(given, network, llm.target)
    if isinstance(network, DraftNetwork | Transformer) and network.config.rotary is not None:
        yield from _rotations(given, network.config.rotary, llm.target)


def _templates(given: Trial, llm: LLM, prompts: Sequence[Any]) -> Iterator[Trial]:
    """A drafter knows only the kind of text that it was trained on."""
    own, raw = given.options["chat_template_kwargs"] or {}, given.options["raw"]
    other = "use the template, without --raw" if raw else "skip the template, with --raw"
    changes: dict[str, dict[str, Any]] = {other: {"raw": not raw, "chat_template_kwargs": None}}
    for mode in (False, True):
        change = f"""set the thinking mode, with --chat-template-kwargs '{{"enable_thinking": {str(mode).lower()}}}'"""
        changes[change] = {"raw": False, "chat_template_kwargs": {**own, "enable_thinking": mode}}
    seen = [[encode(prompt, llm.tokenizer, **given.options) for prompt in prompts]]
    for change, options in changes.items():
        try:
            ids = [encode(prompt, llm.tokenizer, **given.options | options) for prompt in prompts]
        except ValueError:  # messages cannot do without a template
            continue
        if ids not in seen and max(map(len, ids)) <= llm.max_length:
            seen.append(ids)
            yield Trial("chat template", change, given.drafter, given.options | options)


def _vocabulary_maps(
    given: Trial, network: DraftNetwork, target: Transformer, results: Sequence[Result]
) -> Iterator[Trial]:
    if network.d2t is None or network.lm_head is None:
        return
    rows, stored = np.arange(network.config.draft_vocab), np.asarray(network.d2t[...])

    # Most trainers start the head from the target's rows, so the tokens of the text can be found among its own.
    tokens = np.unique(np.concatenate([result.tokens for result in results])).astype(np.int32)
    heads = network.lm_head.lookup(jnp.asarray(rows)), target.head.lookup(jnp.asarray(tokens))
    matched = rows + stored
    if heads[0].shape[1] == heads[1].shape[1]:
        own, theirs = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (head - head.mean(0) for head in heads))
        likeness = np.asarray(theirs @ own.T)
        mutual = likeness.argmax(0)[likeness.argmax(1)] == np.arange(len(tokens))
        matched[np.isin(matched, tokens[mutual])] = target.config.vocab
        matched[likeness.argmax(1)[mutual]] = tokens[mutual]

    for change, ids in {
        "d2t holds token ids, so subtract its row from each": stored,
        "the head's rows are the lowest ids, so set d2t to zero": rows,
        "d2t is not the map that the head was trained with, so restore that run's": matched,
    }.items():
        if not np.array_equal(ids, rows + stored) and len(set(ids)) > 1:
            offsets = jnp.asarray(ids - rows, jnp.int32, device=network.d2t[...].sharding)
            mapped = map_weights(lambda name, x, d2t=offsets: d2t if name == "d2t" else x.get_value(), network)  # type: ignore[misc]
            yield Trial("vocabulary map", change, given.drafter.replace(network=mapped), given.options)


def _feature_layers(given: Trial, network: DraftNetwork, target: Transformer) -> Iterator[Trial]:
    """Some formats count the stream that enters a layer, and others the one that leaves it."""
    last = target.config.num_layers
    ids = layer_ids(network.config.feature_layers, last)
    for step, verb in ((-1, "lower"), (1, "raise")):
        layers = tuple(layer + step for layer in ids)
        if min(layers) < 0 or max(layers) > last:
            continue
        change = f"{verb} each layer id by one"
        if last not in layers:
            yield _with(given, "feature layers", change, feature_layers=layers)
            continue
        for side, sided in _sides_of_final_norm(layers, last).items():
            yield _with(given, "feature layers", f"{change}, and {side}", feature_layers=sided)


def _final_norm(given: Trial, network: DraftNetwork, target: Transformer) -> Iterator[Trial]:
    """transformers gives the last stream normalised, and the serving engines do not."""
    last = target.config.num_layers
    own = network.config.feature_layers
    for change, layers in _sides_of_final_norm(layer_ids(own, last), last).items():
        if layers != own:
            yield _with(given, "final norm", change, feature_layers=layers)


def _sides_of_final_norm(ids: tuple[int, ...], last: int) -> dict[str, tuple[int, ...]]:
    """The two things that layer ids can mean, each under the change to the config that says so."""
    before = tuple(BEFORE_FINAL_NORM if layer == last else layer for layer in ids)
    return {f'set {LAST_FEATURE} to "before_norm"': before, f'set {LAST_FEATURE} to "after_norm"': ids}


def _rotations(given: Trial, own: Rotary, target: Transformer) -> Iterator[Trial]:
    theirs = target.config.rotary or own
    theirs = replace(theirs, channels=own.channels, turning=own.turning)  # no change to a drafter's config sets these
    changes = {theirs: "copy the target's rope_theta and rope_scaling"}
    for base in (theirs.base, *COMMON_BASES):
        changes.setdefault(Rotary(base), f"set rope_theta to {base:g}, unscaled")
    for rotary, change in changes.items():
        if rotary != own:
            yield _with(given, "RoPE base", change, rotary=rotary)


def _with(given: Trial, suspect: str, change: str, **settings: Any) -> Trial:
    def changed(network: Any) -> Any:
        return network.replace(config=replace(network.config, **settings))

    return Trial(suspect, change, given.drafter.map_networks(changed), given.options)
