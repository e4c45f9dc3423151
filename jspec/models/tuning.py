"""Prepares a network for inference: each matrix takes the form that a short, cached measurement finds fastest."""

from typing import Any
from weakref import WeakKeyDictionary

import jax

from jspec.models.attention import Attention
from jspec.models.fastest import fastest_form
from jspec.models.forms import PIECE_ELEMENTS, Layout, PackedLinear
from jspec.models.layers import MLP
from jspec.models.linear import Folded, Linear, Precise, Table
from jspec.models.transformer import Transformer
from jspec.models.weights import Net

SMALL_BYTES = 16 << 20  # a network below this runs from those caches, and no form matters
MIXED_CHANNELS = 64
SAME_INPUT: dict[type, tuple[str, ...]] = {Attention: ("q_proj", "k_proj", "v_proj"), MLP: ("gate_proj", "up_proj")}

# Several `LLM`s over one loaded model share its packed copies.
_COPIES: WeakKeyDictionary[Any, dict[Layout, Any]] = WeakKeyDictionary()


def tune(network: Net, *, tokens: int, int8: bool = False, mix: bool = True, consume: bool = False) -> Net:
    """Tunes for passes of `tokens` tokens. `consume` frees each original as it goes, so memory never holds both.

    `mix` makes int8 more exact and a little slower.
    """
    matrices = [node.weight for node in jax.tree.leaves(network, is_leaf=_multiplied) if _multiplied(node)]
    layout = Layout(int8=int8, mixed=MIXED_CHANNELS if int8 and mix else 1)
    # Several processes could measure different forms, and they must all hold the same.
    if (
        network.placement.device.platform == "cpu"
        and jax.process_count() == 1
        and sum(m.nbytes for m in matrices) > SMALL_BYTES
    ):
        typical = sorted(matrices, key=lambda m: (m.size, m.shape))[len(matrices) * 3 // 4]
        outputs, inputs = typical.shape
        form, pad = fastest_form(outputs, inputs, "int8" if int8 else typical.dtype.name, tokens)
        layout = layout._replace(form=form, pad=pad)
    elif not int8:
        return network
    if consume:
        return _pack(network, layout, consume)
    copies = _COPIES.setdefault(network, {})
    if layout not in copies:
        copies[layout] = _pack(network, layout, consume)
    return copies[layout]


def _multiplied(node: object) -> bool:
    return isinstance(node, Linear) and not isinstance(node, Table | Precise | PackedLinear | Folded)


def _pack(network: Net, layout: Layout, consume: bool) -> Net:
    def packed(*linears: Linear) -> Linear:
        originals = [linear.weight[...] for linear in linears]
        outputs = sum(network.sharding(x.weight).shard_shape(x.weight.shape)[0] for x in linears)
        uneven = isinstance(layout.form, int) and outputs % layout.form
        fitting = layout._replace(form="rows", pad=True) if uneven else layout
        result = jax.block_until_ready(PackedLinear(linears[0], fitting, network.placement, linears[1:]))
        for original in originals:
            if consume and result.pieces[0][...] is not original:
                original.delete()
        return result

    def fold(module: Any) -> Any:
        names = SAME_INPUT.get(type(module), ())
        linears = [getattr(module, name) for name in names]
        if not linears or not all(map(_multiplied, linears)) or sum(x.weight.size for x in linears) > PIECE_ELEMENTS:
            return module
        return module.replace(**dict(zip(names, [packed(*linears), *map(Folded, linears[1:])], strict=True)))

    # A small product costs little more than starting it. EAGLE and DFlash also call `k_proj` on its own.
    if isinstance(network, Transformer) and network.placement.mesh.size == 1:
        network = jax.tree.map(fold, network, is_leaf=lambda node: type(node) in SAME_INPUT)
    return jax.tree.map(lambda node: packed(node) if _multiplied(node) else node, network, is_leaf=_multiplied)
