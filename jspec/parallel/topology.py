"""Accelerators that are not there. The real compilers can build for them, given the `compilers` extra."""

import functools
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jspec.runtime.validation import first_line

CHIP_BYTES = {"v4": 32 << 30, "v5e": 16 << 30, "v5p": 95 << 30, "v6e": 32 << 30}
CHIP_BYTES |= {"h100": 79 << 30, "a100": 39 << 30, "l4": 22 << 30, "t4": 15 << 30}
# Of each chip's memory, in bytes a second: the makers' peak figures.
BANDWIDTH = {"v4": 1200e9, "v5e": 819e9, "v5p": 2765e9, "v6e": 1640e9}
BANDWIDTH |= {"h100": 3352e9, "a100": 1555e9, "l4": 300e9, "t4": 320e9}
# Of an absent GPU's driver and runtime. Without them, XLA would leave loops and kernels out of CUDA graphs.
CUDA_MAJOR, CUDA_MINOR = 12, 9


class Gpu(NamedTuple):
    kind: str
    major: int
    minor: int
    cores: int
    threads_per_core: int
    gigahertz: float
    shared_kib: int  # that one block may have
    l2_mib: int


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 1.98, 227, 50),
    "a100": Gpu("NVIDIA A100-SXM4-40GB", 8, 0, 108, 2048, 1.41, 163, 40),
    "l4": Gpu("NVIDIA L4", 8, 9, 58, 1536, 2.04, 99, 48),
    "t4": Gpu("Tesla T4", 7, 5, 40, 1024, 1.59, 64, 4),
}


def _target_config(chip: str) -> str:
    gpu = GPUS[chip]
    return f"""
    gpu_device_info {{
      name: "{gpu.kind}" cuda_compute_capability {{ major: {gpu.major} minor: {gpu.minor} }}
      core_count: {gpu.cores} fpus_per_core: {64 if chip in ("a100", "t4") else 128} clock_rate_ghz: {gpu.gigahertz}
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {gpu.threads_per_core}
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {gpu.shared_kib << 10}
      shared_memory_per_core: {gpu.shared_kib + 1 << 10} l2_cache_size: {gpu.l2_mib << 20}
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: {BANDWIDTH[chip]:.0f} device_memory_size: {CHIP_BYTES[chip]}
      driver_version: "{CUDA_MAJOR}.{CUDA_MINOR}.0" runtime_version: "{CUDA_MAJOR}.{CUDA_MINOR}.0"
    }}
    runtime_version {{ major: {CUDA_MAJOR} minor: {CUDA_MINOR} }}
    platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{gpu.kind}"
    """


@functools.cache
def absent_devices(name: str) -> list[jax.Device]:
    """The devices of a TPU slice such as `v5e:4x4`, or of some GPUs such as `h100:8`."""
    chip, _, shape = name.partition(":")
    if chip not in CHIP_BYTES or not re.fullmatch(r"[1-9]\d*" if chip in GPUS else r"\d+x\d+(x\d+)?", shape):
        raise ValueError(f"{name!r} is no topology: write v5e:4x4 or h100:8, with a chip from {', '.join(CHIP_BYTES)}")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # libtpu would ask a cloud's metadata service where it runs
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")  # and without these two, complain that it cannot tell
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    try:
        if chip in GPUS:
            config = _target_config(chip)
            return topologies.get_topology_desc("", "cuda", target_config=config, topology=f"1x1x{shape}").devices
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        cause = first_line(error)
        raise ValueError(f'cannot compile for {name} ({cause}): check it, and pip install ".[compilers]"') from error
