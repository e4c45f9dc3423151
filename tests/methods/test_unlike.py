"""The methods that are whole models, where a model's layers are unlike."""

import pytest

import jspec
from jspec.methods.vanilla import Vanilla
from tests.helpers import assert_greedy, write_checkpoint
from tests.parity import make
from tests.students import random_student


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-side"])
def test_a_model_that_drafts_for_itself_is_always_right_even_after_a_cut(name, tmp_path):
    """A threshold cuts drafts short, after which a recurrent state that had kept them would be wrong."""
    target = jspec.load_model(write_checkpoint(tmp_path, *make.load(name)[:2]))
    llm = jspec.LLM(target, Vanilla(target), draft_tokens=3, confidence_threshold=0.15, batch_size=2)
    prompts = [*make.PROMPTS, make.TOKENS.tolist(), make.PROMPTS[2]]
    results = llm.generate(prompts, max_new_tokens=[9, 24, 16, 24, 24], ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(target, prompt, result.tokens)
        assert result.stats.accepted == result.stats.verified
    assert len({count for result in results for count in result.stats.verified}) > 2


def test_a_k_forcing_student_is_refused(tmp_path):
    with pytest.raises(ValueError, match="K-Forcing is not implemented for a model with unlike layers"):
        random_student(jspec.load_model(write_checkpoint(tmp_path, *make.load("qwen3_5")[:2])))
