"""Accelerators that are not there. The real compilers can build for them, given the `compilers` extra."""

import functools
import os
import re

import jax
from jax.experimental import topologies

from jspec.runtime.validation import first_line

H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 clock_rate_ghz: 1.98
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 device_memory_size: 84942979072
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
CHIP_BYTES = {"v4": 32 << 30, "v5e": 16 << 30, "v5p": 95 << 30, "v6e": 32 << 30, "h100": 79 << 30}


@functools.cache
def absent_devices(name: str) -> list[jax.Device]:
    """The devices of a TPU slice such as `v5e:4x4`, or of some GPUs such as `h100:8`."""
    chip, _, shape = name.partition(":")
    if chip not in CHIP_BYTES or not re.fullmatch(r"[1-9]\d*" if chip == "h100" else r"\d+x\d+(x\d+)?", shape):
        raise ValueError(f"{name!r} is no topology: write v5e:4x4 or h100:8, with a chip from {', '.join(CHIP_BYTES)}")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # libtpu would ask a cloud's metadata service where it runs
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")  # and without these two, complain that it cannot tell
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    try:
        if chip == "h100":
            return topologies.get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{shape}").devices
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        cause = first_line(error)
        raise ValueError(f'cannot compile for {name} ({cause}): check it, and pip install ".[compilers]"') from error
