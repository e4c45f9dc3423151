"""First-order Markov chains, whose laws can be worked out by hand, and real transformers that compute them."""

import numpy as np

TARGET = np.array([[0.3, 0.4, 0.3], [0.2, 0.2, 0.6], [0.1, 0.6, 0.3]])
DRAFT = np.array([[0.1, 0.3, 0.6], [0.3, 0.5, 0.2], [0.7, 0.1, 0.2]])


def markov_model(transitions, kernels="auto"):
    """One-hot embeddings, a layer that adds nothing, and the log of the table as its head."""
    from jspec.models.weights import map_weights  # the kernels' tests read the tables where Flax is not installed
    from tests.helpers import random_model

    size = len(transitions)
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2, "intermediate_size": 1}
    model = random_model(
        vocab_size=size, hidden_size=size, num_hidden_layers=1, rms_norm_eps=0, kernels=kernels, **shape
    )
    values = {"embed_tokens.weight": np.eye(size), "norm.weight": size**-0.5, "lm_head.weight": np.log(transitions).T}
    return map_weights(lambda name, w: 0 * w[...] + np.float32(values.get(name, 0)), model)


def markov_law(transitions, start=0):
    return lambda prefix: np.asarray(transitions)[(start, *prefix)[-1]]
