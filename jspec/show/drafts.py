"""A real draft, drawn as a tree beside its attention mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jspec.decoding.draft import Draft
from jspec.decoding.drafter import Drafter
from jspec.decoding.prefill import prefill, spare_slots
from jspec.decoding.round import propose
from jspec.decoding.state import LoopState, Prompts
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.llm import LLM
from jspec.models.transformer import Transformer
from jspec.models.weights import on_devices
from jspec.parallel import hosts
from jspec.show.picture import Picture
from jspec.text.colours import COLOURS
from jspec.text.prompts import Prompt, encode


def draft(llm: LLM, prompt: Prompt, *, after: int = 0, chat_template_kwargs: dict | None = None) -> Picture:
    """What the drafter proposes, `after` this many tokens of the greedy answer. The accepted path is green."""
    if not llm.drafter.draft_tokens or llm.lossy:
        raise ValueError("this LLM verifies no drafts: give it a drafter, and leave out verify='none'")
    ids = encode(prompt, llm.tokenizer, chat_template_kwargs=chat_template_kwargs)
    length = after + 1 + llm.drafter.draft_tokens
    [answer] = llm.generate(ids, max_new_tokens=length, temperature=0, repetition_penalty=1, ignore_eos=True)
    sequence = Sequence(ids + answer.tokens[:after], len(ids) + length)
    rows = llm.target.placement.row_shards
    sizes = Sizes(rows, sequence.max_length + 1 + spare_slots(llm.target, llm.drafter), 1)
    prompts = prompts_of(sizes, [sequence] * rows)
    proposed = hosts.to_host(_first_draft(llm.target, llm.drafter, prompts, sequence.prompt_length))
    shown = jax.tree.map(lambda x: jnp.asarray(x[:1]), proposed)
    shown = shown.narrowed(int(shown.valid.sum()))

    text = jnp.array(answer.tokens[after:])
    accepted = np.asarray(shown.keep(shown.tokens == text.at[shown.depths()].get(mode="fill")).valid[0])
    # As Python writes them, which shows spaces and makes control characters harmless.
    labels = [ascii(llm.tokenizer.decode([x]) if llm.tokenizer else x) for x in shown.tokens[0].tolist()]
    picture = Picture(11, max(3.5, min(12, 0.27 * shown.nodes)))
    left, right = picture.subplots(1, 2, width_ratios=(3, 2))
    _draw_tree(left, shown.parents[0].tolist(), shown.depths()[0].tolist(), labels, accepted)
    _draw_mask(right, np.asarray(shown.ancestors()[0]), labels)
    return picture


@partial(jax.jit, static_argnames="length")
def _first_draft(target: Transformer, drafter: Drafter, prompts: Prompts, length: int) -> Draft:
    def on_device(target: Transformer, drafter: Drafter, prompts: Prompts) -> Draft:
        state = prefill(target, drafter, LoopState.empty(target, drafter, prompts, 1), length)
        return propose(target, drafter, state, state.context, jnp.int32(drafter.draft_tokens))[1].replace(logits=None)

    by_row = target.placement.spec(("rows",))
    return on_devices(on_device, (target, drafter), (by_row,), by_row)(prompts)


def _draw_tree(axes: Axes, parents: list[int], depths: list[int], labels: list[str], accepted: np.ndarray) -> None:
    heights: dict[int, float] = {}

    def place(node: int, leaves: int) -> int:
        """Each leaf has a line of its own, and a parent sits amid its children."""
        children = [child for child, parent in enumerate(parents) if parent == node]
        for child in children:
            leaves = place(child, leaves)
        heights[node] = float(np.mean([heights[child] for child in children])) if children else leaves
        return leaves + (not children)

    leaves, green = place(0, 0), COLOURS["accepted"][0]
    for node, parent in enumerate(parents):
        colour = green if accepted[node] else "#999999"
        if node:
            axes.plot([depths[parent], depths[node]], [heights[parent], heights[node]], color=colour, zorder=1)
        box = {"boxstyle": "round", "facecolor": "#c8f0e2" if accepted[node] else "white", "edgecolor": colour}
        axes.text(depths[node], heights[node], labels[node], ha="center", va="center", bbox=box, parse_math=False)
    axes.set(title="The draft, from the last committed token", xlim=(-0.5, max(depths) + 0.5), ylim=(leaves, -1))
    axes.axis("off")


def _draw_mask(axes: Axes, mask: np.ndarray, labels: list[str]) -> None:
    axes.imshow(mask, cmap="Greys", vmin=0, vmax=1.4)
    axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    axes.set_xticks(range(len(labels)), labels, fontsize=8, parse_math=False, rotation=90)
    axes.set_title("Each row attends to its ancestors")
