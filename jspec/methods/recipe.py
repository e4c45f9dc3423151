"""What a training run can be told about its drafter. Each field is also a flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from jspec.methods import method_named, register, trainable
from jspec.runtime.importing import imported
from jspec.runtime.validation import check_choice, check_integer, check_number

HEADS = ("vanilla", "gated", "rnn")
ARCHITECTURES = ("causal", "heads")
OBJECTIVES = ("self-forcing", "inversion", "marginals")
DEFAULT_EPOCHS, DEFAULT_DRAFT_TOKENS = 5, 4
# A method refuses these unless it lists them in its `settings`.
OPTIONAL = ["draft_vocab", "feature_layers", "head", "rank", "loss_decay", "feature_noise"]
OPTIONAL += ["architecture", "objective", "width", "vocab"]


def setting(default: Any, kind: type, description: str, lowest: float = 1, highest: float = 2**31 - 1) -> Any:
    return field(default=default, metadata={"type": kind, "help": description, "range": (lowest, highest)})


class Checked:
    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            value, check = getattr(self, each.name), {int: check_integer, float: check_number, list: check_integer}
            if value is not None and each.metadata["type"] in check:
                for item in value if each.metadata["type"] is list else [value]:
                    check[each.metadata["type"]](each.name, item, *each.metadata["range"])  # type: ignore[operator]


@dataclass(frozen=True)
class Recipe(Checked):
    method: str = setting(None, str, f"{', '.join(trainable())}, or your own as module:Name")
    init: str | None = setting(None, str, "a drafter to start from, whose shape is kept")
    seed: int = setting(0, int, "of the first weights, the order of the data and the anchors", 0)

    layers: int | None = setting(
        None, int, "its depth (EAGLE 1, DFlash and DSpark 2, vanilla a quarter of the target's, K-Forcing all, lm 4)"
    )
    feature_layers: Sequence[int] | None = setting(None, list, "the target's hidden states that it reads", 0)
    draft_vocab: int | None = setting(None, int, "keep only the most frequent tokens in its head", 2)
    draft_tokens: int | None = setting(None, int, "the depth that it is trained to draft, or K-Forcing's k (4)", 1, 63)
    head: str = setting("vanilla", str, f"DSpark's sequential head: {', '.join(HEADS)}")
    rank: int = setting(256, int, "of that head")
    architecture: str = setting("causal", str, "K-Forcing's: causal, with a token for each noise, or heads")
    objective: str = setting("self-forcing", str, "K-Forcing's: self-forcing, or the baseline inversion or marginals")
    width: int | None = setting(None, int, "of a new language model, a multiple of 64 (256)", 64, 16_384)
    vocab: int | None = setting(None, int, "of a new language model: bytes, and merges of them (256)", 256, 2**18)

    steps: int | None = setting(None, int, "stop after this many updates")
    minutes: float | None = setting(None, float, "stop after training for this long", 1e-6)
    epochs: float | None = setting(None, float, f"stop after this many passes ({DEFAULT_EPOCHS} without a limit)", 1e-6)
    length: int = setting(1024, int, "tokens in a row, into which sequences are packed", 4)
    batch_size: int | None = setting(None, int, "rows at once (one for each data shard)")
    accumulate: int = setting(1, int, "batches in an update")
    anchors: int | None = setting(None, int, "positions of a row to draft from (all; for blocks, length / depth)")
    learning_rate: float = setting(
        None, float, "the peak, between a warm-up and a cosine decay (0.001; for K-Forcing 0.0001)", 0, 1e3
    )
    warmup: float = setting(0.04, float, "the warm-up's share of the run", 0, 0.99)
    weight_decay: float = setting(0.0, float, "AdamW's, on matrices", 0, 1)
    clip: float = setting(1.0, float, "the largest norm of a gradient", 1e-9)
    loss_decay: float = setting(4.0, float, "DFlash and DSpark weigh proposal k by exp(-(k - 1) / this)", 1e-3)
    feature_noise: float = setting(0.1, float, "EAGLE-1's, uniform within this of zero", 0)

    held_back: int = setting(16, int, "sequences kept out of training, whose prompts are decoded")
    evaluations: int = setting(4, int, "how often they are, the last time at the end")

    def __post_init__(self) -> None:
        if self.method is None:
            raise ValueError(f"choose a method: {', '.join(trainable())}")
        method = register(imported(self.method)) if ":" in str(self.method) else method_named(self.method)
        object.__setattr__(self, "method", method.name)
        check_choice("head", self.head, HEADS)
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_choice("objective", self.objective, OBJECTIVES)
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", method.learning_rate)
        super().__post_init__()
        for name in OPTIONAL:
            if name not in method.settings and getattr(self, name) != getattr(Recipe, name):
                users = [other for other in trainable() if name in method_named(other).settings]
                raise ValueError(f"{self.method} has no use for {name}, which is for {', '.join(users)}")
        if self.width and self.width % 64:
            raise ValueError(f"width={self.width} must be a multiple of 64, the size of a head")

    @property
    def epoch_limit(self) -> float | None:
        return self.epochs or (None if self.steps or self.minutes else DEFAULT_EPOCHS)

    @property
    def depth(self) -> int:
        return self.draft_tokens or DEFAULT_DRAFT_TOKENS

    def refuse_shape(self) -> None:
        if given := [name for name in ("layers", "feature_layers", "draft_vocab") if getattr(self, name)]:
            raise ValueError(f"init keeps the shape of {self.init}: leave out {given[0]}")

    def wrong_init(self) -> ValueError:
        return ValueError(f"{self.init} is not a drafter that method={self.method!r} can start from")

    def temperature_for(self, given: float | None) -> float:
        temperature = float(method_named(self.method).taped) if given is None else given
        if not temperature and self.objective != "self-forcing":
            raise ValueError(f"objective={self.objective!r} samples, so it needs a temperature above 0")
        return temperature
