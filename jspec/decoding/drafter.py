"""What the loop asks of a drafter."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jspec.decoding.context import Context
from jspec.decoding.draft import Draft
from jspec.decoding.lessons import Expectations, NewText
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, is_network
from jspec.runtime.validation import check_integer, check_number

MAX_DEPTH = 64
MAX_NODES = 256
MAX_WIDTH = 64
SCHEDULED_DEPTH = 7
CATCH_UP_WIDTH = 16  # tokens in a pass of a drafter that has sat out some rounds; a chunk of the prompt is no shorter


class Chunk(struct.PyTreeNode):
    """Tokens that the target has consumed for good: row r's first `count[r]`, at positions from `start[r]` on.

    `next_tokens` are the committed tokens one position later, so they end with the next draft's root.
    """

    tokens: Int[Array, "rows width"]
    next_tokens: Int[Array, "rows width"]
    features: Float[Array, "rows width features"]
    start: Int[Array, " rows"]
    count: Int[Array, " rows"]
    prefill: bool = struct.field(pytree_node=False)


def check_sizing(**sizing: Any) -> dict[str, Any]:
    """Checks the options that size a draft, and returns those that are set."""
    checks: dict[str, Callable[[str, Any], Any]] = {
        "draft_tokens": partial(check_integer, lowest=1, highest=MAX_DEPTH),
        "tree_nodes": lambda name, value: value if value == "static" else check_integer(name, value, 2, MAX_NODES),
        "tree_width": partial(check_integer, lowest=1, highest=MAX_WIDTH),
        "confidence_threshold": partial(check_number, lowest=0, highest=1),
    }
    return {name: checks[name](name, value) for name, value in sizing.items() if value is not None}


class Drafter(struct.PyTreeNode):
    """Three pure functions over a memory of the drafter's own. A subclass is a frozen dataclass and a pytree.

    The memory is any pytree whose arrays have the rows as their first axis. The target is passed in for drafters
    that borrow its embedding or its head. This base class drafts nothing, which is plain decoding.

    A drafter may also keep a shared state, which has no axis of rows and outlasts them. It is made by `start_shared`,
    read as `Context.shared` in `propose`, and changed only by `learn` and `remember`.
    """

    draft_tokens: int = struct.field(default=0, kw_only=True, pytree_node=False)
    # A node whose confidence is lower is dropped, with everything below it.
    confidence_threshold: float | None = struct.field(default=None, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        # jax takes dataclasses with the same fields for the same tree, and may then run one with the other's program.
        cls.__annotations__ = inspect.get_annotations(cls) | {"_class": type}
        cls._class = struct.field(default=cls, kw_only=True, pytree_node=False, repr=False)  # type: ignore[attr-defined]
        super().__init_subclass__(**options)

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's streams that `Chunk.features` joins, numbered as `hidden_states` is in transformers."""
        return ()

    @property
    def tape_temperature(self) -> float | None:
        """If its drafts are taped, the temperature that they imitate."""
        return None

    @property
    def runs_alone(self) -> bool:
        """Whether its drafts can stand as text, without a target."""
        return self.tape_temperature is not None

    @property
    def resumes(self) -> bool:
        """Whether, beyond its `KVCache`s, its memory can do without the chunks of a prefix that is cached."""
        return False

    @property
    def recalls(self) -> int:
        """How many tokens of earlier answers to a row's prompt it wants in `Context.group`."""
        return 0

    @property
    def top_tokens(self) -> int:
        """How many of the target's likeliest tokens it wants in `Expectations`. With 0, `learn` is not called."""
        return 0

    @property
    def nodes(self) -> int:
        """The size of a draft, root included."""
        return self.draft_tokens + 1

    @property
    def draft_steps(self) -> int:
        """The units of work that a scheduler chooses among, which `depth` counts. See `Draft.steps`."""
        return self.draft_tokens

    @property
    def depths(self) -> tuple[int, ...]:
        """Those that differ enough in cost to be compiled one by one, as they are on a GPU. The last is the deepest."""
        return (self.draft_steps,)

    def start(self, target: Transformer, rows: int, slots: int) -> Any:
        """The memory of rows that have seen nothing, and will reach at most `slots` positions, drafts included."""
        return ()

    def observe(self, target: Transformer, memory: Any, chunk: Chunk) -> Any:
        """Takes in what was committed: each chunk of the prompt, then the outcome of each round."""
        return memory

    def propose(self, target: Transformer, memory: Any, context: Context, depth: Int[Array, ""]) -> tuple[Draft, Any]:
        """Drafts from `context.root`. The loop ignores nodes below `depth`, so they need not be computed."""
        return Draft.chain(context.root, jnp.zeros((len(context.lengths), 0), jnp.int32)), memory

    def start_shared(self, target: Transformer) -> Any:
        """The shared state before anything is taught: any pytree of arrays, or None for a drafter that keeps none."""
        return None

    def learn(self, target: Transformer, shared: Any, expected: Expectations) -> Any:
        """Takes in a pass of the target, in every round, even one without a draft. Returns the shared state."""
        return shared

    def remember(self, target: Transformer, shared: Any, memory: Any, text: NewText) -> tuple[Any, Any]:
        """Takes in new text, after `observe` has. Returns the shared state and the rows' memory."""
        return shared, memory

    def without_salted(self, shared: Any) -> Any:
        """The shared state with no trace of the rows that had a salt, for saving."""
        raise ValueError(f"{type(self).__name__} cannot be saved, because it does not define without_salted")

    def resized(self, **sizing: Any) -> Self:
        """Takes `draft_tokens`, `tree_nodes`, `tree_width` and `confidence_threshold`. None changes nothing."""
        sizing, own = check_sizing(**sizing), type(self).__name__
        for name in sizing.keys() - vars(self).keys():
            raise ValueError(f"{name} needs a drafter with a distribution to search, and {own} has none")
        return self.replace(**sizing)

    def with_headroom(self) -> Self:
        """As deep as a scheduler might ever want it, for a drafter whose default depth is only a safe choice."""
        return self

    def map_networks(self, function: Callable[[Network], Network]) -> Self:
        return jax.tree.map(lambda node: function(node) if is_network(node) else node, self, is_leaf=is_network)
