"""Measures speed, always as a ratio to plain decoding in the same run."""
