"""What tells one model family from another."""

from dataclasses import dataclass, field

from jspec.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """One decoder layer. Drafters build theirs from this too."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float = 1e-6
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    layer: LayerConfig
    vocab: int
    max_positions: int
    # For each layer, how many positions a token sees, its own included. None is all of them.
    windows: tuple[int | None, ...]
    rotary: Rotary = field(default_factory=Rotary)
    tied: bool = False
    # Where the tokenizer is. It is left out of comparisons, so that other weights of this shape compile nothing.
    source: str | None = field(default=None, compare=False)

    @property
    def depth(self) -> int:
        return len(self.windows)
