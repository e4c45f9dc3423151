import contextlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from safetensors.numpy import load_file, save_file

from jspec import Draft, Drafter
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.placing import place
from jspec.models.block import Block
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise, map_tensors, tensor_shapes, to_tensors
from jspec.parallel.mesh import make_mesh

TINY = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 32,
    "max_position_embeddings": 256,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}!{% endif %}{% endif %}"
)


def random_model(seed=0, dtype=jnp.float32, kernels="auto", **changes):
    """On the native kernels, where they are built. `kernels="xla"` takes the path that accelerators take."""
    config = transformer_config(TINY | changes)
    model = Transformer(config, dtype, place(config.layer, dtype, make_mesh(), kernels))
    return initialise(model, jax.random.key(seed))


def perturbed(model, size=0.15):
    """A drafter that is often right and often wrong."""
    random = np.random.default_rng(1)
    tensors = to_tensors(model)
    noisy = {
        name: tensors[name] * (1 + size * random.standard_normal(w.shape, np.float32))
        for name, w in tensor_shapes(model).items()
    }
    return map_tensors(lambda name, w: jnp.asarray(noisy[name], w.dtype), model)


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def read_checkpoint(folder):
    return json.loads((Path(folder) / "config.json").read_text()), load_file(Path(folder) / "model.safetensors")


def write_model(folder, seed=0, **changes):
    weights = to_tensors(random_model(seed, **changes))
    tensors = {("" if "lm_head" in name else "model.") + name: w for name, w in weights.items()}
    return write_checkpoint(folder, TINY | changes, tensors)


def write_tokenizer(folder, reverse=False):
    """One token for each byte, so that most characters outside ASCII span several tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(alphabet[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


def write_chat_model(folder, seed=0, **changes):
    return write_tokenizer(write_model(folder, seed, **{"vocab_size": 258, "eos_token_id": 1} | changes))


@jax.jit
def full_logits(model, tokens):
    """Of one sequence, in one pass without a cache."""
    block = Block.causal(jnp.zeros(1, jnp.int32), len(tokens))
    return model.logits(model(jnp.asarray(tokens)[None], block).hidden)[0]


def assert_greedy(model, prompt, tokens):
    """The oracle that shares no code with the loop: each token is the argmax of an uncached pass."""
    sequence = np.array([*prompt, *tokens])
    logits = full_logits(model, np.pad(sequence, (0, -len(sequence) % 64)))
    assert list(tokens) == logits[len(prompt) - 1 : len(sequence) - 1].argmax(-1).tolist()


def random_prompts(*lengths, vocab=32):
    random = np.random.default_rng(len(lengths))
    return [random.integers(0, vocab, length).tolist() for length in lengths]


class Constant(Drafter):
    token: int = 3
    draft_tokens: int = struct.field(default=2, kw_only=True, pytree_node=False)

    def propose(self, target, memory, context, depth):
        return Draft.chain(context.root, jnp.full((len(context.root), self.draft_tokens), self.token)), memory


class Spy(Drafter):
    """Keeps every draft of the drafter that it wraps, with the rows' lengths, in `Spy.seen`, and its features."""

    inner: Drafter
    seen, features = [], []

    @classmethod
    def on(cls, inner):
        cls.seen.clear()
        cls.features.clear()
        return cls(inner, draft_tokens=inner.draft_tokens)

    feature_layers = property(lambda self: self.inner.feature_layers)
    nodes = property(lambda self: self.inner.nodes)

    def start(self, *arguments):
        return self.inner.start(*arguments)

    def observe(self, target, memory, chunk):
        jax.debug.callback(lambda features: Spy.features.extend(np.concatenate(features)), chunk.features)
        return self.inner.observe(target, memory, chunk)

    def propose(self, target, memory, context, depth):
        draft, memory = self.inner.propose(target, memory, context, depth)
        jax.debug.callback(lambda *seen: Spy.seen.append(jax.tree.map(np.array, seen)), context.lengths, draft)
        return draft, memory


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
