"""From `LLM`'s arguments to a target and a drafter that are loaded, placed and tuned."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jspec import progress
from jspec.checkpoints.drafter import load_drafter
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.model import choose_dtype, load_model, place
from jspec.decoding.drafter import Drafter, check_shape
from jspec.models.transformer import Transformer
from jspec.models.tuning import tune
from jspec.parallel.mesh import make_mesh
from jspec.validation import check_choice


def prepare(
    model: Source | Transformer,
    drafter: Source | Drafter | None,
    *,
    shape: dict[str, Any],
    dtype: DTypeLike,
    quantize: str | None,
    drafter_quantize: str | None,
    mesh: Mapping[str, int] | None,
    kernels: str,
    rows: int,
) -> tuple[Transformer, Drafter]:
    """Weights that were loaded here are freed as they are tuned. The caller's own are left as they are."""
    check_shape(**shape)
    check_choice("quantize", quantize or "none", ("int8", "none"))
    check_choice("drafter_quantize", drafter_quantize or "none", ("auto", "int8", "none"))
    if drafter not in (None, "none", "ngram") and not isinstance(drafter, Drafter):
        Checkpoint(drafter)  # a misspelt name should not have to wait for the target to load

    if isinstance(model, Transformer):
        target = _adopt(model, dtype, mesh, kernels)
    else:
        target = load_model(model, dtype=dtype, mesh=mesh, kernels=kernels)
    if drafter is None or drafter == "none":
        ready = Drafter()
    else:
        ready = drafter.resized(**shape) if isinstance(drafter, Drafter) else load_drafter(drafter, target, **shape)

    narrow_cpu = target.placement.device.platform == "cpu" and target.dtype == jnp.bfloat16
    int8 = drafter_quantize == "int8" or (drafter_quantize == "auto" and narrow_cpu)
    with progress.step("Tuning"):
        owned = not isinstance(drafter, Drafter)
        ready = ready.map_networks(lambda network: tune(network, tokens=2 * rows, int8=int8, consume=owned))
        owned = not isinstance(model, Transformer)
        return tune(target, tokens=rows * ready.nodes, int8=quantize == "int8", consume=owned), ready


def _adopt(model: Transformer, dtype: DTypeLike, mesh: Mapping[str, int] | None, kernels: str) -> Transformer:
    placement = model.placement
    if dtype != "auto" and choose_dtype(dtype, {}, placement.device) != model.dtype:
        raise ValueError(f"dtype={dtype!r}, but the model was loaded in {model.dtype}: give dtype to load_model")
    if mesh is not None and make_mesh(mesh).shape != placement.mesh.shape:
        raise ValueError(f"mesh={mesh!r}, but the model was loaded on another: give mesh to load_model")
    if kernels == "auto":
        return model
    return model.replace(placement=place(model.config.layer, model.dtype, placement.mesh, kernels))
