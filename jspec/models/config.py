"""What tells one model family from another."""

from dataclasses import dataclass, field
from typing import Literal

from jspec.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The sizes of a Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """One decoder layer. Drafters build theirs from this too."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of each expert, if there are any
    norm: Literal["rms", "rms+1", "layer"] = "rms"  # Gemma 3 and Qwen3.5 store their scales less 1
    norm_eps: float = 1e-6
    output_norms: bool = False  # on what attention and the MLP add to the stream
    side_width: int = 0  # of the input that each layer gets from the token itself
    scaled_output: bool = False

    qk_norm: bool = False
    value_norm: bool = False  # which has no weight
    keys_as_values: bool = False  # one projection gives both
    output_gate: bool = False
    sinks: bool = False
    attention_scale: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    borrows_from: int | None = None  # the layer whose keys and values it reads, having none of its own
    recurrence: Recurrence | None = None  # in place of attention

    activation: Literal["silu", "gelu", "exact gelu", "relu"] = "silu"
    gated: bool = True
    mlp_bias: bool = False
    experts: int = 0
    experts_per_token: int = 0
    renormalise_routes: bool = True
    clamped_swiglu: tuple[float, float] | None = None  # its slope and its limit, in place of the experts' activation
    shared_width: int = 0  # of an MLP beside the experts, which every token goes through
    sharing: Literal["gated", "normed"] = "gated"  # how the two are weighed

    @property
    def has_entries(self) -> bool:
        return self.recurrence is None and self.borrows_from is None

    def objection(self, axis: str, size: int) -> str | None:
        """Why a mesh axis of this size cannot split such a layer."""
        if axis == "expert" and size > 1 and not self.experts:
            return "the model has no experts"
        if axis == "pipeline" and size > 1 and (self.borrows_from is not None or self.side_width):
            return "the pipeline axis cannot split layers that share keys and values, or have inputs of their own"
        counts = {
            "expert": {"experts": self.experts},
            "tensor": {
                "attention heads": self.heads,
                "MLP channels": self.mlp_width,
                "channels of the shared expert": self.shared_width,
                "recurrent key heads": self.recurrence.key_heads if self.recurrence else 0,
            },
        }
        for what, count in counts.get(axis, {}).items():
            if count % size:
                return f"{axis}={size} does not divide the model's {count} {what}"
        if axis == "tensor" and self.kv_heads % size and size % self.kv_heads:
            return f"tensor={size} neither divides nor is a multiple of the model's {self.kv_heads} KV heads"
        return None


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    layer: LayerConfig  # where layers are unlike, one that attends to everything
    vocab: int
    max_positions: int
    # For each layer, how many positions a token sees, its own included. None is all of them.
    windows: tuple[int | None, ...]
    unlike: tuple[LayerConfig, ...] = ()  # every layer, if they differ in more than window and rotation
    rotary: Rotary | None = field(default_factory=Rotary)  # None: positions are learned
    window_rotary: Rotary | None = None  # for the layers that have a window, if theirs differs
    unrotated: tuple[int, ...] = ()  # layers that are told no positions
    embedding_scale: float = 1.0
    side_vocab: int = 0  # the tokens that have an input for each layer
    logit_cap: float | None = None
    tied: bool = False
    # Where the tokenizer is. It is left out of comparisons, so that other weights of this shape compile nothing.
    source: str | None = field(default=None, compare=False)

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def layers(self) -> tuple[LayerConfig, ...]:
        return self.unlike or (self.layer,) * self.num_layers

    @property
    def stacks(self) -> dict[LayerConfig, tuple[int, ...]]:
        """Each kind of layer, and the layers that are of it."""
        layers = self.layers
        return {kind: tuple(i for i, x in enumerate(layers) if x == kind) for kind in dict.fromkeys(layers)}

    @property
    def recurrent(self) -> bool:
        """Whether it has a state, which cannot un-see a token."""
        return any(layer.recurrence for layer in self.unlike)

    def place_of(self, layer: int) -> tuple[int, int]:
        """Which stack holds a layer, and where."""
        return next((stack, own.index(layer)) for stack, own in enumerate(self.stacks.values()) if layer in own)

    def objection(self, axis: str, size: int) -> str | None:
        if axis == "pipeline" and self.num_layers % size:
            return f"pipeline={size} does not divide the model's {self.num_layers} layers"
        if found := next(filter(None, (kind.objection(axis, size) for kind in self.stacks)), None):
            return found
        if axis == "pipeline" and self.layers != self.layers[: self.num_layers // size] * size:
            return f"pipeline={size} would give its stages unlike runs of layers"
        return None
