"""Reads `pytorch_model.bin` without PyTorch. The unpickler can build tensors and dictionaries, and nothing else."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jspec.checkpoints.stored import TORCH_TYPES, Index, Stored

STORAGE_TYPES = {f"{name}Storage": dtype for name, dtype in TORCH_TYPES.items()}


class Storage(NamedTuple):
    member: str
    dtype: np.dtype
    elements: int


class TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: Path, archive: zipfile.ZipFile, prefix: str) -> None:
        super().__init__(file)
        self.path, self.archive, self.prefix = path, archive, prefix

    def find_class(self, module: str, name: str) -> Any:
        # Fresh lambdas, because a pickle can set attributes on whatever it is handed.
        match module, name:
            case "collections", "OrderedDict":
                return lambda: collections.OrderedDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: self.tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in STORAGE_TYPES:
                return name
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not a tensor")

    def persistent_load(self, reference: Any) -> Storage:
        _, kind, key, *_ = reference
        member, dtype = f"{self.prefix}data/{key}", STORAGE_TYPES[kind]
        return Storage(member, dtype, self.archive.getinfo(member).file_size // dtype.itemsize)

    def tensor(self, storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Stored:
        path, shape, strides = self.path, tuple(shape), tuple(strides)
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min(offset, *shape, *strides, 0) < 0 or last >= storage.elements:
            raise pickle.UnpicklingError("a tensor reaches outside its storage")

        def read(index: Index) -> np.ndarray:
            try:
                with zipfile.ZipFile(path) as archive:
                    flat = np.frombuffer(archive.read(storage.member), storage.dtype)
            except zipfile.BadZipFile as error:
                raise OSError(f"{path} is damaged ({error}): download it again") from error
            steps = [stride * flat.itemsize for stride in strides]
            return np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset * flat.itemsize, steps)[index].copy()

        return Stored(shape, storage.dtype, read)


def open_pickle(path: Path, owner: str) -> dict[str, Stored]:
    try:
        with zipfile.ZipFile(path) as archive:
            [main] = [name for name in archive.namelist() if name.endswith("data.pkl")]
            prefix = main.removesuffix("data.pkl")
            if f"{prefix}byteorder" in archive.namelist() and archive.read(f"{prefix}byteorder") != b"little":
                raise pickle.UnpicklingError("it is big-endian")
            with archive.open(main) as file:
                tensors = TensorUnpickler(file, path, archive, prefix).load()
    except zipfile.BadZipFile as error:
        raise OSError(f"{path.name} of {owner} is damaged, or older than PyTorch 1.6: download it again") from error
    except (pickle.UnpicklingError, EOFError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise OSError(f"{path.name} of {owner} was refused: {error}") from error
    if not isinstance(tensors, dict) or not all(type(k) is str and type(v) is Stored for k, v in tensors.items()):
        raise OSError(f"{path.name} of {owner} was refused: it is not a dictionary of tensors")
    return dict(tensors)
