"""Remakes the draft logits of transformers' Gemma 4 assistants: `python -m tests.parity.make_assistants`.

The assistant is called directly. transformers' own loop would show it a rejected row, and two more than the window.
It computes in float64, because a chain magnifies rounding at every step.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.parity import make

ROOTS, STEPS = 12, 3
TEXT = make.BASE | make.GEMMA4 | {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
TEXT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
TEXT |= {"num_hidden_layers": 3, "layer_types": [make.S, make.S, make.F]}
CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}
LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# For each target: the assistant's type, its own keys and those of its layers.
CASES = {
    "gemma4-side": ("gemma4_assistant", CENTROIDS, {}),
    "gemma4-unified": ("gemma4_unified_assistant", {"tie_word_embeddings": False}, LARGE),
}


def tensors(shapes):
    order = np.random.RandomState(0).permutation(TEXT["vocab_size"])
    return {name: order if name.endswith("ordering") else x for name, x in make.tensors(shapes).items()}


def main():
    import torch
    from safetensors.numpy import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    class InFloat64(torch.overrides.TorchFunctionMode):
        """Whatever a model's dtype, transformers asks for float32 in its norms, rotations and softmaxes."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            def widened(x):
                return torch.float64 if x is torch.float32 else x

            if function is torch.Tensor.float:
                function = torch.Tensor.double
            return function(*map(widened, args), **{key: widened(x) for key, x in (kwargs or {}).items()})

    def opened(kind, folder, values):
        save_file(values, Path(folder) / "model.safetensors", {"format": "pt"})
        return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float64).eval()

    @torch.no_grad()
    def draft(target, assistant, text):
        out = target(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        shared, seen = dict(out.shared_kv_states), TEXT["sliding_window"] - 1
        shared[make.S] = tuple(x[:, :, -seen:] for x in shared[make.S])
        token, state, logits = torch.tensor([text[-1:]]), out.last_hidden_state[:, -1:], []
        for _ in range(STEPS):
            inputs = torch.cat([target.get_input_embeddings()(token), state], -1)
            step = assistant(
                inputs_embeds=inputs, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared
            )
            token, state = step.logits.argmax(-1), step.last_hidden_state
            logits.append(step.logits[0, 0].numpy())
        return logits

    for name, (model_type, own, layers) in CASES.items():
        with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as folder:
            config, values, _ = make.load(name)
            (Path(theirs) / "config.json").write_text(json.dumps(config))
            target = opened(AutoModelForImageTextToText, theirs, values).model.language_model
            settings = own | {"text_config": TEXT | layers, "backbone_hidden_size": make.BASE["hidden_size"]}
            AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
            shapes = {key: x.shape for key, x in load_file(Path(folder) / "model.safetensors").items()}
            assistant = opened(AutoModelForCausalLM, folder, tensors(shapes))
            with InFloat64():
                logits = [
                    [draft(target, assistant, prompt + answer[: 1 + root]) for root in range(ROOTS)]
                    for prompt, answer in zip(make.PROMPTS, make.answers(name)[0], strict=True)
                ]
            stored = {"config": (Path(folder) / "config.json").read_text(), "shapes": json.dumps(shapes)}
        np.savez_compressed(make.HERE / f"assistant-{name}.npz", **stored, logits=logits)


def load(name):
    """The config, the tensors, and the logits of each step from each root in the answer to each of `make.PROMPTS`."""
    stored = np.load(make.HERE / f"assistant-{name}.npz")
    return json.loads(stored["config"].item()), tensors(json.loads(stored["shapes"].item())), stored["logits"]


if __name__ == "__main__":
    main()
