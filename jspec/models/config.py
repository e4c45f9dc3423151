"""What tells one model family from another."""

from dataclasses import dataclass, field
from typing import Literal

from jspec.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """One decoder layer. Drafters build theirs from this too."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of each expert, if there are any
    norm: Literal["rms", "rms+1", "layer"] = "rms"  # Gemma stores its scales less 1
    norm_eps: float = 1e-6
    output_norms: bool = False  # on what attention and the MLP add to the stream
    qk_norm: bool = False
    attention_scale: float | None = None
    activation: Literal["silu", "gelu", "exact gelu", "relu"] = "silu"
    gated: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    experts: int = 0
    experts_per_token: int = 0
    renormalise_routes: bool = True

    def objection(self, axis: str, size: int, layers: int = 1) -> str | None:
        """Why a mesh axis of this size cannot split so many such layers."""
        if axis == "expert" and size > 1 and not self.experts:
            return "the model has no experts"
        counts = {
            "pipeline": {"layers": layers},
            "expert": {"experts": self.experts},
            "tensor": {"attention heads": self.heads, "MLP channels": self.mlp_width},
        }
        for what, count in counts.get(axis, {}).items():
            if count % size:
                return f"{axis}={size} does not divide the model's {count} {what}"
        if axis == "tensor" and self.kv_heads % size and size % self.kv_heads:
            return f"tensor={size} neither divides nor is a multiple of the model's {self.kv_heads} KV heads"
        return None


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    layer: LayerConfig
    vocab: int
    max_positions: int
    # For each layer, how many positions a token sees, its own included. None is all of them.
    windows: tuple[int | None, ...]
    rotary: Rotary | None = field(default_factory=Rotary)  # None: positions are learned
    window_rotary: Rotary | None = None  # for the layers that have a window, if theirs differs
    embedding_scale: float = 1.0
    tied: bool = False
    # Where the tokenizer is. It is left out of comparisons, so that other weights of this shape compile nothing.
    source: str | None = field(default=None, compare=False)

    @property
    def num_layers(self) -> int:
        return len(self.windows)
