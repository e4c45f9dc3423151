"""An entry of the table: how a method's checkpoints are read and written, and how it is trained."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.model import blaming, read_model, stored_config
from jspec.checkpoints.writing import Values, write_model
from jspec.decoding.drafter import Drafter
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors, Batch, Rows, Sums
from jspec.methods.shared.student import Student
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer


class Method:
    name = ""
    drafter: Any = None  # `drafter(network, draft_tokens=...)` is a `Drafter`. None for a model that drafts nothing
    model_types: tuple[str, ...] = ()  # those of config.json that mean this method, whatever else it says
    architecture_words: tuple[str, ...] = ()  # if any, an architecture that is named with others is refused
    settings: tuple[str, ...] = ()  # those of `recipe.OPTIONAL` that it reads
    learning_rate = 1e-3
    rate_by_width = False  # its default rate is that, divided by its network's width
    least_steps = 0  # in each stage of a run that is given no limit
    in_blocks = False  # an anchor trains a whole block of positions, so fewer are drawn
    taped = False  # it imitates the target's sampling at one temperature, and so can generate alone
    borrows = False  # loading compares its copies of matrices with the target's
    keeps_config = False  # it is written with the config.json that it came from
    feature_matrix = ""  # the tensor that reads the target's features, which are then scaled to unit size

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        """Whether a config.json and the names of its tensors are of this method."""
        return False

    def is_inside(self, raw: Raw, names: Collection[str] | None) -> bool:
        """Whether a target's checkpoint holds a drafter of this method. Without `names`, whether its config says so."""
        return False

    def outline(self, raw: Raw, names: Collection[str], target: Transformer) -> Drafter:
        """The drafter that they describe, with shapes in place of weights."""
        raise NotImplementedError

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        """A whole model is read and written as transformers stores it."""
        stored_config(checkpoint)  # which may untie its head
        with blaming(checkpoint):
            outline = self.outline(checkpoint.config, tensors, target)
        return outline.map_networks(lambda empty: read_model(checkpoint, cast(Transformer, empty)))

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        """`figures` are those of its last evaluation."""
        write_model(folder, student.raw_config, student.network.config, values, student.network.dtype)

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        """The network to train and its first weights. `base` holds the target, and `rows` are the data."""
        raise NotImplementedError

    def loss(self, network: Any, target: Transformer, batch: Batch, anchors: Anchors, recipe: Recipe) -> Sums:
        """Sums over one device's rows: `loss`, any other figures to log, and `weight`, which will divide them all."""
        raise NotImplementedError

    def stages(self, recipe: Recipe) -> list[int]:
        """If it is trained as a series of runs, each from the one before, their `draft_tokens`."""
        return []

    def calibrate(
        self, target: Transformer, drafter: Drafter, prompts: list[list[int]], temperature: float, stops: list[int]
    ) -> Raw:
        """Further figures from the held-back prompts, once training has ended."""
        return {}

    def verdict(self, figures: Raw) -> str:
        """What those figures mean, for the log and the model card."""
        return ""

    def obstacles(self, config: Any, target: TransformerConfig) -> dict[str, list[str]]:
        """What would keep each serving engine from running it as it was trained, from reading their loaders."""
        return {}
