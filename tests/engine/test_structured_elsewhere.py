"""Constraints on the GPU's compiler, on several processes, and on one core."""

import dataclasses
import os
import subprocess
import sys

import pytest
from jax._src import compiler as jax_compiler
from jax._src import xla_bridge

import jspec
from jspec.engine.capacity import Capacity
from jspec.engine.compiler import CALLBACK, Compiler
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import Demand
from jspec.methods.ngram import NGram
from pallas_kernels.backend import XLA
from tests.compiling import SMOLLM2_135M, abstract_model, sizes_for
from tests.constraints import NESTED
from tests.helpers import random_model
from tests.parallel.test_hosts import two_processes


@pytest.mark.compilers
def test_a_constrained_round_compiles_for_a_gpu(monkeypatch):
    # For an absent device, jax can neither tell the kind of GPU nor bind Python functions. The program is the same.
    canonical = xla_bridge.canonicalize_platform
    compile_with_callbacks = jax_compiler.backend_compile_and_load
    monkeypatch.setattr(jax_compiler, "backend_compile_and_load", lambda *given: compile_with_callbacks(*given[:4], []))
    monkeypatch.setattr(xla_bridge, "canonicalize_platform", lambda name: "cuda" if name == "gpu" else canonical(name))
    target = abstract_model(SMOLLM2_135M | {"num_hidden_layers": 1}, "h100:1")
    sizes = dataclasses.replace(sizes_for(target, NGram(), 8, 512), constrained=True)
    program = Compiler(blueprint_of(target, NGram())).compile(sizes, "rounds")
    assert CALLBACK.search(program.as_text())


def test_only_a_constraint_brings_a_callback_of_jax_into_a_program():
    capacity = Capacity(random_model().with_backend(XLA), NGram())
    assert not capacity.sizes(Demand(length=10, top=5, biases=1), 1).constrained
    assert capacity.sizes(Demand(length=10, constrained=True), 1).constrained


ON_TWO_PROCESSES = """
import sys, jspec
from jspec.parallel import hosts
from tests.constraints import NESTED, Breaking
hosts.connect(sys.argv[4], 2, int(sys.argv[-1]))
llm = jspec.LLM(sys.argv[1], "ngram", draft_tokens=2, mesh={sys.argv[2]: 2})
requests = llm.requests(["Hi"], {"json_schema": NESTED, "n": 3, "temperature": 1.0, "seed": 0, "max_new_tokens": 24})
requests[2].sequence.constraint = Breaking(after=[])
llm.engine.submit(request.sequence for request in requests)
print("result", [request.result().tokens for request in requests[:2]], requests[2].sequence.error is not None)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", ["data", "tensor"])
def test_two_processes_agree_on_masks_and_on_the_failure_of_a_matcher(chat_model, axis):
    with two_processes(chat_model, axis, program=("-c", ON_TWO_PROCESSES)) as both:
        outputs = [process.communicate() for process in both]
    results = jspec.LLM(chat_model).generate("Hi", json_schema=NESTED, n=2, temperature=1.0, seed=0, max_new_tokens=24)
    for out, err in outputs:
        assert f"result {[result.tokens for result in results]} True" in out, err


ON_ONE_CORE = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jspec
llm = jspec.LLM(sys.argv[1], "ngram", draft_tokens=2, kernels=sys.argv[2])
print(*(result.text for result in llm.generate(["Hi", "Ho"], choices=["on one core"])), sep=", ")
next(iter(llm.stream("Hi", regex="a{900}", max_new_tokens=200)))  # the process ends while a step asks for masks
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it pins the process to a core")
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_asking_the_host_deadlocks_neither_on_one_core_nor_at_exit(chat_model, kernels):
    command = [sys.executable, "-c", ON_ONE_CORE, chat_model, kernels]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    assert subprocess.check_output(command, env=environment, text=True, timeout=240) == "on one core, on one core\n"
