"""What `LLM` reads from a call's prompts and options, beside the sequences that `Intake` makes of them."""

from jspec.interface.options import Options, options_by_prompt
from jspec.text.constraints import CONSTRAINTS
from jspec.text.detokenizer import Detokenizer
from jspec.text.prompts import Prompt, as_prompts
from jspec.text.replies.reader import ReplyRules, reply_rules


def one_prompt(method: str, prompt: Prompt, options: Options) -> list[Prompt]:
    """Returns it in a list, for a method that gives one answer."""
    prompts = as_prompts(prompt)
    for_several = "submit_all" if method == "submit" else "generate"
    if len(prompts) != 1:
        raise ValueError(f"{method} takes one prompt, not {len(prompts)}: use {for_several} for several")
    if options.get("n") not in (None, 1):
        raise ValueError(f"{method} gives one sample, not n={options['n']!r}: use {for_several} for several")
    return prompts


def rules_by_prompt(
    prompts: list[Prompt], options: Options, with_markers: Detokenizer | None, stops: list[str]
) -> list[ReplyRules | None]:
    """Returns how each prompt's reply is read into a message."""
    rules = []
    for prompt, prompt_options in zip(prompts, options_by_prompt(options, len(prompts)), strict=True):
        constrained = any(prompt_options.get(name) is not None for name in CONSTRAINTS)
        rules.append(reply_rules(prompt, prompt_options, with_markers, stops, constrained))
    return rules
