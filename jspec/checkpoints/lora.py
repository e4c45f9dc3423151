"""Merges a LoRA, as peft saves it, into a checkpoint's tensors. Each part is merged in float32 when it is read."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jspec.checkpoints.families import family_of
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import ADAPTER_CONFIG, ADAPTER_FILES, Repository
from jspec.checkpoints.lora_config import MERGE_FIRST, LoraConfig
from jspec.checkpoints.pickles import open_pickle
from jspec.checkpoints.stored import Index, Stored, in_memory

# A model's own state_dict() has the adapter's name in these, and a saved file does not.
FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
# transformers' modules and a checkpoint's tensors may put different ones of these first.
ROOTS = re.compile(r"^(model\.|language_model\.|transformer\.)+")
HEAD = "lm_head.weight"
ROWS_AT_ONCE = 512  # bounds the float32 temporaries


@dataclass(frozen=True)
class Lora:
    name: str
    config: LoraConfig
    tensors: Mapping[str, np.ndarray]

    @classmethod
    def read(cls, adapter: Repository) -> "Lora":
        config = config_of(adapter)
        tensors: dict[str, np.ndarray] = {}
        for path in adapter.weight_files(ADAPTER_FILES):
            tensors |= _load(path, adapter.name)
        return cls(adapter.name, config, tensors)


def config_of(adapter: Repository) -> LoraConfig:
    return LoraConfig.read(adapter.json(ADAPTER_CONFIG), f"{ADAPTER_CONFIG} of {adapter.name}")


def is_lora(names: Iterable[str]) -> bool:
    return any(".lora_" in name for name in names)


def _load(path: Path, owner: str) -> dict[str, np.ndarray]:
    if path.suffix != ".safetensors":
        return {name: tensor.whole() for name, tensor in open_pickle(path, owner).items()}
    try:
        return load_file(path)
    except SafetensorError as error:
        raise OSError(f"{path.name} of {owner} is damaged ({error}): download it again") from error


def merged(base: Tensors, lora: Lora, model_type: str, tied: bool, dtype: DTypeLike) -> Tensors:
    """Returns the base's tensors, by their stored names, with the adapter's changes, for a model of type `dtype`.

    A tied model gets a head of its own if the adapter changes its head or its embedding.
    """
    try:
        return _Merge(base, lora, model_type, tied, dtype).result()
    except ValueError as error:
        raise ValueError(f"the adapter {lora.name}: {error}") from error


class _Merge:
    def __init__(self, base: Tensors, lora: Lora, model_type: str, tied: bool, dtype: DTypeLike) -> None:
        self.lora = lora
        self.model_type = model_type
        self.tied = tied
        self.dtype = dtype
        self.stored_names = {_short(name): name for name in base}
        self.tensors = {_short(name): tensor for name, tensor in base.items()}
        self.table = "wte.weight" if model_type == "gpt2" else "embed_tokens.weight"

    def result(self) -> Tensors:
        whole, factors = self._sorted_tensors()
        if not factors:
            raise ValueError("it has no LoRA tensors for the language model, so it would change nothing: save it again")
        changed = {*map(_short, whole), *(_short(f"{module}.weight") for module in factors)}
        if self.tied and changed & {self.table, HEAD}:
            self._untie(whole)
        for name, value in whole.items():
            self._stored(name)
            self.tensors[_short(name)] = in_memory(value)
        for module, parts in factors.items():
            self.tensors[_short(f"{module}.weight")] = self._adapted(module, parts)
        return {self.stored_names.get(name, name): tensor for name, tensor in self.tensors.items()}

    def _sorted_tensors(self) -> tuple[dict[str, np.ndarray], dict[str, dict[str, np.ndarray]]]:
        """Returns the tensors that replace the base's, and the factors of each module."""
        left_out = family_of(self.model_type).left_out
        whole: dict[str, np.ndarray] = {}
        factors: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for saved_name, value in self.lora.tensors.items():
            name = saved_name.removeprefix("base_model.model.")
            if _short(name).startswith(left_out) or ".original_module." in name:
                continue
            if factor := FACTOR.fullmatch(name):
                factors[factor[1]][factor[2]] = np.asarray(value, np.float32)
            else:
                whole[WRAPPER.sub("", name)] = value
        return whole, factors

    def _untie(self, whole: dict[str, np.ndarray]) -> None:
        """Gives the shared matrix both of its names. A saved one replaces both, unless it was trained as a copy."""
        table = self.tensors.get(self.table) or self._stored(HEAD)
        self.tensors.setdefault(self.table, table)
        self.tensors.setdefault(HEAD, table)
        for name, value in whole.items():
            is_copy = name.removesuffix(".weight").endswith(self.lora.config.copied_modules)
            if _short(name) in (self.table, HEAD) and not is_copy:
                self.tensors[self.table] = in_memory(value)
                self.tensors[HEAD] = in_memory(value)

    def _stored(self, name: str) -> Stored:
        if _short(name) not in self.tensors:
            raise ValueError(
                f"it changes {name}, which the base lacks: give the base it was trained on, or {MERGE_FIRST}"
            )
        return self.tensors[_short(name)]

    def _adapted(self, module: str, parts: dict[str, np.ndarray]) -> Stored:
        weight = self._stored(f"{module}.weight")
        is_embedding = "embedding_A" in parts or "embedding_B" in parts
        expected = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
        if self.lora.config.dora:
            expected.append("magnitude_vector")
        if sorted(parts) != sorted(expected):
            found, wanted = (", ".join(f"lora_{part}" for part in sorted(names)) for names in (parts, expected))
            raise ValueError(f"{module} has {found}, but its config (use_dora) implies {wanted}")

        a, b = parts[expected[0]], parts[expected[1]]
        # An embedding and GPT-2's layers are stored as [inputs, outputs].
        inputs_first = is_embedding or (self.model_type == "gpt2" and _short(module).startswith("h."))
        matrix = weight.transposed() if inputs_first else weight
        if (a.ndim, b.ndim) != (2, 2) or len(a) != b.shape[1] or (len(b), a.shape[1]) != matrix.shape:
            raise ValueError(
                f"the factors of {module} have shapes {a.shape} and {b.shape}, which do not fit its matrix of "
                f"{weight.shape}: give the base that it was trained on"
            )
        magnitudes = parts.get("magnitude_vector")
        if magnitudes is not None and magnitudes.size != len(b):
            raise ValueError(f"lora_magnitude_vector of {module} has {magnitudes.size} numbers for {len(b)} outputs")
        adapted = with_product(matrix, b * self.lora.config.scale(module, len(a)), a, magnitudes)
        # A more precise base lies anywhere between two steps, so rounding to the nearest already has no bias.
        if self.dtype != np.float32 and (weight.dtype in (jnp.bfloat16, self.dtype) or weight.coding):
            adapted = rounded_without_bias(adapted, _short(module), self.dtype)
        return adapted.transposed() if inputs_first else adapted


def _short(name: str) -> str:
    return ROOTS.sub("", name)


def with_product(matrix: Stored, b: np.ndarray, a: np.ndarray, magnitudes: np.ndarray | None = None) -> Stored:
    """Returns matrix + b a in float32. With DoRA's `magnitudes`, each row is then scaled to that length."""

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        if magnitudes is None:
            total = b[rows] @ a[:, columns]
            total += matrix.read(index)
            return total
        total = b[rows] @ a
        total += matrix.read((rows, slice(None)))
        total *= (magnitudes.ravel()[rows] / np.linalg.norm(total, axis=1))[:, None]
        return total[:, columns]

    return Stored(matrix.shape, np.dtype(np.float32), read)


def rounded_without_bias(matrix: Stored, name: str, dtype: DTypeLike = jnp.bfloat16) -> Stored:
    """Rounds a float32 matrix to 16 bits, up or down with the chances that keep each weight's expected value.

    A bfloat16 base lies on the grid, so rounding to the nearest would erase every change of less than half a step.
    The draws depend only on the name and the place, so every load, shard and host gets the same weights.
    """
    dropped = jnp.finfo(np.float32).nmant - jnp.finfo(dtype).nmant
    random = np.random.default_rng(zlib.crc32(name.encode()))
    row_draws, column_draws = (random.integers(0, 1 << dropped, size, np.uint16) for size in matrix.shape)

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        exact = matrix.read(index)
        own_draws = row_draws[rows]
        result = np.empty(exact.shape, dtype)
        for first in range(0, len(exact), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            draws = own_draws[part, None] ^ column_draws[columns]  # uniform, and independent in pairs
            bits = np.ascontiguousarray(exact[part]).view(np.uint32) + draws
            result[part] = (bits >> dropped << dropped).view(np.float32)
        return result

    return Stored(matrix.shape, np.dtype(dtype), read)
