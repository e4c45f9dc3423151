import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import Sampling, testing
from jspec.engine.answers import Answers
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.suffix import EARLIER, Suffix
from jspec.methods.vanilla import Vanilla
from jspec.result import acceptance
from tests.helpers import perturbed, random_model


def begun(prompt, answer, **settings):
    sequence = Sequence(prompt, 32, **settings)
    sequence.tokens.extend(answer)
    return sequence


def context_of(*sequences):
    return prompts_of(Sizes(len(sequences), 32, 1, recalls=EARLIER), sequences).context


@pytest.mark.slow
def test_a_row_drafts_from_its_siblings_and_earlier_answers_by_their_votes():
    answers = [[5, 6], [5, 6, 7, 8, 9], [5, 6, 7, 3, 4], [5, 6, 7, 3, 2], [5, 6, 1]]
    sequences = [begun([1, 2], answer=tokens) for tokens in answers]
    stranger, recalling = begun([9, 2], answer=[5, 6]), begun([8, 2], answer=[5], earlier=[-1, 8, 2, 5, 4, 3])
    found = Suffix().guess(context_of(*sequences, stranger, recalling), 3, jnp.int32(3), True)
    assert found.tokens[0, :2].tolist() == [7, 3]
    assert found.matched[0].tolist() == [4, 5, 6]
    assert found.matched[5].tolist() == [0, 0, 0]
    assert (found.tokens[6, :2].tolist(), found.matched[6, :2].tolist()) == ([4, 3], [3, 4])


@pytest.mark.slow
def test_a_match_in_a_rows_own_text_outvotes_two_as_long_in_others():
    sequence = begun([3, 5, 6, 4], answer=[5], earlier=[-1, 5, 7, -1, 5, 7])
    assert Suffix().guess(context_of(sequence), 1, jnp.int32(1), True).tokens.tolist() == [[6]]


def test_answers_to_other_prompts_share_the_room_that_a_prompts_own_leave():
    answers = Answers(10)
    for prompt in (1, 2, 3):
        answers.add(begun([prompt], answer=[10 * prompt, 10 * prompt + 1]))
    assert list(answers.to(Sequence([2], 32))) == [-1, 30, 31, -1, 10, 11, -1, 2, 20, 21]
    assert not answers.to(Sequence([2], 32, salt=b"other"))
    assert not answers.to(Sequence([2], 32, whole_drafts=True))


@pytest.mark.slow
def test_a_vote_is_broken_with_the_targets_own_noise():
    context = context_of(*(Sequence([1, 2], 32, {"temperature": 1.0}, key=(seed, 7)) for seed in range(3)))
    tokens = np.array([[0, 5, 999]] * 3)
    whole = context.noise(jnp.array([2]), 1000)[:, 0, tokens[0]]
    np.testing.assert_allclose(context.noise_at(jnp.int32(2), tokens), whole, rtol=1e-5)


@pytest.mark.slow
def test_an_earlier_answer_is_accepted_whole_and_the_text_is_that_of_plain_decoding():
    model, options = random_model(vocab_size=200), {"max_new_tokens": 41, "temperature": 1.0, "seed": 0}
    llm, [plain] = jspec.LLM(model, "suffix", draft_tokens=3), jspec.LLM(model).generate([1, 2], **options)
    [first], [again] = (llm.generate([1, 2], **options) for _ in range(2))
    assert first.tokens == again.tokens == plain.tokens
    assert first.stats.tokens_per_round < 1.2
    assert again.stats.tokens_per_round == 4


@pytest.mark.slow
@pytest.mark.parametrize("before_another", [False, True])
def test_samples_that_draft_for_each_other_follow_the_targets_law(before_another):
    model, prompt = testing.tiny_model(), [1, 2, 0, 1, 2]
    drafter = Suffix(draft_tokens=2)
    drafter = LookupFirst.around(Vanilla(perturbed(model), draft_tokens=2), drafter) if before_another else drafter
    llm = jspec.LLM(model, drafter, draft_tokens=2, batch_size=64)
    results = llm.generate(prompt, n=4000, max_new_tokens=4, temperature=1.0, top_k=3)
    law = testing.next_token_law(model, prompt, Sampling(temperature=1.0, top_k=3), 4)
    testing.check_law(np.array([result.tokens for result in results]), law)
    assert acceptance(results, 2)["tokens_per_round"] > 1.4


def test_it_can_go_before_a_checkpoint(chat_model):
    assert jspec.load_drafter(f"suffix+{chat_model}", jspec.load_model(chat_model)).recalls == EARLIER
    with pytest.raises(ValueError, match=r"after 'suffix\+'"):
        jspec.LLM(chat_model, "suffix+ngram")
