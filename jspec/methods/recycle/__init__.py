"""A drafter with no weights, which remembers what the target has predicted.

The idea is Token Recycling's (Luo et al., 2024), with longer keys, probabilities, and lookups in the same tree.
"""
