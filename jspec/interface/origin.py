"""Where an `LLM`'s drafter came from, so that learning and saving need not start from its rounded weights."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.tensors import open_tensors
from jspec.decoding.drafter import Drafter
from jspec.runtime.stamps import FileStamp, stamps


@dataclass(frozen=True)
class DrafterOrigin:
    """Either a checkpoint, as it was when it was loaded, or the caller's own drafter, before any quantising."""

    checkpoint: Checkpoint | None = None
    files: dict[str, FileStamp] = field(default_factory=dict)
    tensor_names: tuple[str, ...] = ()
    dtype: np.dtype | None = None  # which holds every number that the checkpoint stores
    drafter: Drafter | None = None

    @classmethod
    def of(cls, drafter: Drafter, checkpoint: Checkpoint | None) -> "DrafterOrigin":
        if checkpoint is None:
            return cls(drafter=drafter)
        tensors = open_tensors(checkpoint)
        types = {tensor.dtype for tensor in tensors.values() if jnp.issubdtype(tensor.dtype, jnp.floating)}
        dtype = types.pop() if len(types) == 1 else np.dtype(np.float32)
        return cls(checkpoint, stamps(checkpoint.folder), tuple(tensors), dtype)

    def unchanged_files(self) -> list[str]:
        if self.checkpoint is None:
            return []
        now = stamps(self.checkpoint.folder)
        return [name for name, stamp in self.files.items() if now.get(name) == stamp]
