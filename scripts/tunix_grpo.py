"""Tunix's own GRPOLearner trains a toy through jspec, and the two sides' log-probabilities are compared at each step.

Needs google-tunix 0.1.8. The reward is the share of an answer's tokens that are even.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params_safetensors as gemma3_params
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.writing import write_model
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.mesh import Placement, make_mesh
from jspec.tunix import rollout_engine

VOCAB, PAD, EOS, ANSWER, TEMPERATURE = 32, 0, 1, 8, 0.9
LLAMA_THETA = 1_000_000  # Tunix's Llama 3 uses this, whatever its config says

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--family", choices=["llama", "gemma3"], default="llama")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--offload", action="store_true")
parser.add_argument("--steps", type=int, default=16)
args = parser.parse_args()


class Tokenizer:
    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def bos_id(self):
        return 2

    def eos_id(self):
        return EOS

    def pad_id(self):
        return PAD


def write_toy(folder, vocab):
    raw = {"num_hidden_layers": 1, "vocab_size": vocab, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    raw |= {"num_attention_heads": 4, "num_key_value_heads": 2, "model_type": "llama", "tie_word_embeddings": False}
    if args.family == "gemma3":
        raw |= {"model_type": "gemma3_text", "tie_word_embeddings": True, "query_pre_attn_scalar": 8}
    else:
        raw["rope_theta"] = LLAMA_THETA
    config = transformer_config(raw)
    shapes = tensor_shapes(Transformer(config, np.float32, Placement(make_mesh())))
    random = np.random.default_rng(0)
    values = {name: random.normal(size=x.shape) * 0.15 for name, x in shapes.items()}
    if args.family == "llama":
        values |= {name: 1 + x for name, x in values.items() if x.ndim == 1}
    folder.mkdir()
    write_model(folder, raw, config, values, np.float32)
    return str(folder)


def load_actor(folder):
    sizes = {"num_layers": 1, "embed_dim": 32, "hidden_dim": 48, "head_dim": 8, "num_heads": 4, "num_kv_heads": 2}
    if args.family == "gemma3":
        config = gemma3.ModelConfig(**sizes, num_embed=VOCAB, sliding_window_size=4096)
        return gemma3_params.create_model_from_safe_tensors(folder, config, dtype=np.float32)
    config = llama3.ModelConfig(**sizes, vocab_size=VOCAB, rope_theta=LLAMA_THETA, norm_eps=1e-6)
    return llama3_params.create_model_from_safe_tensors(folder, config, dtype=np.float32)


def reward(prompts, completions, **_):
    shares = [sum(int(word) % 2 == 0 and int(word) != PAD for word in text.split()) / ANSWER for text in completions]
    rewards.append(np.mean(shares))
    return shares


def compared(generate):
    """Wraps the cluster's `generate`, to ask the trainer's model about each batch that jspec samples."""

    def wrapper(*arguments, **keywords):
        output = generate(*arguments, **keywords)
        prompts = output.left_padded_prompt_tokens
        answers = np.array([np.pad(row, (0, ANSWER - len(row)), constant_values=PAD) for row in output.tokens])
        mask = [
            [*(np.arange(prompts.shape[1]) >= prompts.shape[1] - length), *(np.arange(ANSWER) < len(row))]
            for length, row in zip(output.prompt_lengths, output.tokens, strict=True)
        ]
        graph, state = nnx.split(cluster.actor_trainer.model)
        state = jax.tree.map(np.array, state)  # it may be offloaded
        trainer = common.compute_per_token_logps(
            graph, state, prompts, answers, PAD, EOS, temperature=TEMPERATURE, token_mask=np.array(mask)
        )
        scored = cluster.rollout.get_per_token_logps(prompts, answers)
        for sampled, again, theirs in zip(output.logprobs, np.asarray(scored), np.asarray(trainer), strict=True):
            gaps.extend(np.abs(sampled - theirs[: len(sampled)]))
            gaps.extend(np.abs(again - theirs)[: len(sampled)])
        return output

    return wrapper


rewards, gaps = [], []
with tempfile.TemporaryDirectory() as root:
    actor = load_actor(write_toy(Path(root) / "actor", VOCAB))
    # As on the hub, Gemma's checkpoint has more rows than Tunix's model.
    origin = write_toy(Path(root) / "origin", VOCAB + 4 * (args.family == "gemma3"))
    if args.lora:
        provider = qwix.LoraProvider(module_path=".*_proj|.*_einsum", rank=4, alpha=8.0)
        actor = qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys([rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT], mesh),
        rollout_engine=rollout_engine(origin, "ngram", draft_tokens=2),
        offload_to_cpu=args.offload,
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-2), eval_every_n_steps=10**6, max_steps=args.steps
        ),
        rollout_config=RolloutConfig(
            max_tokens_to_generate=ANSWER, max_prompt_length=8, temperature=TEMPERATURE, return_logprobs=True
        ),
    )
    cluster = rl_cluster.RLCluster(actor=actor, tokenizer=Tokenizer(), cluster_config=config)
    cluster.generate = compared(cluster.generate)
    cluster.generate(prompt_token_ids=[[PAD, 5, PAD, 6], [7, 8]] * 8)
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.0), reward)
    learner.train([{"prompts": np.array(["3 4 5", "6 7"])}] * args.steps)

print(f"reward: {np.mean(rewards[:4]):.2f} in the first four steps, {np.mean(rewards[-4:]):.2f} in the last four")
print(f"largest gap between jspec's and the trainer's log-probabilities: {max(gaps):.1e}")
