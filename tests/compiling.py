"""Published models' shapes, and ways to read what a compiler made of them."""

import math
import re

import jax
import jax.numpy as jnp

from jspec.checkpoints.config import transformer_config
from jspec.decoding.engine import Engine, Shape
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from jspec.parallel.topology import absent_devices
from pallas_kernels.backend import Backend


def qwen3(width, mlp, heads, layers, tied):
    return {
        "model_type": "qwen3",
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "num_hidden_layers": layers,
        "vocab_size": 151_936,
        "tie_word_embeddings": tied,
    }


QWEN3_8B = qwen3(4096, 12288, 32, 36, False)
QWEN3_4B = qwen3(2560, 9728, 32, 36, True)
QWEN3_06B = qwen3(1024, 3072, 16, 28, True)


def abstract_model(raw, topology, mesh=None):
    placement = Placement(make_mesh(mesh, absent_devices(topology)), Backend("gpu" if "h100" in topology else "tpu"))
    return Transformer(transformer_config(raw), jnp.bfloat16, placement).abstract()


def compile_programs(target, drafter, rows, slots, which=("admit", "advance")):
    with jax.sharding.use_abstract_mesh(target.placement.mesh.abstract_mesh):
        programs = dict(
            zip(
                ("allocate", "admit", "advance"),
                Engine(target, drafter, "auto").lower(Shape(rows, slots, 16)),
                strict=True,
            )
        )
        return [programs[name].compile() for name in which]


def loop_lines(text):
    """The instructions that run on their own in a round: those of the entry's loop and all that it calls, unfused."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    entry = bodies[re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]]
    [loop] = re.findall(r" while\(.*body=%([\w.-]+)", entry)
    waiting, seen, lines = [loop], {loop}, []
    while waiting:
        for line in bodies[waiting.pop()].splitlines():
            lines.append(line)
            called = set() if " fusion(" in line else (set(re.findall(r"%([\w.-]+)", line)) & bodies.keys()) - seen
            seen |= called
            waiting += called
    return lines


def kernels_in(lines):
    calls = [line for line in lines if re.search(r'custom_call_target="[^"]*(tpu_custom_call|triton)', line)]
    names = ("tree_attention", "block_verify_normalise", "block_verify_residual")
    return {name: sum(name in call for call in calls) for name in names}


def copies_of(lines, arrays):
    """Copies and transposes as large as one of the arrays. A TPU's moves to and from its fast memory, S(1), aside."""
    sizes = {math.prod(x.shape) for x in arrays}
    pattern = r"%(\S+) = \(?bf16\[([\d,]+)\](\S*) (?:[^=]*? )?([\w-]+)\("
    found = [match for line in lines if (match := re.search(pattern, line))]
    return [
        match.string[:200]
        for match in found
        if math.prod(map(int, match[2].split(","))) in sizes
        and not (match[4] == "copy-start" and "S(1)" in match.string.partition(" copy-start")[0])
        and (
            match[4] in ("copy", "copy-start", "transpose")
            or (match[4] == "fusion" and re.search("copy|transpose", match[1]))
        )
    ]
