import gc
import os
import signal
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.chosen import CHOSEN
from tests.program_budget import ProgramBudget

# Before jax is imported: stay on the CPU unless `--device` says otherwise, and keep libtpu from looking for a cloud
# metadata service.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # each test worker compiles on its own
# The models here are tiny, so nearly all of the time goes into compiling them.
FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
FLAGS += " --xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):  # halves that time, and later releases do not know the flag
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
gc.set_threshold(50_000)  # tracing makes many objects, and few cycles
# A shell starts a background job with Ctrl-C ignored, and the tests that press it would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["JAX_NUM_CPU_DEVICES"] = "32"
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers and their subprocesses inherit it, and so share their programs
    CACHE = tempfile.TemporaryDirectory()
    os.environ["JSPEC_CACHE"] = CACHE.name

# What `--device` runs: the kernels and the loop, on one device.
ON_A_DEVICE = ("tests/test_device.py", "tests/decoding/test_loop.py", "tests/decoding/test_law.py")
PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu", "cpu": "cpu"}
MOST_MAPS = 15_000  # Linux allows a process 65,530


def pytest_addoption(parser):
    parser.addoption("--program-budget", type=int, help="fail if more large programs than this are compiled")
    parser.addoption(
        "--device", choices=PLATFORMS, help="run the tests of the kernels and the loop there, and no others"
    )


def pytest_configure(config):
    if device := config.option.device:
        if device != "cpu" and config.getoption("numprocesses", None):
            raise pytest.UsageError("one process takes the whole device: leave out -n")
        os.environ["JAX_PLATFORMS"] = PLATFORMS[device]
        config.option.markexpr = "not exhaustive"
        if config.args_source != pytest.Config.ArgsSource.ARGS:
            config.args = [str(config.rootpath / path) for path in ON_A_DEVICE]
        if device != "cpu" and os.environ["XLA_FLAGS"] == FLAGS:  # a device gets the programs that users get
            del os.environ["XLA_FLAGS"]
    if config.option.program_budget is not None:
        config.pluginmanager.register(ProgramBudget(config))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    found = set()
    for item in items:
        if names := CHOSEN & {item.nodeid, item.nodeid.partition("[")[0]}:
            item.add_marker("chosen")
            found |= names
    missing = CHOSEN - found
    if config.args_source != pytest.Config.ArgsSource.ARGS and missing and not config.option.device:
        raise pytest.UsageError(f"tests/chosen.py names tests that do not exist: {sorted(missing)}")


@pytest.fixture(autouse=True, scope="session")
def _keep_compilations():
    """jspec keeps its engine's programs itself. This is for all the others, such as `decode` and training."""
    import jax

    jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["JSPEC_CACHE"], "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True, scope="module")
def _forget_compilations():
    """Programs are shared between modules for as long as they can be, but thousands would exhaust the memory maps."""
    yield
    import jax

    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from tests.helpers import write_chat_model

    return write_chat_model(tmp_path_factory.mktemp("chat"))
