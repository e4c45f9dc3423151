"""Toy tokenizers, and walks over the masks of a constraint."""

import functools
import random
from types import SimpleNamespace

import numpy as np

from jspec.interface.generation_config import GenerationConfig
from jspec.interface.intake import Intake
from jspec.text.replies.forms import form_of
from jspec.text.replies.parser import ReplyParser
from tests.text.replies.families import FAMILIES

SPECIAL = ["<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>"]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|think|>"]
SPECIAL += ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added tokens that are not special, as Qwen's
FUSED = ['",', '"}', "\n</parameter>\n", ">\n\n[", ">\n\nx", ">x", "k>\n"]
ENDERS = {"</s>", '"', "}", "]", ",", '",', '"}', '<|"|>', "\n</parameter>\n", "</think>", "<|end|>", "<channel|>"}
PADDING = 37  # ids that the model has, and the tokenizer does not


@functools.cache
def toy(family, markers=True):
    """Without `markers`, every marker takes several tokens."""
    tokenizer = FAMILIES[family].tokenizer(SPECIAL if markers else ())
    tokenizer.add_tokens(FUSED + TAGS * markers)
    return tokenizer


def intake_of(tokenizer):
    return Intake(
        drafter=SimpleNamespace(tape_temperature=None),
        verifier="auto",
        tokenizer=tokenizer,
        generation=GenerationConfig({}, ()),
        vocab=len(tokenizer) + PADDING,
        max_length=10_000,
        eos_token_ids=[tokenizer.eos_token_id],
        private_salts=None,
        rounds_by_size=False,
    )


class Walker:
    """One prompt's constraint, as `generate` would get it for these options."""

    def __init__(self, tokenizer, prompt="Hi", **options):
        self.tokenizer = tokenizer
        self.options = options
        self.vocab = len(tokenizer) + PADDING
        [self.sequence] = intake_of(tokenizer).sequences([prompt], options)
        self.constraint = self.sequence.constraint
        self._enders = {token for token in range(len(tokenizer)) if self.text([token]) in ENDERS}

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, tokens):
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def allowed(self, matcher):
        mask = np.empty(-(-self.vocab // 32), np.int32)
        matcher.fill_mask(mask)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def after(self, *texts):
        """A matcher that has taken the texts, each tokenized alone, or None if it forbids them."""
        matcher = self.constraint.matcher()
        return matcher if all(matcher.consume(token) for text in texts for token in self.ids(text)) else None

    def takes(self, *texts):
        return self.after(*texts, "</s>") is not None

    def next_texts(self, *texts):
        return {self.text([token]) for token in self.allowed(self.after(*texts))}

    def walks(self, count):
        """Whole replies, without their stop token. Tokens that end something are favoured, so that they are short."""
        draw = random.Random(0)
        for _ in range(count):
            matcher = self.constraint.matcher()
            tokens = []
            while not set(tokens[-1:]) & set(self.sequence.stop_tokens):
                allowed = self.allowed(matcher)
                enders = sorted(self._enders.intersection(allowed))
                tokens.append(draw.choice(enders if enders and draw.random() < 0.35 else allowed))
                assert matcher.consume(tokens[-1])
                assert len(tokens) < 5000
            yield tokens[:-1]

    def message(self, tokens):
        prompt = self.text(self.sequence.prompt)
        tools = self.options.get("tools", ())
        parser = ReplyParser(form_of(self.tokenizer), prompt, tools, "json_schema" in self.options)
        return parser.feed(self.text(tokens), final=True).message()

    def check_matcher(self, steps=150):
        """After any tokens, hints and rollbacks, the mask is a new matcher's, and `consume` agrees with it."""
        draw = random.Random(1)
        matcher = self.constraint.matcher()
        tokens = []
        for step in range(steps):
            hint = matcher.forced_tokens()
            fresh = self.constraint.matcher()
            assert all(fresh.consume(token) for token in tokens)
            allowed = self.allowed(fresh)
            assert self.allowed(matcher) == allowed
            assert all(fresh.consume(token) for token in hint)
            if step % 10 == 0:
                for token in range(self.vocab):
                    assert matcher.consume(token) == (token in allowed)
                    matcher.rollback(int(token in allowed))
            if draw.random() < 0.15:
                count = draw.randint(0, min(len(tokens), 12))
                matcher.rollback(count)
                del tokens[len(tokens) - count :]
                continue
            enders = sorted(self._enders.intersection(allowed))
            more = hint or [draw.choice(enders if enders and draw.random() < 0.3 else allowed)]
            assert all(matcher.consume(token) for token in more)
            tokens += more
