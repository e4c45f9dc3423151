"""Remakes tiny quantised checkpoints, each packed and dequantised by its own library, and transformers' logits.

pip install ".[peers]" compressed-tensors accelerate && pip install --no-deps autoawq auto-gptq auto-round
pip install nvidia-modelopt
python -m tests.parity.make_quantized [CASE ...]
"""

import importlib
import importlib.util
import json
import re
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import numpy as np

HERE = Path(__file__).with_name("quantized")
TOKENS = np.random.RandomState(0).randint(0, 23, 24)
BASE = {"vocab_size": 23, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
TWO = {"num_hidden_layers": 2}
MOE = TWO | {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
GPT2 = {"model_type": "gpt2", "n_inner": 64, "n_positions": 32, "num_key_value_heads": None, "head_dim": None}
LAYERS = r"(proj|c_attn|c_fc)\.weight$"


def alone(module):
    """These packages' own imports need an older transformers. The modules that pack do not."""
    for package in ("awq", "awq.modules", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules"):
        if package not in sys.modules:
            paths = importlib.util.find_spec(package).submodule_search_locations
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = paths
    return importlib.import_module(module)


def grid(weight, bits, groups):
    """A linear module of rounded weights, and each group's scale and zero. `groups` has each input's."""
    import torch

    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([extreme(x, 1) for x in parts], 1) for extreme in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = (levels - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def awq(weights):
    import torch

    for name in [name for name in weights if re.search(LAYERS, name)]:
        linear, scales, zeros = grid(weights[name], 4, torch.arange(weights[name].shape[1]) // 32)
        kind = alone("awq.modules.linear.gemm").WQLinear_GEMM
        packed = kind.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        plain = alone("awq.utils.packing_utils").dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, 32
        )
        yield name, packed.state_dict(), plain.T
    yield {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def gptq(weights, bits=4, group=32, desc_act=False, version="gptq"):
    """AutoGPTQ predates the second version, which is the first with the zeros as they are."""
    import torch

    for name in [name for name in weights if re.search(LAYERS, name)]:
        convolution = ".c_" in name
        weight = weights[name].T if convolution else weights[name]
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // (group if group > 0 else inputs)
        linear, scales, zeros = grid(weight, bits, groups)
        kind = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
        packed = kind(bits, group, inputs, outputs, bias=not convolution)
        packed.pack(linear, scales, zeros, groups.int())
        tensors = {key: x.clone() for key, x in packed.state_dict().items()}
        plain = packed.float()(torch.eye(inputs))
        if version == "gptq_v2":
            packed.pack(linear, scales, zeros + 1, groups.int())
            tensors["qzeros"] = packed.qzeros
        yield name, tensors, plain if convolution else plain.T
    yield {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "desc_act": desc_act,
        "checkpoint_format": version,
    }


def fp8(weights, **settings):
    import torch
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    for name in [name for name in weights if re.search(LAYERS, name)]:
        values, scales = Fp8Quantize(owner).convert({name: weights[name]}).values()
        plain = Fp8Dequantize(owner)._dequantize_one(values, scales, torch.float32)
        yield name, {"weight": values, "weight_scale_inv": scales}, plain
    yield owner.quantization_config.to_dict()


def compress(weight, form, arguments):
    """One module's tensors, and its weights."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=form)
    how, state = scheme.weights, {"weight": weight}
    rows, columns = how.block_structure or (1, how.group_size or weight.shape[1])
    blocks = [block.split(columns, 1) for block in weight.split(rows)]
    low, high = (torch.tensor([[extreme(x) for x in row] for row in blocks]) for extreme in (torch.min, torch.max))
    low, high = (low.min()[None], high.max()[None]) if how.strategy == "tensor" else (low, high)
    if how.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, how, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(form)
    tensors = compressor.compress(
        state | {"weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}, scheme
    )
    if "fp4" in form:  # the compressor's own would be rounded to bfloat16
        levels = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
        scales = compressor._decompress_scale(tensors["weight_scale"], torch.float32)
        plain = dequantize(levels, scales, args=how, global_scale=state.get("weight_global_scale"))
    else:
        plain = compressor.decompress(tensors, scheme)["weight"]
    if tensors["weight_scale"].dtype == torch.float32:
        tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
    return scheme, tensors, plain.float()


def compressed(weights, *groups):
    """A group is a pattern of names, a format, and the library's arguments."""
    from compressed_tensors import ModelCompressor, QuantizationConfig

    schemes = {}
    for number, (pattern, form, arguments) in enumerate(groups):
        for name in [name for name in weights if re.search(pattern, name)]:
            schemes[f"group_{number}"], tensors, plain = compress(weights[name], form, arguments)
            yield name, tensors, plain
    form = "mixed-precision" if groups[1:] else groups[0][1]
    config = QuantizationConfig(config_groups=schemes, format=form, quantization_status="compressed")
    with tempfile.TemporaryDirectory() as folder:
        ModelCompressor(config).update_config(folder)
        yield json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


def mxfp4(weights):
    """transformers needs a GPU to pack it, so compressed-tensors does. transformers dequantises it."""
    import torch
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name for name in weights if name.endswith("_proj")]:
        experts = [compress(x.T.contiguous(), "mxfp4-pack-quantized", MX | {"num_bits": 4})[1] for x in weights[name]]
        packed, scales = (torch.stack([x[key] for x in experts]) for key in ("weight_packed", "weight_scale"))
        blocks, matrix = packed.reshape(*scales.shape, 16), name.rpartition(".")[2]
        plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        yield name, {f"{matrix}_blocks": blocks, f"{matrix}_scales": scales}, plain
    yield Mxfp4Config().to_dict()


def modelopt(weights, *groups):
    """A group is a pattern of names and a `quant_algo`. The scales have the shapes that ModelOpt's export gives."""
    import torch
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    layers = {}
    for pattern, algorithm in groups:
        for name in [name for name in weights if re.search(pattern, name)]:
            layers[name.removesuffix(".weight")] = {"quant_algo": algorithm}
            if algorithm.endswith("NVFP4"):
                packed, scale, second = NVFP4QTensor.quantize(weights[name], 16)
                plain = packed.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
                tensors = {"weight_scale": scale, "weight_scale_2": second}
            else:
                by_channel = algorithm == "FP8_PER_CHANNEL_PER_TOKEN"
                blocks = {-1: 128, -2: 128} if algorithm == "FP8_PB_WO" else None
                packed, scale = FP8QTensor.quantize(weights[name], axis=0 if by_channel else None, block_sizes=blocks)
                plain = packed.dequantize(torch.float32, scale=scale, block_sizes=blocks)
                tensors = {"weight_scale": scale[:, None, :, None] if blocks else scale.squeeze()}
            tensors |= {"weight": packed._quantized_data, "input_scale": torch.tensor(0.5)}
            if "k_proj" in name:
                tensors |= {"k_scale": torch.tensor(0.25), "k_bias": torch.ones(16)}
            yield name, tensors, plain
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers} if groups[1:] else {"quant_algo": algorithm}
    stated |= {"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    yield convert_hf_quant_config_format({"producer": {"name": "modelopt"}, "quantization": stated})


def auto_round(weights):
    import torch
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    for name in [name for name in weights if re.search(LAYERS, name)]:
        outputs, inputs = weights[name].shape
        linear, scales, zeros = grid(weights[name], 4, torch.arange(inputs) // 32)
        packed = QuantLinear(4, 32, inputs, outputs, bias=False)
        packed.device = "cpu"
        packed.pack(linear, scales, zeros, device="cpu")
        yield name, packed.state_dict(), linear.weight.data
    yield {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "group_size": 32}


def one_scheme(form, **arguments):
    return lambda weights: compressed(weights, (LAYERS, f"{form}-quantized", arguments))


MX = {"type": "float", "group_size": 32, "scale_dtype": "uint8", "zp_dtype": "uint8"}
INT4 = {"num_bits": 4, "group_size": 32}
MIXED = (
    (r"self_attn\.[qkv]_proj|0\.mlp\.up_proj", "pack-quantized", INT4 | {"symmetric": False}),
    (r"1\.mlp\.up_proj|lm_head", "pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    ("down_proj", "float-quantized", {"type": "float", "strategy": "channel"}),
)
MODELOPT_MIXED = (
    (r"[qk]_proj|1\.mlp\.up_proj", "FP8"),
    ("[vo]_proj", "FP8_PER_CHANNEL_PER_TOKEN"),
    ("gate_proj", "FP8_PB_WO"),
    (r"0\.mlp\.up_proj|down_proj|lm_head", "W4A16_NVFP4"),
)
CASES = {
    "auto-round": ({}, auto_round),
    "awq": (TWO, awq),
    "gptq-2": ({}, partial(gptq, bits=2)),
    "gptq-8": ({}, partial(gptq, bits=8, group=-1)),
    "gptq-v2": ({}, partial(gptq, version="gptq_v2")),
    "gptq-desc-act": (MOE, partial(gptq, group=16, desc_act=True)),
    "gptq-gpt2": (GPT2, gptq),
    "fp8-block": (MOE, partial(fp8, weight_block_size=(16, 32))),
    "fp8-tensor": ({}, partial(fp8, weight_block_size=None)),
    "fp8-ue8m0": ({}, partial(fp8, weight_block_size=(16, 64), scale_fmt="ue8m0")),
    "mxfp4": (GPT_OSS, mxfp4),
    "compressed-float": ({}, one_scheme("float", type="float", strategy="block", block_structure=[48, 48])),
    "compressed-int": ({}, one_scheme("int", strategy="channel", symmetric=False)),
    "compressed-naive": ({}, one_scheme("naive", strategy="tensor")),
    "compressed-pack": ({}, one_scheme("pack", **INT4)),
    "compressed-nvfp4": (
        {},
        one_scheme(
            "nvfp4-pack", num_bits=4, type="float", strategy="tensor_group", group_size=16, scale_dtype="float8_e4m3fn"
        ),
    ),
    "compressed-mxfp4": ({}, one_scheme("mxfp4-pack", num_bits=4, **MX)),
    "compressed-mxfp8": ({}, one_scheme("mxfp8", **MX)),
    "compressed-mixed": (TWO, lambda weights: compressed(weights, *MIXED)),
    "modelopt-fp8": ({}, lambda weights: modelopt(weights, (LAYERS, "FP8"))),
    "modelopt-nvfp4": (MOE, lambda weights: modelopt(weights, (LAYERS, "NVFP4"))),
    "modelopt-mixed": (TWO | {"intermediate_size": 160}, lambda weights: modelopt(weights, *MODELOPT_MIXED)),
}


def make(case, folder):
    import torch
    from safetensors.torch import load_file, save, save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    (changes, writer), file = CASES[case], folder / "model.safetensors"
    settings = {key: x for key, x in ({"model_type": "llama"} | BASE | changes).items() if x is not None}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).save_pretrained(folder)
    # Rows and columns of unlike sizes, so that a scale in the wrong place shows.
    stored = {name: torch.randn(x.shape) for name, x in load_file(file).items()}
    for name, x in stored.items():
        sizes = (0.5 + torch.rand(x.shape[-1])) * (0.5 + torch.rand(*x.shape[:-1], 1))
        stored[name] = (x * sizes / 8 if x.ndim > 1 else 0.3 * x + name.endswith("weight")).bfloat16()
    plain = {name: x.float() for name, x in stored.items()}
    *modules, quantization = writer(dict(plain))
    for name, tensors, plain[name] in modules:
        del stored[name]
        stored |= {f"{name.rpartition('.')[0]}.{key}": x.contiguous() for key, x in tensors.items()}
    save_file({name: x.contiguous() for name, x in plain.items()}, file, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    logits = model(torch.tensor(TOKENS)[None]).logits[0].detach().numpy()
    np.savez_compressed(
        HERE / f"{case}.npz", config=json.dumps(config), weights=np.frombuffer(save(stored), np.uint8), logits=logits
    )


def write(case, folder, **changes):
    """The checkpoint, with changes to its quantization_config. Returns the logits of TOKENS."""
    stored = np.load(HERE / f"{case}.npz")
    config = json.loads(stored["config"].item())
    config["quantization_config"] |= changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(stored["weights"].tobytes())
    return stored["logits"]


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            make(case, Path(folder))
