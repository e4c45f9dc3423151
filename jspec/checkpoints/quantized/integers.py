"""AWQ and GPTQ. Both store a matrix as [inputs, outputs], with fields and zeros packed into 32-bit words."""

import math
from collections.abc import Callable

import numpy as np

from jspec.checkpoints.quantized.coded import (
    Settings,
    Take,
    Tensors,
    centred,
    check_settings,
    coded,
    mapped,
    scales_of,
    taken,
    unpacked,
)
from jspec.checkpoints.stored import Stored

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of its eight outputs
# Without a `zero_point` the zeros are stored all the same, each in the middle of the levels.
AWQ_CHOICES: dict[str, tuple] = {"bits": (4,), "zero_point": (True, False)}
AWQ_CHOICES |= dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
GPTQ_CHOICES: dict[str, tuple] = {"bits": (2, 4, 8), "is_marlin_format": (False,)}
GPTQ_CHOICES |= dict.fromkeys(("format", "checkpoint_format"), ("gptq", "gptq_v2"))
SHARED_CHOICES: dict[str, tuple] = {"pack_dtype": ("int32",), "data_type": ("int", "int_sym", "int_asym")}
# What the tensors themselves show, how they were calibrated, and which kernels the library should use.
HARMLESS = """group_size desc_act sym lm_head dynamic static_groups modules_to_not_convert modules_in_block_to_quantize
    method meta dataset tokenizer batch_size model_seqlen pad_token_id damp_percent damp_auto_increment true_sequential
    act_group_aware block_name_to_quantize module_name_preceding_first_block cache_block_outputs model_name_or_path
    model_file_base_name backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse""".split()  # noqa: SIM905
# AutoRound writes either format, and adds how it tuned the rounding, and how activations might be rounded too.
HARMLESS += """provider autoround_version iters lr minmax_lr lr_scheduler nsamples n_samples nblocks n_blocks seqlen
    seed amp train_bs gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input use_quant_input enable_alg_ext enable_torch_compile scale_dtype quant_block_list
    to_quant_block_names supported_types extra_config regex_config act_bits act_data_type act_dynamic act_group_size
    act_sym static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
    """.split()  # noqa: SIM905


def awq(settings: Settings) -> Take:
    check_settings(settings, AWQ_CHOICES | SHARED_CHOICES, HARMLESS)

    def one(module: str, tensors: Tensors) -> Stored:
        scales = _matrix(tensors, f"{module}.scales")
        words = _matrix(tensors, f"{module}.qweight", outputs=scales.shape[0] // 8)
        zeros = _matrix(tensors, f"{module}.qzeros", outputs=scales.shape[0] // 8, inputs=scales.shape[1])
        fields, zeros = (centred(unpacked(x, 4, 0, AWQ_PLACES), 4) for x in (words, zeros))
        return coded(fields, scales_of(scales), (1, _group(module, fields, scales, settings)), 4, zeros=zeros)

    return _each_module(one)


def gptq(settings: Settings) -> Take:
    check_settings(settings, GPTQ_CHOICES | SHARED_CHOICES, HARMLESS)
    first_version = (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower() == "gptq"

    def one(module: str, tensors: Tensors) -> Stored:
        scales = _matrix(tensors, f"{module}.scales")
        words = _matrix(tensors, f"{module}.qweight", outputs=scales.shape[0])
        zeros = _matrix(tensors, f"{module}.qzeros", inputs=scales.shape[1])
        bits, rest = divmod(32 * zeros.shape[0], scales.shape[0])  # which `dynamic` may choose for each module
        if rest or bits not in GPTQ_CHOICES["bits"]:
            raise ValueError(f"{module} has {bits} bits, which is not implemented: use a checkpoint with 2, 4 or 8")
        if first_version:  # it took 1 from each zero. A zero of 0 borrowed from the next, so they are added as words
            zeros = mapped(zeros, lambda x: x.view(np.uint32) + np.uint32((2**32 - 1) // (2**bits - 1)), np.uint32)
        fields, zeros = centred(unpacked(words, bits, 1), bits), centred(unpacked(zeros, bits, 0), bits)
        block = (1, _group(module, fields, scales, settings))
        groups = group_indices(tensors, f"{module}.g_idx", fields, scales)
        if groups is None and settings.get("desc_act"):
            raise ValueError(f"{module}.g_idx is missing, which desc_act needs")
        return coded(fields, scales_of(scales), block, bits, zeros=zeros, groups=groups)

    return _each_module(one)


def auto_round(settings: Settings) -> Take:
    """AutoRound's own method is GPTQ's first version or AWQ, as its `packing_format` says."""
    readers = {"auto_round:auto_gptq": gptq, "auto_round:auto_awq": awq}
    packing = settings.get("packing_format") or settings.get("backend") or "unstated"
    check_settings({"packing_format": packing}, {"packing_format": tuple(readers)}, ())
    return readers[packing.lower()]({key: value for key, value in settings.items() if key != "packing_format"})


def group_indices(tensors: Tensors, name: str, fields: Stored, scales: Stored) -> np.ndarray | None:
    """Each input's group, if a tensor gives them. They are all -1 where it was never set."""
    if (
        name not in tensors
        or ((groups := taken(tensors, name, fields.shape[-1:], [np.int32, np.int64]).whole()) < 0).all()
    ):
        return None
    if groups.min() < 0 or groups.max() >= scales.shape[-1]:
        raise ValueError(f"{name} names groups that have no scale")
    return groups


def _each_module(one: Callable[[str, Tensors], Stored]) -> Take:
    def take(tensors: Tensors) -> Tensors:
        modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
        return {f"{module}.weight": one(module, tensors) for module in modules}

    return take


def _matrix(tensors: Tensors, name: str, *, outputs: int | None = None, inputs: int | None = None) -> Stored:
    """With its outputs first."""
    shape = tensors[name].shape if name in tensors and len(tensors[name].shape) == 2 else (0, 0)
    types = [] if name.endswith(".scales") else [np.int32]
    return taken(tensors, name, (inputs or shape[0], outputs or shape[1]), types).transposed()


def _group(module: str, fields: Stored, scales: Stored, settings: Settings) -> int:
    """The config's, whose last group may be short, unless this module has its own."""
    inputs, groups, stated = fields.shape[1], scales.shape[1], settings.get("group_size")
    if isinstance(stated, int) and stated > 0 and math.ceil(inputs / stated) == groups:
        return stated
    if inputs % groups:
        raise ValueError(f"{module} has {groups} scales for {inputs} inputs, which does not suit group_size={stated}")
    return inputs // groups
