"""The product with 8-bit inputs on each instruction set: on this processor, in emulation, and on ARM under QEMU."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pallas_kernels.matmul import matmul
from pallas_kernels.native import library
from tests.kernels.test_native import normal, stack_of

NATIVE = Path(library.__file__).parent
STANDALONE = Path(__file__).with_name("standalone")
ARM_COMPILER = "aarch64-linux-gnu-g++"
X86_BUILDS = [build for build in library.BUILDS if build != "dotprod"]

on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"),
    reason="needs g++ on x86 Linux",
)
with_arm_tools = pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)


def flags_of(build):
    """Returns the flags that an install gives this build."""
    cmake = (NATIVE / "CMakeLists.txt").read_text()
    avx512 = re.search(r"set\(AVX512 (.*)\)", cmake)[1]
    return re.search(rf"build\({build}\b(.*)\)", cmake)[1].replace("${AVX512}", avx512).split()


def compiled(folder, source, *flags, compiler="g++"):
    program = folder / Path(source).stem
    common = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread"]
    command = [compiler, *common, *flags, "-I", NATIVE, "-I", STANDALONE, STANDALONE / source, "-o", program]
    subprocess.run(command, check=True)
    return program


def output_of(*command):
    environment = os.environ | {"LD_PRELOAD": ""}  # the sanitizer must come before any other allocator
    return subprocess.check_output(command, text=True, env=environment).split()


@pytest.fixture(scope="module")
def runnable(tmp_path_factory):
    return output_of(compiled(tmp_path_factory.mktemp("builds"), "list_builds.cc"), *library.BUILDS)


@pytest.fixture(scope="module")
def fused_digest(tmp_path_factory):
    """The digest of the results with a fused multiply-add and no special instruction for bytes."""
    if "fma" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("this processor has no fused multiply-add")
    return output_of(compiled(tmp_path_factory.mktemp("fused"), "check_bytes.cc", *flags_of("avx2")))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_installed_builds_with_a_fused_multiply_add_give_the_same_bits(kind):
    builds = [build for build in library.runnable() if build != "portable" or platform.machine() != "x86_64"]
    if len(builds) < 2:
        pytest.skip("this processor runs no two such builds")
    backends = [library.load(build) for build in builds]
    x = normal(77, 100)
    weights = stack_of(kind, 35, 100, backends[0])
    first, *others = [matmul(x, weights, 2, len(x), backend=backend) for backend in backends]
    for other in others:
        np.testing.assert_array_equal(other, first)


@on_x86_linux
@pytest.mark.exhaustive
def test_the_builds_that_run_are_those_whose_features_linux_lists(runnable):
    features = {feature.replace("_", "") for feature in Path("/proc/cpuinfo").read_text().split()}
    needs = {build: {flag.removeprefix("-m").replace("-", "") for flag in flags_of(build)} for build in X86_BUILDS}
    assert runnable == [build for build in X86_BUILDS if needs[build] <= features]


@on_x86_linux
@pytest.mark.exhaustive
@pytest.mark.parametrize("build", X86_BUILDS)
def test_an_x86_build_gives_the_bits_of_scalar_arithmetic(build, runnable, fused_digest, tmp_path):
    program = compiled(tmp_path, "check_bytes.cc", *flags_of(build))
    if build not in runnable:
        pytest.skip("it compiles, but this processor cannot run it")
    digest = output_of(program)
    assert build == "portable" or digest == fused_digest


@on_x86_linux
@pytest.mark.exhaustive
def test_emulated_amx_gives_the_same_bits_and_stays_within_its_arrays(fused_digest, tmp_path):
    emulated = ["-include", Path(__file__).with_name("emulated.h"), "-DEMULATED_AMX", "-Wno-psabi"]
    sanitized = ["-O0", "-fsanitize=address"]
    program = compiled(tmp_path, "check_bytes.cc", *flags_of("avx2"), *emulated, *sanitized)
    assert output_of(program) == fused_digest


@on_x86_linux
@with_arm_tools
@pytest.mark.exhaustive
@pytest.mark.parametrize(("build", "core"), [("portable", "cortex-a53"), ("dotprod", "neoverse-n1")])
def test_an_arm_build_gives_the_same_bits(build, core, fused_digest, tmp_path):
    program = compiled(tmp_path, "check_bytes.cc", "-static", *flags_of(build), compiler=ARM_COMPILER)
    assert output_of("qemu-aarch64", "-cpu", core, program) == fused_digest
    assert ("sdot" in output_of("aarch64-linux-gnu-objdump", "-d", program)) == (build == "dotprod")


@with_arm_tools
@pytest.mark.exhaustive
def test_only_an_arm_core_with_the_dot_product_runs_that_build(tmp_path):
    program = compiled(tmp_path, "list_builds.cc", "-static", compiler=ARM_COMPILER)
    assert output_of("qemu-aarch64", "-cpu", "cortex-a53", program, *library.BUILDS) == ["portable"]
    assert output_of("qemu-aarch64", "-cpu", "neoverse-n1", program, *library.BUILDS) == ["portable", "dotprod"]
