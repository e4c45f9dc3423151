"""What the families with experts share. We hold each of the experts' three matrices as one tensor."""

import numpy as np

from jspec.checkpoints.families.family import Tensors, Values, owners, renamed, undone
from jspec.checkpoints.keys import Raw, size
from jspec.checkpoints.stored import stacked
from jspec.models.config import TransformerConfig
from jspec.runtime.validation import check_integer

MATRICES = ("gate_proj", "up_proj", "down_proj")
ROUTER = {".mlp.gate.weight": ".mlp.router"}


def routing(raw: Raw, count: str = "num_local_experts", per_token: str = "num_experts_per_tok") -> Raw:
    """The fields of a `LayerConfig`."""
    experts = size(raw, count)
    chosen = check_integer(per_token, size(raw, per_token), 1, experts)
    return {"experts": experts, "experts_per_token": chosen, "mlp_bias": False}


def read_experts(tensors: Tensors, config: TransformerConfig) -> Tensors:
    """Experts are stored one by one, or as one tensor with the gate and the up projection fused."""
    tensors = renamed(tensors, ROUTER | {".mlp.experts.down_proj": ".mlp.down_proj"})
    for mlp in owners(tensors, ".router"):
        if fused := tensors.pop(f"{mlp}.experts.gate_up_proj", None):
            tensors[f"{mlp}.gate_proj"], tensors[f"{mlp}.up_proj"] = fused.split(2, axis=1)
            continue
        for matrix in MATRICES:
            names = [f"{mlp}.experts.{expert}.{matrix}.weight" for expert in range(config.layer.experts)]
            for name in names:
                if name not in tensors or tensors[name].shape != tensors[names[0]].shape:
                    raise ValueError(f"the expert's tensor {name} is missing, or has another shape than its siblings")
            tensors[f"{mlp}.{matrix}"] = stacked([tensors.pop(name) for name in names])
    return tensors


def write_one_by_one(values: Values, config: TransformerConfig) -> Values:
    for mlp in owners(values, ".router"):
        for matrix in MATRICES:
            each = enumerate(values.pop(f"{mlp}.{matrix}"))
            values |= {f"{mlp}.experts.{expert}.{matrix}.weight": x for expert, x in each}
    return renamed(values, undone(ROUTER))


def write_fused(values: Values) -> Values:
    for mlp in owners(values, ".router"):
        gate, up, down = (values.pop(f"{mlp}.{matrix}") for matrix in MATRICES)
        values |= {f"{mlp}.experts.gate_up_proj": np.concatenate([gate, up], 1), f"{mlp}.experts.down_proj": down}
    return renamed(values, undone(ROUTER))
