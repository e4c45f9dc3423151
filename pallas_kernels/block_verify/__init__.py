"""Verification of a sampled chain of draft tokens against the target's distributions."""

from pallas_kernels.block_verify.api import Rule, block_verify

__all__ = ["Rule", "block_verify"]
