"""Attention from a block of new tokens to each row's cached prefix and to the block itself."""

from pallas_kernels.tree_attention.api import tree_attention
from pallas_kernels.tree_attention.softmax import merge

__all__ = ["merge", "tree_attention"]
