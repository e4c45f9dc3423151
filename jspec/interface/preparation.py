"""From `LLM`'s arguments to a target and a drafter that are loaded, placed and quantised."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.layout import as_drafter, moved
from jspec.checkpoints.model import empty_model, model_to_read, reading
from jspec.checkpoints.placing import choose_dtype, mesh_for, place
from jspec.decoding.drafter import Drafter, check_sizing
from jspec.decoding.prefill import pass_sizes
from jspec.decoding.unverified import NEEDS_STUDENT, as_verified_by
from jspec.interface.kept_weights import narrowed_once
from jspec.interface.origin import DrafterOrigin
from jspec.interface.trials import with_tried_kernels
from jspec.methods.loading import DrafterSource, recognise
from jspec.methods.shared.short_head import shorten_head
from jspec.models.arrangement import with_spare_places
from jspec.models.quantization import BITS, quantized
from jspec.models.transformer import Transformer
from jspec.models.weights import Net
from jspec.runtime import progress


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
    revision: str | None = None,
    adapter: Source | None = None,
    drafter_revision: str | None = None,
    verifier: str = "auto",
    drafter_vocab: int | None = None,
    spare_experts: int = 0,
    prefill_tokens: int | None = None,
    meanwhile: Callable[[Transformer, Drafter], None] = lambda *_: None,
) -> tuple[Transformer, Drafter, DrafterOrigin]:
    """Also returns where the drafter came from.

    The target is quantised as it is read, and a drafter afterwards. The caller's own weights are left as they are.

    While the target's weights are read, the drafter is loaded, and then `meanwhile` gets the target's shapes.
    """
    _check_unused(model, drafter, sizing, revision, adapter)
    source = _drafter_source(drafter, drafter_revision, verifier)
    stored = source.checkpoint if source else None
    if verifier == "none" and source and stored and (source.lookup or not recognise(stored, ()).taped):
        raise ValueError(NEEDS_STUDENT)
    if verifier == "none" and spare_experts:
        raise ValueError(f"spare_experts={spare_experts}, but verify='none' does not load the model: leave it out")

    origin = DrafterOrigin()

    def with_drafter(target: Transformer) -> tuple[Transformer, Drafter]:
        nonlocal origin
        ready = _drafter_for(target, source or drafter, sizing, verifier)
        origin = DrafterOrigin.of(ready, source.checkpoint if source else None)
        ready = with_short_head(ready, target, drafter_vocab)
        target = as_verified_by(verifier, target, ready)
        kind = drafter_quantization(target, drafter_quantize)
        if verifier == "none":  # the student's precision now shapes the text, so it is lowered only on request
            kind = drafter_quantize if drafter_quantize in BITS else quantize
        if stored is None:  # the caller's own weights
            return target, ready.map_networks(partial(quantized, kind=kind))
        return target, ready.map_networks(partial(quantized, kind=kind, consume=True, rounding=narrowed_once))

    if isinstance(model, Transformer):
        target, ready = with_drafter(_adopt(model, dtype, mesh, kernels))
    elif verifier == "none":
        target, ready = with_drafter(empty_model(Checkpoint(model, revision, adapter), dtype, mesh, kernels))
    else:
        checkpoint = Checkpoint(model, revision, adapter)
        if source:  # a drafter that does not fit should not have to wait for the target's download
            source.check_config(empty_model(checkpoint, dtype, mesh, kernels))
        empty = model_to_read(checkpoint, dtype, mesh, kernels, quantize)
        # A user's function gets plain arrays, if the checkpoint has them.
        with reading(checkpoint, empty, None if source and source.is_function else quantize) as (outline, read):
            needed = source is not None and source.reads_target(empty)
            outline, ready = with_drafter(read.result() if needed or drafter_vocab else outline)
            meanwhile(outline, ready)
            target = read.result()
    shared = isinstance(model, Transformer) or (source and source.is_function)  # which may keep the target's arrays
    with progress.step("Quantising"):
        target = quantized(target, quantize, consume=not shared)
    if verifier != "none":
        target = with_spare_places(target, spare_experts, consume=not shared)
    if kernels == "auto":
        target, ready = with_tried_kernels(target, ready, pass_sizes(target, prefill_tokens).large)
    return target, ready, origin


def with_short_head(drafter: Drafter, target: Transformer, drafter_vocab: int | None) -> Drafter:
    if drafter_vocab is None:
        return drafter
    return drafter.map_networks(lambda network: shorten_head(network, target, drafter_vocab))


def drafter_quantization(target: Transformer, drafter_quantize: str | None) -> str | None:
    if drafter_quantize != "auto":
        return drafter_quantize
    # int4 drafts sooner, but was measured to lose more than that in acceptance.
    # XLA would expand the weights on every pass, and no compiler has seen the TPU's kernel.
    has_kernel = target.placement.backend.of("quantized_matmul").name in ("native", "gpu")
    return "int8" if has_kernel and target.dtype == jnp.bfloat16 else None


def _check_unused(
    model: Source | Transformer,
    drafter: Source | Drafter | None,
    sizing: dict[str, Any],
    revision: str | None,
    adapter: Source | None,
) -> None:
    """Refuses options that could not take effect. `drafter="none"` says that the drafter's are known to be idle."""
    idle = [name for name in check_sizing(**sizing) if name != "draft_tokens"]
    if idle and drafter is None:
        raise ValueError(f"{idle[0]} shapes a drafter's drafts, and none is named: name one, or give drafter='none'")
    for name, value in {"revision": revision, "adapter": adapter}.items():
        if value is not None and isinstance(model, Transformer):
            raise ValueError(f"{name}={value!r}, but the model is loaded already: give {name} to load_model")


def _drafter_source(drafter: Source | Drafter | None, revision: str | None, verifier: str) -> DrafterSource | None:
    if isinstance(drafter, Drafter) or drafter is None or drafter == "none":
        if revision is not None and drafter != "none":
            raise ValueError(f"drafter_revision={revision!r} needs a hub id as the drafter: name one, or leave it out")
        return None
    return DrafterSource(drafter, revision, chains_only=verifier in ("block", "token"))


def _drafter_for(target: Transformer, drafter: object, sizing: dict[str, Any], verifier: str) -> Drafter:
    if not isinstance(drafter, Drafter | DrafterSource):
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
    return old.with_backend(new.placement.backend)
