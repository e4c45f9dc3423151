"""From `LLM`'s arguments to a target and a drafter that are loaded, placed and quantised."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.layout import as_drafter, moved
from jspec.checkpoints.model import empty_model, model_to_read, reading
from jspec.checkpoints.placing import choose_dtype, mesh_for, place
from jspec.decoding.drafter import Drafter, check_sizing
from jspec.decoding.unverified import NEEDS_STUDENT, as_verified_by
from jspec.methods.loading import DrafterSource, recognise
from jspec.methods.shared.short_head import shorten_head
from jspec.models.quantization import BITS, quantized
from jspec.models.transformer import Transformer
from jspec.models.weights import Net
from jspec.runtime import progress

log = logging.getLogger("jspec")


def prepare(
    model: Source | Transformer,
    drafter: Source | Drafter | None,
    *,
    sizing: dict[str, Any],
    dtype: DTypeLike,
    quantize: str | None,
    drafter_quantize: str | None,
    mesh: Mapping[str, int] | None,
    kernels: str,
    verifier: str = "auto",
    drafter_vocab: int | None = None,
    meanwhile: Callable[[Transformer, Drafter], Iterable[None]] = lambda *_: (),
) -> tuple[Transformer, Drafter, Checkpoint | None]:
    """Also returns the drafter's checkpoint.

    The target is quantised as it is read, and a drafter afterwards. The caller's own weights are left as they are.

    While the target's weights are read, the drafter is loaded, and then `meanwhile` takes steps on the target's shapes.
    """
    check_sizing(**sizing)
    source = None if isinstance(drafter, Drafter) or drafter is None or drafter == "none" else DrafterSource(drafter)
    stored = source.checkpoint if source else None
    if verifier == "none" and source and stored and (source.lookup or not recognise(stored, ()).taped):
        raise ValueError(NEEDS_STUDENT)

    def with_drafter(target: Transformer) -> tuple[Transformer, Drafter]:
        ready = _drafter_for(target, source or drafter, sizing, verifier)
        if drafter_vocab is not None:
            ready = ready.map_networks(lambda network: shorten_head(network, target, drafter_vocab))
        target, kind = as_verified_by(verifier, target, ready), drafter_quantize
        if verifier == "none":  # the student's precision now shapes the text, so it is lowered only on request
            kind = kind if kind in BITS else quantize
        elif kind == "auto":  # int4 drafts sooner, but was measured to lose more than that in acceptance
            kind = "int8" if target.placement.backend.is_native and target.dtype == jnp.bfloat16 else None
        return target, ready.map_networks(partial(quantized, kind=kind, consume=stored is not None))

    if isinstance(model, Transformer):
        target, ready = with_drafter(_adopt(model, dtype, mesh, kernels))
    elif verifier == "none":
        target, ready = with_drafter(empty_model(Checkpoint(model), dtype, mesh, kernels))
    else:
        empty = model_to_read(checkpoint := Checkpoint(model), dtype, mesh, kernels)
        # A user's function gets plain arrays, if the checkpoint has them.
        with reading(checkpoint, empty, None if source and source.is_function else quantize) as (outline, read):
            needed = source is not None and source.reads_target(empty)
            outline, ready = with_drafter(read.result() if needed or drafter_vocab else outline)
            for _ in () if read.done() else meanwhile(outline, ready):
                if read.done():
                    break
            target = read.result()
    shared = isinstance(model, Transformer) or (source and source.is_function)  # which may keep the target's arrays
    with progress.step("Quantising"):
        return quantized(target, quantize, consume=not shared), ready, source.checkpoint if source else None


def _drafter_for(target: Transformer, drafter: object, sizing: dict[str, Any], verifier: str) -> Drafter:
    if not isinstance(drafter, Drafter | DrafterSource):
        if unused := [name for name in check_sizing(**sizing) if name != "draft_tokens"]:
            log.warning("%s has no effect without a drafter.", unused[0])
        return Drafter()
    if isinstance(drafter, Drafter):
        return _follow(drafter, target).resized(**sizing)
    loaded = (drafter.load(target) if drafter.checkpoint else _follow(drafter.load(target), target)).resized(**sizing)
    scheduled = is_scheduled(loaded, sizing["draft_tokens"] or "auto", verifier)
    return for_scheduling(loaded, verifier) if scheduled else loaded


def is_scheduled(drafter: Drafter, draft_tokens: int | str, verifier: str) -> bool:
    """A depth or a threshold is the caller's own schedule."""
    by_hand = draft_tokens != "auto" or drafter.confidence_threshold is not None
    return drafter.draft_tokens > 0 and verifier != "none" and not by_hand


def for_scheduling(drafter: Drafter, verifier: str) -> Drafter:
    """Lets it draft deeper than its default, except under rejection sampling, where a seed's text depends on that."""
    return drafter if verifier in ("block", "token") else drafter.with_headroom()


def _adopt(model: Transformer, dtype: DTypeLike, mesh: Mapping[str, int] | None, kernels: str) -> Transformer:
    placement = model.placement
    if dtype != "auto" and choose_dtype(dtype, {}, placement.device) != model.dtype:
        raise ValueError(f"dtype={dtype!r}, but the model was loaded in {model.dtype}: give dtype to load_model")
    devices = placement.mesh if mesh is None else mesh_for(model.config, mesh)
    if kernels == "auto" and devices == placement.mesh:
        return model
    return _move(model, model.replace(placement=place(model.config.layer, model.dtype, devices, kernels)))


def _follow(drafter: Drafter, target: Transformer) -> Drafter:
    """Puts a drafter that the caller loaded on the target's devices, with its kernels."""
    return drafter.map_networks(lambda old: _move(old, as_drafter(old.replace(placement=target.placement)), True))


def _move(old: Net, new: Net, drafter: bool = False) -> Net:
    elsewhere = old.placement.mesh != new.placement.mesh
    if elsewhere and old.placement.mesh.size == 1:
        return moved(new)
    if elsewhere or (drafter and max(map(old.placement.size, ("pipeline", "expert"))) > 1):
        raise ValueError("these weights are split another way: load them again, with load_model or load_drafter")
    if old.placement.backend == new.placement.backend:
        return old
    return old.replace(placement=dataclasses.replace(old.placement, backend=new.placement.backend))
