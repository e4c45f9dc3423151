"""The weights that an adapter is merged onto. They are remembered, so that adapters do not add up."""

from dataclasses import dataclass
from pathlib import Path

from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint, Origin
from jspec.checkpoints.model import read_config
from jspec.checkpoints.tensors import open_tensors
from jspec.runtime.stamps import FileStamp, stamps


@dataclass(frozen=True)
class StoredBase:
    """A folder that is read again for each adapter, which takes no memory and has the stored precision."""

    folder: Path
    stamps: dict[str, FileStamp]  # of its files, when it became the base

    @classmethod
    def at(cls, folder: Path) -> "StoredBase":
        return cls(folder, _weight_stamps(folder))

    def changed_files(self) -> list[str]:
        now = _weight_stamps(self.folder)
        return [name for name in self.stamps if now.get(name) != self.stamps[name]]

    def open(self) -> tuple[Tensors, bool]:
        """Returns the tensors by their stored names, and whether the head is tied."""
        if changed := self.changed_files():
            raise ValueError(
                f"{self.folder / changed[0]} has changed since it was loaded, so the adapter's base is gone: "
                "give update_weights the base first"
            )
        checkpoint = Checkpoint(Origin(self.folder))
        return open_tensors(checkpoint), read_config(checkpoint).tied


@dataclass(frozen=True)
class HeldBase:
    """A copy on the host, of weights that came from no file."""

    tensors: Tensors
    tied: bool

    def open(self) -> tuple[Tensors, bool]:
        return self.tensors, self.tied


Base = StoredBase | HeldBase


def _weight_stamps(folder: Path) -> dict[str, FileStamp]:
    weights = stamps(folder, "*.safetensors") | stamps(folder, "pytorch_model*.bin")
    return {name: stamp for name, stamp in weights.items() if not name.startswith("adapter_")}
