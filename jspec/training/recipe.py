"""Everything that a training run can be told. Each field is also a flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from jspec.runtime.validation import check_choice, check_integer, check_number

METHODS = ("eagle1", "eagle3", "dflash", "dspark", "vanilla", "kforcing", "lm")
HEADS = ("vanilla", "gated", "rnn")
ARCHITECTURES = ("causal", "heads")
OBJECTIVES = ("self-forcing", "inversion", "marginals")
DEFAULT_EPOCHS = 5
LEARNING_RATES = {"kforcing": 1e-4}  # the paper's
FUSING = ("eagle3", "dflash", "dspark")  # these choose their features, and can have a head of their own
ONLY_FOR = {
    "draft_vocab": FUSING,
    "feature_layers": FUSING,
    "head": ("dspark",),
    "rank": ("dspark",),
    "loss_decay": ("dflash", "dspark"),
    "feature_noise": ("eagle1",),
    "architecture": ("kforcing",),
    "objective": ("kforcing",),
    "width": ("lm",),
    "vocab": ("lm",),
}


def _setting(default: Any, kind: type, description: str, lowest: float = 1, highest: float = 2**31 - 1) -> Any:
    return field(default=default, metadata={"type": kind, "help": description, "range": (lowest, highest)})


class _Checked:
    def __post_init__(self) -> None:
        for setting in fields(self):  # type: ignore[arg-type]
            value, check = getattr(self, setting.name), {int: check_integer, float: check_number, list: check_integer}
            if value is not None and setting.metadata["type"] in check:
                for item in value if setting.metadata["type"] is list else [value]:
                    check[setting.metadata["type"]](setting.name, item, *setting.metadata["range"])  # type: ignore[operator]


@dataclass(frozen=True)
class DataRecipe(_Checked):
    prompts: str | None = _setting(
        None, str, "prompts or finished conversations; without any, the model writes its own"
    )
    text: str | None = _setting(None, str, "a file of plain text")
    data: str | None = _setting(None, str, "where the tokens are kept, and found by later runs (OUT/data.jsonl)")
    samples: int | None = _setting(None, int, "how many prompts to use (all of a file, or 2,000 of the model's own)")
    data_minutes: float | None = _setting(None, float, "stop answering prompts after this long", 0)
    data_batch_size: int | None = _setting(None, int, "prompts answered at once (32 for each data shard)")
    max_new_tokens: int = _setting(512, int, "the longest answer", 2)
    temperature: float | None = _setting(
        None, float, "of the answers, the held-back decoding and a K-Forcing student (0; for K-Forcing 1)", 0, 100
    )
    chat_template_kwargs: dict[str, Any] | None = _setting(None, dict, 'such as {"enable_thinking": false}')  # noqa: RUF009
    encoding: str | None = _setting(
        None, str, "of the prompts and the text, such as cp1252; UTF-8 and UTF-16 need none"
    )


@dataclass(frozen=True)
class Recipe(_Checked):
    method: str = _setting(None, str, ", ".join(METHODS))
    init: str | None = _setting(None, str, "a drafter to start from, whose shape is kept")
    seed: int = _setting(0, int, "of the first weights, the order of the data and the anchors", 0)

    layers: int | None = _setting(
        None, int, "its depth (EAGLE 1, DFlash and DSpark 2, vanilla a quarter of the target's, K-Forcing all, lm 4)"
    )
    feature_layers: Sequence[int] | None = _setting(None, list, "the target's hidden states that it reads", 0)
    draft_vocab: int | None = _setting(None, int, "keep only the most frequent tokens in its head", 2)
    draft_tokens: int | None = _setting(None, int, "the depth that it is trained to draft, or K-Forcing's k (4)", 1, 63)
    head: str = _setting("vanilla", str, f"DSpark's sequential head: {', '.join(HEADS)}")
    rank: int = _setting(256, int, "of that head")
    architecture: str = _setting("causal", str, "K-Forcing's: causal, with a token for each noise, or heads")
    objective: str = _setting("self-forcing", str, "K-Forcing's: self-forcing, or the baseline inversion or marginals")
    width: int | None = _setting(None, int, "of a new language model, a multiple of 64 (256)", 64, 16_384)
    vocab: int | None = _setting(None, int, "of a new language model: bytes, and merges of them (256)", 256, 2**18)

    steps: int | None = _setting(None, int, "stop after this many updates")
    minutes: float | None = _setting(None, float, "stop after training for this long", 1e-6)
    epochs: float | None = _setting(
        None, float, f"stop after this many passes ({DEFAULT_EPOCHS} without a limit)", 1e-6
    )
    length: int = _setting(1024, int, "tokens in a row, into which sequences are packed", 4)
    batch_size: int | None = _setting(None, int, "rows at once (one for each data shard)")
    accumulate: int = _setting(1, int, "batches in an update")
    anchors: int | None = _setting(None, int, "positions of a row to draft from (all; for blocks, length / depth)")
    learning_rate: float = _setting(
        None, float, "the peak, between a warm-up and a cosine decay (0.001; for K-Forcing 0.0001)", 0, 1e3
    )
    warmup: float = _setting(0.04, float, "the warm-up's share of the run", 0, 0.99)
    weight_decay: float = _setting(0.0, float, "AdamW's, on matrices", 0, 1)
    clip: float = _setting(1.0, float, "the largest norm of a gradient", 1e-9)
    loss_decay: float = _setting(4.0, float, "DFlash and DSpark weigh proposal k by exp(-(k - 1) / this)", 1e-3)
    feature_noise: float = _setting(0.1, float, "EAGLE-1's, uniform within this of zero", 0)

    held_back: int = _setting(16, int, "sequences kept out of training, whose prompts are decoded")
    evaluations: int = _setting(4, int, "how often they are, the last time at the end")

    def __post_init__(self) -> None:
        if self.method is None:
            raise ValueError(f"choose a method: {', '.join(METHODS)}")
        check_choice("method", self.method, METHODS)
        check_choice("head", self.head, HEADS)
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_choice("objective", self.objective, OBJECTIVES)
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", LEARNING_RATES.get(self.method, 1e-3))
        super().__post_init__()
        for setting in fields(self):
            methods = ONLY_FOR.get(setting.name, METHODS)
            if self.method not in methods and getattr(self, setting.name) != setting.default:
                raise ValueError(f"{self.method} has no use for {setting.name}, which is for {', '.join(methods)}")
        if self.width and self.width % 64:
            raise ValueError(f"width={self.width} must be a multiple of 64, the size of a head")

    @property
    def epoch_limit(self) -> float | None:
        return self.epochs or (None if self.steps or self.minutes else DEFAULT_EPOCHS)

    def temperature_for(self, data: DataRecipe) -> float:
        temperature = float(self.method == "kforcing") if data.temperature is None else data.temperature
        if not temperature and self.objective != "self-forcing":
            raise ValueError(f"objective={self.objective!r} samples, so it needs a temperature above 0")
        return temperature
