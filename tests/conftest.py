import os

# Before jax is imported: stay on the CPU, and keep libtpu from looking for a cloud metadata service.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
