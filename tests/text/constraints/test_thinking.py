import pytest

from tests.text.constraints.walks import Walker, toy

GEMMA_THINKS = [{"role": "system", "content": "<|think|>"}, {"role": "user", "content": "Hi"}]
HARMONY_END = "<|end|><|start|>assistant<|channel|>final<|message|>"
# The prompt, what the model writes to open a thinking, and all that comes between the thinking and the answer.
THINKERS = {
    "Qwen3": ("Hi", "<think>", "\n</think>\n\n"),
    "Qwen3.5": ("Hi", "", "\n</think>\n\n"),
    "SmolLM3": ("Hi", "<think>", "\n</think>\n"),
    "Magistral": ("Hi", "[THINK]", "[/THINK]"),
    "Gemma 4": (GEMMA_THINKS, "<|channel>thought", "\n<channel|>"),
    "gpt-oss": ("Hi", "<|channel|>analysis<|message|>", HARMONY_END),
}
each_thinker = pytest.mark.parametrize("family", THINKERS)
each_spelling = pytest.mark.parametrize("markers", [True, False], ids=["one token", "several"])


@each_thinker
@each_spelling
def test_a_constraint_begins_after_the_thinking_which_cannot_stop(family, markers):
    prompt, opening, closing = THINKERS[family]
    walker = Walker(toy(family, markers), prompt, choices=["yes"])
    assert walker.takes(opening, "No < yes", closing, "yes")
    assert not walker.takes(opening, "Hm", closing, "no")
    everything_else = set(range(walker.vocab)) - {walker.tokenizer.eos_token_id}
    assert set(walker.allowed(walker.after(opening, "Hm"))) == everything_else
    at_once = "<|channel|>final<|message|>yes" if family == "gpt-oss" else "yes"
    assert walker.after(at_once) is not None
    assert walker.takes(at_once) == bool(opening)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Qwen3", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("SmolLM3", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("Qwen2.5", {}),
        ("Gemma 4", {}),
        ("gpt-oss", {"raw": True}),
    ],
)
def test_a_constraint_begins_at_once_where_there_is_no_thinking(family, options):
    assert Walker(toy(family), "Say <think> yes", choices=["yes"], **options).next_texts() == {"y"}


def test_a_token_that_runs_past_the_end_of_the_thinking_must_suit_the_answer():
    walker = Walker(toy("Qwen3.5", markers=False), regex=r"\[a\]")
    allowed = walker.next_texts("Hm</think")
    assert {">", ">\n\n["} <= allowed
    assert {">\n\nx", ">x"}.isdisjoint(allowed)
    assert walker.next_texts("Hm</think", ">\n\n[") == {"a"}
    assert walker.next_texts("Hm</thin", "k>\n") == {"\n"}
    assert ">x" in walker.next_texts("Hm")


def forced_text(walker, matcher):
    """Follows the masks for as long as they allow one text."""
    text = ""
    while tokens := matcher.forced_tokens():
        assert all(
            text_of.startswith(walker.text(tokens)[0]) for text_of in map(walker.text, zip(walker.allowed(matcher)))
        )
        assert all(matcher.consume(token) for token in tokens)
        text += walker.text(tokens)
    return text


@each_thinker
@each_spelling
@pytest.mark.parametrize("budget", [0, 3])
def test_the_end_of_the_thinking_is_forced_when_its_budget_is_spent(family, markers, budget):
    prompt, opening, closing = THINKERS[family]
    alone = Walker(toy(family, markers), prompt, thinking_budget=budget)
    if budget:
        assert len(alone.allowed(alone.after(opening, "a" * (budget - 1)))) == alone.vocab
    matcher = alone.after(opening, "a" * budget)
    assert len(alone.allowed(matcher)) == 1
    assert forced_text(alone, matcher) == closing
    assert len(alone.allowed(matcher)) == alone.vocab
    matcher.rollback(1)
    assert len(alone.allowed(matcher)) == 1

    both = Walker(toy(family, markers), prompt, thinking_budget=budget, choices=["yes"])
    assert forced_text(both, both.after(opening, "a" * budget)) == closing + "yes"


def test_a_budget_forces_nothing_once_the_model_has_answered_or_ended_its_thinking():
    walker = Walker(toy("Qwen3"), thinking_budget=3)
    assert len(walker.allowed(walker.after("No, not in many tokens"))) == walker.vocab
    assert len(walker.allowed(walker.after("<think>a</think>Not in many tokens"))) == walker.vocab
    assert len(walker.allowed(walker.after("\n<think>aaa"))) == 1
    assert Walker(toy("Qwen3"), thinking_budget=3, chat_template_kwargs={"enable_thinking": False}).constraint is None


def test_a_budget_finishes_a_marker_that_the_model_has_begun():
    walker = Walker(toy("Qwen3.5", markers=False), thinking_budget=4)
    assert forced_text(walker, walker.after("a</t")) == "hink>\n\n"


def test_a_budget_is_refused_for_a_model_that_does_not_think():
    with pytest.raises(ValueError, match="thinking_budget needs a model that thinks"):
        Walker(toy("Qwen2.5"), thinking_budget=8)


@pytest.mark.parametrize("family", ["Qwen3", "gpt-oss"])
@each_spelling
def test_the_mask_follows_from_the_tokens_alone_around_a_thinking(family, markers):
    Walker(toy(family, markers), regex=r"<t[a-c]{2}|\[+", thinking_budget=4).check_matcher()
