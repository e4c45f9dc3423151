"""A round as it is compiled for a chip that is not there, held against the bytes that it must read. Nothing runs."""

import time
from collections.abc import Iterator
from typing import Any

import jax

from jspec.benchmark.hlo import Program, kind_of
from jspec.benchmark.plan import cases, sizes_for
from jspec.benchmark.work import work_of_a_round
from jspec.decoding.drafter import Drafter
from jspec.decoding.needs import Needs
from jspec.decoding.sampling import Sampling
from jspec.decoding.unverified import NoTarget
from jspec.engine.compiler import Compiler
from jspec.engine.programs import Blueprint, Programs
from jspec.engine.runner import blueprint_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.interface.intake import is_coupled
from jspec.interface.preparation import for_scheduling, is_scheduled
from jspec.models.cache import caches
from jspec.models.experts import Experts
from jspec.models.linear import Table
from jspec.models.transformer import Transformer
from jspec.models.weights import is_network
from jspec.parallel.fit import describe
from jspec.parallel.topology import BANDWIDTH
from jspec.runtime import progress


def audits(topology: str, model: str, options: list[dict[str, Any]], **settings: Any) -> Iterator[dict[str, Any]]:
    """One for each case of a plan and each set of a prompt's options. The time is a prediction from bytes alone."""
    plain: dict[tuple[int, Needs], int] = {}
    for case in cases(topology, model, **settings):
        scheduled = is_scheduled(case.drafter, case.draft_tokens, case.verify)
        case = case._replace(drafter=for_scheduling(case.drafter, case.verify)) if scheduled else case
        blueprint, alone = blueprint_of(case.verifying, case.drafter, case.verify, scheduled), Drafter()
        for given in options:
            sampling = {name: given[name] for name in vars(Sampling()) if name in given}
            kind = Sequence([], 0, sampling, coupled=is_coupled(case.verify, given.get("seed"))).needs
            figures = audit(blueprint, sizes_for(case, kind))
            if case.drafter.draft_tokens and (case.rows, kind) not in plain:
                sizes = sizes_for(case._replace(drafter=alone, verify="auto"), kind)
                plain[case.rows, kind] = audit(blueprint_of(case.target, alone, "auto"), sizes)["bytes"]
            plain.setdefault((case.rows, kind), figures["bytes"])
            yield {"topology": topology, "drafter": case.name, "verify": case.verify, **figures} | {
                "max_length": case.length,
                "sampling": kind.sampling,
                "predicted_seconds": figures["bytes"] / BANDWIDTH[topology.partition(":")[0]],
                "predicted_plain_steps": figures["bytes"] / plain[case.rows, kind],
            }


def audit(blueprint: Blueprint, sizes: Sizes) -> dict[str, Any]:
    """Compiles the rounds, and returns their figures."""
    began = time.monotonic()
    with progress.step("Compiling"):
        loop = Compiler(blueprint).compile(sizes, "rounds")
    seconds = time.monotonic() - began
    return figures_of(Program(loop.as_text() or ""), blueprint, sizes) | {"compile_seconds": seconds}


def figures_of(loop: Program, blueprint: Blueprint, sizes: Sizes) -> dict[str, Any]:
    """For one chip, with all pages in use. A scheduled round counts at its deepest and widest."""
    target, drafter = blueprint.target, blueprint.drafter
    placement = target.placement
    scheduled = blueprint.limits.scheduled
    places = blueprint.ladder(sizes).sizes[-1] if scheduled else sizes.rows // placement.row_shards * drafter.nodes
    networks = [x for x in jax.tree.leaves((target, drafter), is_leaf=is_network) if is_network(x)]
    reads = [read for network in networks if not isinstance(network, NoTarget) for read in _weights(network, places)]
    if any(getattr(x, "lm_head", x) is None for x in networks[1:] if not isinstance(x, Transformer)):
        reads += [(x, 1, 1) for x in _own(target.head)]  # a borrowed head is read again, in the drafter's pass
    state, pools = Programs(blueprint, sizes).outline
    for cache, pool in zip(caches(state), pools, strict=True):
        layers = max(1, len(cache.kinds) // cache.placement.size("pipeline"))
        reads += [(jax.ShapeDtypeStruct((x.size // placement.mesh.size,), x.dtype), 1, layers) for x in pool]

    shares = {(kind_of(x.dtype), x.size, x.shape[-2:-1]): share / calls for x, share, calls in reads}
    work = work_of_a_round(loop, shares)
    return {
        "mesh": describe(placement.mesh.shape),
        "rows": sizes.rows,
        "nodes": drafter.nodes,
        "scheduled": scheduled,
        "waits": 0 if placement.branching else work["waits"],
        **{name: work[name] for name in ("launches", "collectives", "bytes")},
        "needed_bytes": round(sum(x.size * x.dtype.itemsize * share for x, share, _ in reads)),
    }


def _weights(network: Any, tokens: int) -> Iterator[tuple[jax.ShapeDtypeStruct, float, int]]:
    """Each array that a pass multiplies by, the share of it that is read, and in how many calls."""
    layer = network.config.layer
    routed = 1 - (1 - layer.experts_per_token / layer.experts) ** tokens if layer.experts else 1  # if routing is even
    stacks = [id(stack) for stack in network.stacks] if isinstance(network, Transformer) else []
    for part in jax.tree.leaves(network, is_leaf=lambda node: id(node) in stacks or isinstance(node, Table)):
        for node in jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Experts | Table)):
            for x in () if isinstance(node, Table) else _own(node):
                share = routed if isinstance(node, Experts) and x.ndim == 4 else 1
                yield x, share, x.shape[0] if id(part) in stacks else 1


def _own(tree: Any) -> list[jax.ShapeDtypeStruct]:
    """What one device holds."""
    return [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree)]
