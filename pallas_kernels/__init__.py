"""Kernels for speculative decoding, each with a `jax.numpy` definition, a TPU version and a GPU version.

They take arrays and know nothing of models or meshes. Call them where every mesh axis is manual.
"""
