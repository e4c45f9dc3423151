"""The table of drafting methods. Each is one module, or a folder of its entry, its drafter and its losses."""

from typing import TYPE_CHECKING, Any

from jspec.runtime.importing import imported
from jspec.runtime.validation import check_choice

if TYPE_CHECKING:
    from jspec.methods.method import Method

# Imported on first use, so that `--help` does not wait for jax. A checkpoint is the last method's that recognises it.
METHODS: dict[str, Any] = {
    "ngram": "jspec.methods.ngram:NGram",
    "suffix": "jspec.methods.suffix:Suffix",
    "recycle": "jspec.methods.recycle.drafter:for_target",
    "lm": "jspec.methods.lm:LanguageModel",
    "vanilla": "jspec.methods.vanilla:VanillaMethod",
    "eagle1": "jspec.methods.eagle:Eagle1Method",
    "eagle3": "jspec.methods.eagle:Eagle3Method",
    "mtp": "jspec.methods.mtp:MTPMethod",
    "gemma4_assistant": "jspec.methods.assistant:AssistantMethod",
    "dflash": "jspec.methods.dflash:DFlashMethod",
    "jetspec": "jspec.methods.jetspec:JetSpecMethod",
    "dspark": "jspec.methods.dspark:DSparkMethod",
    "dflash2": "jspec.methods.dflash2:DFlash2Method",
    "kforcing": "jspec.methods.kforcing:KForcingMethod",
}
BUILT_IN = tuple(METHODS)
# With nothing to train or to read, the entry is the `Drafter` itself, or a function that sizes it for a target.
WEIGHTLESS = ("ngram", "suffix", "recycle")
INSIDE = ("mtp",)  # as a drafter, the name means the one in the target's own checkpoint


def register(method: Any) -> "Method":
    """Adds a subclass of `Method` to the table, under its `name`."""
    from jspec.methods.method import Method

    if not (isinstance(method, type) and issubclass(method, Method)):
        raise ValueError(f"{method!r} is not a method: give a subclass of jspec.methods.shared.features.FeatureMethod")
    if not method.name.isidentifier() or method.name in BUILT_IN:
        raise ValueError(f"{method.__name__}.name is {method.name!r}: give it a word that no built-in method has")
    METHODS[method.name] = method
    return method()


def trainable() -> list[str]:
    return [name for name in METHODS if name not in WEIGHTLESS]


def method_named(name: str) -> "Method":
    check_choice("method", name, trainable())
    return imported(METHODS[name])() if name in BUILT_IN else METHODS[name]()
