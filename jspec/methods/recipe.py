"""What a training run can be told about its drafter. Each field is also a flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from jspec.methods import method_named, register, trainable
from jspec.runtime.importing import imported
from jspec.runtime.option import Option, choice, number, whole

HEADS = ("vanilla", "gated", "rnn")
ARCHITECTURES = ("causal", "heads", "sequential")
OBJECTIVES = ("self-forcing", "inversion", "marginals")
DEFAULT_EPOCHS, DEFAULT_DRAFT_TOKENS, MOST = 5, 4, 2**31 - 1
# A method refuses these unless it lists them in its `settings`.
OPTIONAL = ["draft_vocab", "feature_layers", "window", "head", "rank", "loss_decay", "feature_noise"]
OPTIONAL += ["architecture", "objective", "width", "vocab", "centroids"]


def setting(option: Option, default: Any = None) -> Any:
    return field(default=default, metadata={"option": option._replace(default=default)})


class Checked:
    @classmethod
    def options(cls: Any) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    def __post_init__(self) -> None:
        for name, option in self.options().items():
            if (value := getattr(self, name)) is not None:
                for item in value if option.many else [value]:
                    option.check(name, item)


@dataclass(frozen=True)
class Recipe(Checked):
    method: str = setting(Option(f"{', '.join(trainable())}, or your own as module:Name"))
    init: str | None = setting(Option("a drafter to start from, whose shape is kept"))
    seed: int = setting(whole("of the first weights, the order of the data and the anchors", 0), 0)

    layers: int | None = setting(whole("EAGLE has 1, blocks 2, lm and assistant 4, K-Forcing all, vanilla a quarter"))
    feature_layers: Sequence[int] | None = setting(whole("the target's states that it reads", 0, many=True))
    draft_vocab: int | None = setting(whole("keep only the most frequent tokens in its head", 2))
    draft_tokens: int | None = setting(whole("how deep it learns to draft, or K-Forcing's k (4)", 1, 63))
    window: int | None = setting(whole("each slot of a block sees only positions nearer than this (all)", 2))
    head: str = setting(choice("DSpark's sequential head", *HEADS), "vanilla")
    rank: int = setting(whole("of that head, or of DFlash 2's selector"), 256)
    architecture: str = setting(choice("K-Forcing's: a token, head or step for each noise", *ARCHITECTURES), "causal")
    objective: str = setting(choice("K-Forcing's, or one of two baselines", *OBJECTIVES), "self-forcing")
    width: int | None = setting(whole("of a new language model or assistant, a multiple of 64 (256)", 64, 16_384))
    centroids: int | None = setting(whole("clusters of tokens in an assistant's head, which reads 1 in 64 (none)", 2))
    vocab: int | None = setting(whole("of a new language model: bytes, and merges of them (256)", 256, 2**18))

    steps: int | None = setting(whole("stop after this many updates"))
    minutes: float | None = setting(number("stop after training for this long", 1e-6, MOST))
    epochs: float | None = setting(number(f"stop after this many ({DEFAULT_EPOCHS} with no limit)", 1e-6, MOST))
    length: int = setting(whole("tokens in a row, into which sequences are packed", 4), 1024)
    batch_size: int | None = setting(whole("rows at once (enough for `length` tokens on each data shard)"))
    accumulate: int = setting(whole("batches in an update"), 1)
    anchors: int | None = setting(whole("positions of a row to draft from (all; for blocks, length / depth)"))
    learning_rate: float | None = setting(number("its peak (0.001; for K-Forcing 0.1 / width)", 0, 1e3))
    warmup: float = setting(number("the share of the run before the rate's cosine decay", 0, 0.99), 0.04)
    weight_decay: float = setting(number("AdamW's, on matrices", 0, 1), 0.0)
    clip: float = setting(number("the largest norm of a gradient", 1e-9, MOST), 1.0)
    loss_decay: float = setting(number("a block weighs its proposal k by exp(-(k - 1) / this)", 1e-3, MOST), 4.0)
    feature_noise: float = setting(number("EAGLE-1's, uniform within this of zero", 0, MOST), 0.1)

    held_back: int = setting(whole("sequences kept out of training, whose prompts are decoded"), 16)
    evaluations: int = setting(whole("how often they are, the last time at the end"), 4)

    def __post_init__(self) -> None:
        if self.method is None:
            raise ValueError(f"choose a method: {', '.join(trainable())}")
        method = register(imported(self.method)) if ":" in str(self.method) else method_named(self.method)
        object.__setattr__(self, "method", method.name)
        if self.learning_rate is None and not method.rate_by_width:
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
        if given := [
            name for name in ("layers", "feature_layers", "draft_vocab", "window", "centroids") if getattr(self, name)
        ]:
            raise ValueError(f"init keeps the shape of {self.init}: leave out {given[0]}")

    def wrong_init(self) -> ValueError:
        return ValueError(f"{self.init} is not a drafter that method={self.method!r} can start from")

    def temperature_for(self, given: float | None) -> float:
        temperature = float(method_named(self.method).taped) if given is None else given
        if not temperature and self.objective != "self-forcing":
            raise ValueError(f"objective={self.objective!r} samples, so it needs a temperature above 0")
        return temperature
