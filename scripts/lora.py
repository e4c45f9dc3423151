"""How much of a LoRA's effect on the logits survives each way of holding the merged weights.

`write` needs torch and peft. It saves three adapters for the model, with the logits of peft's own model.
`measure` compares jspec's merge with those, and then each rounding's effect with the exact one.
"""

import argparse
from pathlib import Path

import numpy as np

TRAINED_ON = (
    "THE TRAIN LEFT THE STATION AT NOON, AND NOBODY ON THE PLATFORM WAVED. MY SISTER READ HER BOOK ALL THE WAY."
)
TEXT = "THE RIVER ROSE ALL NIGHT, AND BY MORNING THE LOWER FIELDS WERE UNDER WATER. THE FARMER COUNTED HIS SHEEP."
# The size of each change, beside that of its matrix. A trained one follows the gradient of the loss on other text.
SIZES = {"random": 3e-2, "trained": 1e-3, "barely trained": 1e-4}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("step", choices=["write", "measure"])
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()


def write():
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens, lesson = (tokenizer(text, return_tensors="pt").input_ids for text in (TEXT, TRAINED_ON))
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).eval()
    model(lesson, labels=lesson).loss.backward()
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    args.folder.mkdir(exist_ok=True)
    with torch.no_grad():
        np.savez(args.folder / "base.npz", tokens=tokens[0], logits=model(tokens).logits[0])
        for name, size in SIZES.items():
            for layer in layers:
                b = layer.lora_B["default"].weight
                b.copy_(torch.randn_like(b) if name == "random" else -b.grad.sign())  # as Adam's first step
                b.mul_(size * layer.base_layer.weight.norm() / layer.get_delta_weight("default").norm())
            model.save_pretrained(args.folder / name)
            np.savez(args.folder / f"{name}.npz", logits=model(tokens).logits[0])


def measure():
    import jax
    import jax.numpy as jnp

    import jspec
    from jspec.checkpoints.files import Checkpoint
    from jspec.checkpoints.model import canonical_tensors
    from jspec.checkpoints.stored import in_memory
    from jspec.checkpoints.tensors import fill
    from jspec.models.block import Block
    from jspec.models.quantization import quantized
    from jspec.models.transformer import Transformer

    @jax.jit
    def logits_of(model):
        block = Block.causal(jnp.zeros(1, jnp.int32), len(tokens))
        return model.logits(model(tokens[None], block).hidden)[0]

    def centred(model):
        """Every model runs in float32, so that only the weights' rounding shows."""
        logits = np.asarray(logits_of(model), np.float64)
        return logits - logits.mean(-1, keepdims=True)

    def report(how, effect):
        kept = (effect * exact).sum() / (exact * exact).sum()
        error = np.linalg.norm(effect - exact) / np.linalg.norm(exact)
        print(f"  {how}: {kept:.0%} of the effect is kept, and the whole error is {error:.0%} of it", flush=True)

    tokens = np.load(args.folder / "base.npz")["tokens"]
    base = jspec.load_model(args.model, dtype="float32")
    empty = Transformer(base.config, base.dtype, base.placement)
    before = centred(base)
    gap = np.abs(logits_of(base) - np.load(args.folder / "base.npz")["logits"]).max()
    print(f"Without an adapter the gap to peft is {gap:.1e}.")
    for name, size in SIZES.items():
        merged = jspec.load_model(args.folder / name, dtype="float32")
        gap = np.abs(logits_of(merged) - np.load(args.folder / f"{name}.npz")["logits"]).max()
        exact = centred(merged) - before
        print(f"{name}, {size:.2%}, moves logits by up to {np.abs(exact).max():.2g}. The gap to peft is {gap:.1e}.")
        checkpoint = Checkpoint(args.folder / name)
        tensors = canonical_tensors(checkpoint, base.config)
        nearest = {name: in_memory(x.whole().astype(jnp.bfloat16)) for name, x in tensors.items()}
        report("bfloat16, to the nearest", centred(fill(empty, nearest, name)) - before)
        unbiased = canonical_tensors(checkpoint, base.config, jnp.bfloat16)
        report("bfloat16, without bias", centred(fill(empty, unbiased, name)) - before)
        for kind in ("int8", "int4"):
            report(kind, centred(quantized(merged, kind)) - centred(quantized(base, kind)))


write() if args.step == "write" else measure()
