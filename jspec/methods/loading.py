"""From what a user names to a drafter. A checkpoint's method and format are recognised from its files."""

import inspect
import logging
import os
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from jspec.checkpoints.config import with_defaults
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.model import blaming, read_config
from jspec.checkpoints.tensors import open_tensors
from jspec.checkpoints.tokenizer import check_same_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.methods import BUILT_IN, INSIDE, METHODS, WEIGHTLESS, method_named, register, trainable
from jspec.methods.known import known_drafter
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.method import Method
from jspec.methods.recipe import DEFAULT_DRAFT_TOKENS
from jspec.methods.shared.formats import KIND
from jspec.methods.shared.saved_state import holds_state, with_saved_state
from jspec.methods.shared.writers import NAMES_A_DRAFTER, check_architecture, unknown_architecture
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.runtime.importing import imported

log = logging.getLogger("jspec")

AUTO = "auto"
RECYCLE = "recycle"
WITH_RECYCLE = "jspec.methods.recycle.staged:with_recycle"  # by name, because a draft model's module imports this one
OWN_CODE = re.compile(r"([\w.]+:\w+)(?:@(.+))?")  # no hub id has a colon


def load_drafter(
    source: Source,
    target: Transformer,
    *,
    revision: str | None = None,
    draft_tokens: int | None = None,
    tree_nodes: int | Literal["static"] | None = None,
    tree_width: int | None = None,
    confidence_threshold: float | None = None,
) -> Drafter:
    """Loads `"ngram"`, a hub id, a folder or `"module:Name"` as a drafter for `target`, in its type and on its devices.

    `"mtp"` is the head in the target's own checkpoint, and `"auto"` chooses a drafter and says which.
    `"ngram+"` before another uses a lookup where the text has a good match, and that drafter elsewhere.
    `"recycle"` drafts what the target has predicted before, and `"recycle+"` grows one tree from that and another.
    A folder with a table that `save_drafter` has written can take the place of `"recycle"` in both.
    `"suffix"` and `"suffix+"` also look in other answers to the same prompt.
    `revision` is a branch, a tag or a commit of a hub id.
    """
    sizing = {"tree_nodes": tree_nodes, "tree_width": tree_width, "confidence_threshold": confidence_threshold}
    return DrafterSource(source, revision).load(target).resized(draft_tokens=draft_tokens, **sizing)


def from_model(model: Transformer, draft_tokens: int) -> Drafter:
    return method_named("vanilla").drafter(model, draft_tokens=draft_tokens)


class DrafterSource:
    """A checkpoint or a user's code. It is found without a target, so that a mistake need not wait for one to load.

    Only `"auto"` and a head of the target's own have to wait, and are found when a target is first given.
    With `chains_only`, for rejection sampling, `"auto"` and `"recycle+"` use n-gram lookup in place of recycle's trees.
    """

    def __init__(self, source: Source, revision: str | None = None, *, chains_only: bool = False) -> None:
        self.revision = revision
        self.chains_only = chains_only
        self.table, source = _saved_table(source)
        self._find(source)

    def _find(self, source: Source) -> None:
        lookup, plus, rest = source.partition("+") if isinstance(source, str) else ("", "", "")
        self.lookup = lookup if plus and lookup in WEIGHTLESS and not os.path.exists(source) else None
        self.name = name = rest if self.lookup else source
        if self.lookup and rest.partition("+")[0] in ("", "none", *WEIGHTLESS):
            raise ValueError(
                f"drafter={source!r} needs a hub id or a folder after '{lookup}+': or use {lookup!r} alone"
            )
        self.code: Any = imported(METHODS[str(name)]) if name in WEIGHTLESS else None
        if isinstance(name, str) and not os.path.exists(name) and (own := OWN_CODE.fullmatch(name)):
            reference, name = own.groups()
            if name:
                register(imported(reference))
            else:
                self.code = _checked(imported(reference), reference)
        self._waits = name in (AUTO, *INSIDE) and not os.path.exists(name)
        self.is_function = name not in WEIGHTLESS and not isinstance(self.code, type | Drafter | None)
        has_files = self.code is None and not self._waits
        if self.revision is not None and (not has_files or os.path.exists(os.path.expanduser(name))):
            raise ValueError(
                f"the revision {self.revision!r} pins a hub id, and drafter={os.fspath(source)!r} is none: "
                "leave the revision out, or name the drafter by its hub id"
            )
        self.checkpoint = _open(name, self.revision) if has_files else None

    def _settle(self, target: Transformer, weights: bool = True) -> None:
        if self._waits and self.name == AUTO:
            self._choose(target, weights)
        if self._waits and self.checkpoint is None:
            if (own := _with_head(str(self.name), target, weights)) is None:
                raise ValueError(
                    f"drafter={self.name!r} reads the {self.name}.* tensors of the model's own checkpoint, and this "
                    "one has none (fine-tunes often drop them): use drafter='auto', or train a drafter"
                )
            self.checkpoint = own

    def _choose(self, target: Transformer, weights: bool) -> None:
        """Takes the first choice that every host can fetch and that fits the target. The last needs nothing."""
        lookup = self.lookup
        for name, why in _choices(target, weights, last=lookup or ("ngram" if self.chains_only else RECYCLE)):
            problem: object = None
            try:
                self._find(_after(lookup, name))
                if self.code is None:
                    self._check_is_shallower(target)
                    self._outline(target, weights)
            except (OSError, ValueError) as error:
                problem = error
            if not hosts.anywhere(problem is not None):
                log.warning("drafter='auto' chose %s: %s.", name, why)
                return
            log.warning("drafter='auto' cannot use %s: %s.", name, problem or "another host could not load it")

    def _check_is_shallower(self, target: Transformer) -> None:
        """On an accelerator a small model's step takes the time of its launches, which follow its layers."""
        if self.checkpoint is None or target.placement.traits.is_host:
            return
        if self.method(target, weights=False).name != "vanilla":
            return
        layers = read_config(self.checkpoint).num_layers
        if layers >= target.config.num_layers:
            cause = f"it has {layers} layers and the model {target.config.num_layers}"
            raise ValueError(f"{cause}, so on an accelerator it would not pay")

    def method(self, target: Transformer, weights: bool = True) -> Method:
        """Whatever can be refused is, before any weights are downloaded.

        Without `weights` only the config is read, and one layer is taken for EAGLE-1.
        """
        self._settle(target, weights)
        assert self.checkpoint is not None
        if self._waits:
            return method_named(str(self.name))
        if not weights:
            return recognise(self.checkpoint, ["fc.weight"] * (self.checkpoint.config.get("num_hidden_layers") == 1))
        self.check_config(target)
        check_same_tokenizer(target.config.source, self.checkpoint.folder, self.checkpoint.name)
        method = recognise(self.checkpoint, open_tensors(self.checkpoint))
        if self.checkpoint.adapter and method.name != "vanilla":
            raise ValueError(
                f"{self.checkpoint.name} holds an adapter, which is merged only into a whole model: "
                f"merge it into the weights of this {method.name} drafter first"
            )
        return method

    def check_config(self, target: Transformer) -> None:
        """Refuses a config that is not implemented, or does not fit. It needs the weights of neither model."""
        if self.checkpoint is None or self._waits:
            return
        method = recognise(self.checkpoint, ())
        # What looks like a whole model may be EAGLE-1, and a user's method may need the names of its tensors.
        if method.name in BUILT_IN and method.name != "vanilla":
            with blaming(self.checkpoint):
                method.outline(self.checkpoint.config, (), target)

    def reads_target(self, target: Transformer) -> bool:
        """Whether loading needs the target's weights, and not only their shapes."""
        self._settle(target)
        return self.method(target).borrows if self.checkpoint else self.is_function

    def load(self, target: Transformer, *, weights: bool = True) -> Drafter:
        """Without `weights` a checkpoint gives shapes."""
        drafter = self.alone(target, weights=weights)
        if self.lookup is None:
            return drafter
        if self.lookup != RECYCLE:
            return LookupFirst.around(drafter, imported(METHODS[self.lookup])())
        if self.chains_only:
            log.warning("Rejection sampling needs a chain, and recycle+ drafts a tree: ngram+ takes its place.")
            return LookupFirst.around(drafter)
        pair = imported(WITH_RECYCLE)(drafter, target)
        if self.table is None or not weights:
            return pair
        return pair.replace(recycle=with_saved_state(pair.recycle, self.table, target))

    def alone(self, target: Transformer, *, weights: bool = True) -> Drafter:
        """Without any lookup before it."""
        self._settle(target, weights)
        if self.table is not None and self.name == RECYCLE and weights:
            return with_saved_state(self._made(target), self.table, target)
        if (checkpoint := self.checkpoint) is None:
            return self._made(target)
        if weights:
            return self.method(target).read(checkpoint, open_tensors(checkpoint), target)
        return self._outline(target, weights).map_networks(abstract)

    def _outline(self, target: Transformer, weights: bool) -> Drafter:
        method = self.method(target, weights)
        assert self.checkpoint is not None
        with blaming(self.checkpoint):
            return method.outline(self.checkpoint.config, open_tensors(self.checkpoint) if weights else (), target)

    def _made(self, target: Transformer) -> Drafter:
        code = self.code
        made = code if isinstance(code, Drafter) else code() if isinstance(code, type) else code(target)
        if not isinstance(made, Drafter):
            raise ValueError(f"{self.name} gave a {type(made).__name__}: it must return a jspec.Drafter")
        return made if made.draft_tokens or type(made) is Drafter else made.resized(draft_tokens=DEFAULT_DRAFT_TOKENS)


def _saved_table(source: Source) -> tuple[Source | None, Source]:
    """The folder of a saved table that the source is or begins with, and the source with "recycle" in its place."""
    if holds_state(source):
        return source, RECYCLE
    folder, plus, rest = os.fspath(source).partition("+")
    is_pair = bool(plus and folder) and not os.path.exists(source)  # a folder's own name may have a plus
    if is_pair and folder not in WEIGHTLESS and holds_state(folder):
        return folder, f"{RECYCLE}+{rest}"
    return None, source


def _open(name: Source, revision: str | None) -> Checkpoint:
    """Refuses a method that is not implemented, which needs no target."""
    checkpoint = Checkpoint(name, revision=revision)
    recognise(checkpoint, ())
    return checkpoint


def _after(lookup: str | None, name: str) -> str:
    """A choice of `"auto"`, after the lookup that the user has asked for, which replaces any that it comes with."""
    if lookup is None or name == lookup:
        return name
    own, _, rest = name.partition("+")
    return f"{lookup}+{rest if own in WEIGHTLESS else name}"


def _choices(target: Transformer, weights: bool, last: str) -> Iterator[tuple[str, str]]:
    """What `"auto"` tries, best first, each with its reason."""
    found = [(name, "it is the model's own head") for name in INSIDE if _with_head(name, target, weights)]
    found += filter(None, [known_drafter(target.config.source or "")])
    yield from found
    yield last, "it needs no files" if found else "the model has no head of its own, and no drafter in jspec's table"


def _with_head(method: str, target: Transformer, weights: bool) -> Checkpoint | None:
    """The target's checkpoint, if it holds a drafter of that method."""
    if target.config.source is None:
        return None
    own = Checkpoint(target.config.source)
    return own if method_named(method).is_inside(own.config, open_tensors(own) if weights else None) else None


def _checked(code: Any, reference: str) -> Any:
    if isinstance(code, type) and issubclass(code, Method):
        raise ValueError(f"{reference} is a method: name a folder that it has trained, as {reference}@DIR")
    if not (issubclass(code, Drafter) if isinstance(code, type) else isinstance(code, Drafter) or callable(code)):
        raise ValueError(f"{reference} must be a subclass of jspec.Drafter, an instance, or a function of the target")
    try:
        if callable(code):
            inspect.signature(code).bind(*() if isinstance(code, type) else ["target"])
    except TypeError as error:
        raise ValueError(f"{reference} cannot be called ({error}): name a function of the target alone") from None
    return code


def recognise(checkpoint: Checkpoint, names: Collection[str]) -> Method:
    """A name in a config is only ever looked up in the table: it imports nothing."""
    raw, kind = checkpoint.config, checkpoint.config.get(KIND)
    with blaming(checkpoint):
        if kind is not None and kind not in trainable():
            raise ValueError(
                f"{KIND} {kind!r} is not implemented. If the method is your own, "
                "call jspec.methods.register(Name) first, or give the drafter as module:Name@DIR"
            )
        built_in = [method_named(name) for name in reversed(trainable()) if name in BUILT_IN]
        if named := [method for method in built_in if raw.get("model_type") in method.model_types]:
            return named[0]
        if kind is not None and (kind in INSIDE or kind not in BUILT_IN):
            return method_named(kind)
        method = next(method for method in built_in if method.recognises(raw, names))
        if method.architecture_words:
            check_architecture(raw, method.architecture_words)
        elif method.name == "vanilla":
            _check_language_model(raw)
        return method


def _check_language_model(raw: Raw) -> None:
    """For a config that no method's keys mark."""
    for architecture in raw.get("architectures") or ():
        if NAMES_A_DRAFTER.search(architecture):
            raise unknown_architecture(architecture)
    may_be_eagle = raw.get("num_hidden_layers") == 1  # whose type is not read
    if not may_be_eagle:
        with_defaults({"model_type": "llama"} | raw)
