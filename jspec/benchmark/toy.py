"""A toy teacher whose joint law is known exactly, and how far a K-Forcing student is from it."""

import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import write_whole
from jspec.checkpoints.folders import model_files, staged
from jspec.checkpoints.writing import write_model
from jspec.decoding.decode import decode
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import Sampling
from jspec.methods.shared.student import random_weight
from jspec.models.block import Block
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.mesh import Placement, make_mesh
from jspec.training.new_model import llama
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train

# Each row is the next token's law after one token. Neighbours depend strongly on each other.
TRANSITIONS = np.array([[0.55, 0.3, 0.1, 0.05], [0.05, 0.1, 0.7, 0.15], [0.3, 0.05, 0.05, 0.6], [0.1, 0.65, 0.2, 0.05]])
VOCAB, WIDTH, LENGTH = len(TRANSITIONS), 64, 16
PROMPT = (1, 2, 3, 1, 2, 0)
TOKENS = 4  # of the joint law
ROWS = 4096


def write_teacher(folder: Path, prompts: int = 2048) -> Path:
    """Embedding and head hold the table. Two small random layers then make the law depend on the whole context."""
    raw, random = llama(VOCAB, WIDTH, 2, LENGTH) | {"num_attention_heads": 4}, np.random.default_rng(0)
    config = transformer_config(raw)
    shapes = tensor_shapes(Transformer(config, jnp.float32, Placement(make_mesh())))
    values = {name: random_weight(name, weight.shape, random) for name, weight in shapes.items()}
    values["embed_tokens.weight"] = np.eye(VOCAB, WIDTH) * WIDTH**0.5
    values["lm_head.weight"] = np.log(TRANSITIONS).T @ np.eye(VOCAB, WIDTH) / WIDTH**0.5
    with staged(folder) as staging:  # over the same teacher, this changes nothing
        write_model(staging, raw, config, values, np.float32)
        write_whole(staging / "prompts.jsonl", "".join(f"[{index % VOCAB}]\n" for index in range(prompts)).encode())
        if others := [name for name in model_files(folder) if not (staging / name).exists()]:
            raise FileExistsError(f"{folder} holds another model's {others[0]}: name another folder")
    return folder


def distil(teacher: Path, out: Path, **settings: Any) -> Path:
    """Trains a student with k = 4 on the teacher's own samples. The settings are those of `Recipe`."""
    data = DataRecipe(str(teacher / "prompts.jsonl"), data=str(teacher / "data.jsonl"), data_batch_size=64)
    defaults: Any = {"batch_size": 16, "anchors": 8, "learning_rate": 2e-3, "evaluations": 1}
    train(teacher, out, Recipe("kforcing", **defaults | settings), data)
    return out


def exact_law(teacher: Transformer) -> np.ndarray:
    """The probability of every sequence of `TOKENS` after `PROMPT`, with an axis for each position."""
    tokens = np.array([[*PROMPT, *more] for more in itertools.product(range(VOCAB), repeat=TOKENS)])
    block = Block.causal(jnp.zeros(len(tokens), jnp.int32), tokens.shape[1])
    p = jax.jit(lambda model: jax.nn.softmax(model.logits(model(jnp.asarray(tokens), block).hidden)))(teacher)
    own = np.take_along_axis(np.asarray(p, np.float64)[:, -TOKENS - 1 : -1], tokens[:, -TOKENS:, None], axis=2)
    return own.prod((1, 2)).reshape((VOCAB,) * TOKENS)


def sampled_law(teacher: Transformer, student: Drafter | None, samples: int, verify: str = "none") -> np.ndarray:
    """The same, counted over real decoding."""
    prompts, counts = (np.tile(PROMPT, (ROWS, 1)), np.full(ROWS, len(PROMPT))), np.zeros((VOCAB,) * TOKENS)
    for seed in range(-(-samples // ROWS)):
        settings = jax.random.key(seed), Sampling(temperature=1.0)
        decoded = decode(teacher, student, *prompts, *settings, max_new_tokens=TOKENS, verify=verify)
        np.add.at(counts, tuple(np.asarray(decoded.tokens).T), 1)
    return counts / counts.sum()
