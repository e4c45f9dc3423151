import json
import re

import jax
import jsonschema
import numpy as np
import pytest

import jspec
from jspec import testing
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.published import random_drafter
from jspec.methods.vanilla import Vanilla
from jspec.result import acceptance
from jspec.text.constraints import ConstraintError
from tests.constraints import NESTED, PERSON, SCHEMAS, TEXT_TOKENS, Breaking, Cycle
from tests.helpers import TINY, full_logits, perturbed
from tests.students import random_student

REGEX = "[abc](x[ab]|y[bc]z)|c"
BLOCK = TINY | {"vocab_size": 258, "block_size": 4, "mask_token_id": 0, "target_layer_ids": [0], "dflash_config": {}}


@pytest.fixture(scope="module")
def model(chat_model):
    return jspec.load_model(chat_model)


@pytest.fixture(scope="module")
def drafting_itself(model):
    """All its drafts are accepted, so rounds end after 1, 5, 9 and so on tokens."""
    return jspec.LLM(model, Vanilla(model), draft_tokens=3, batch_size=8)


def submitted(llm, constraints, **options):
    """Requests for one prompt, each under a constraint that no option could give, or under none."""
    options = {"temperature": 0.0, "max_new_tokens": 12, "ignore_eos": True, "logprobs": "sampled"} | options
    requests = llm.requests([[5, 6]] * len(constraints), options)
    for request, constraint in zip(requests, constraints, strict=True):
        request.sequence.constraint = constraint
    llm.engine.submit(request.sequence for request in requests)
    return requests


def masked_greedy(model, constraint, count):
    """From whole passes, with no loop and no cache."""
    answer = []
    while len(answer) < count:
        logits = full_logits(model, np.array([5, 6, *answer, *[0] * (count - len(answer))]))[len(answer) + 1]
        allowed = np.array(constraint.allowed(answer))
        answer.append(int(allowed[np.asarray(logits)[allowed].argmax()]))
    return answer


def constrained_law(llm, prompt):
    """The model's own, over the tokens that some matching text goes on with."""
    texts = [a + b for a in "abc" for b in ("xa", "xb", "ybz", "ycz")] + ["c"]
    wholes = [(*llm.tokenizer.encode(text, add_special_tokens=False), *[1] * 5) for text in texts]

    def law(more):
        logits = full_logits(llm.target, np.array([*prompt, *more, *[0] * (5 - len(more))]))[
            len(prompt) + len(more) - 1
        ]
        allowed = np.isin(np.arange(258), [whole[len(more)] for whole in wholes if whole[: len(more)] == more])
        return np.asarray(jax.nn.softmax(np.where(allowed, logits, -np.inf)), np.float64)

    return law


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "chain", "tree", "block"])
def test_constrained_sampling_has_the_law_of_the_masked_model_with_any_drafter(kind, model):
    drafter, settings = {
        "plain": lambda: (None, {}),
        "chain": lambda: (LookupFirst.around(Vanilla(perturbed(model, 0.4))), {"draft_tokens": 3}),
        "tree": lambda: (Vanilla(perturbed(model, 0.4)), {"draft_tokens": 3, "tree_nodes": 6, "tree_width": 2}),
        "block": lambda: (random_drafter("dflash", BLOCK, model), {"draft_tokens": 3}),
    }[kind]()
    llm = jspec.LLM(model, drafter, batch_size=64, **settings)
    results = llm.generate([5, 6], n=3000, temperature=1.0, regex=REGEX)
    assert all(re.fullmatch(REGEX, result.text) for result in results)
    testing.check_law(np.array([(result.tokens + [1] * 5)[:5] for result in results]), constrained_law(llm, [5, 6]))
    if drafter:  # a random drafter that ignored the mask would be right once in 258 times
        assert acceptance(results, 3)["tokens_per_round"] > 1.5


@pytest.mark.slow
def test_many_constraints_share_a_batch_with_free_rows(model):
    llm, options = jspec.LLM(model, "ngram"), {"temperature": 1.0, "seed": 0, "max_new_tokens": 120}
    [free] = llm.generate("Hi", **options)
    requests = [llm.requests(["Hi"], options | {"json_schema": schema, "n": 8}) for schema in SCHEMAS]
    llm.engine.submit(request.sequence for each in requests for request in each)
    assert llm.generate("Hi", **options)[0].tokens == free.tokens
    finished = 0
    for schema, each in zip(SCHEMAS, requests, strict=True):
        for result in (request.result() for request in each):
            if result.finish_reason != "length":
                jsonschema.validate(json.loads(result.text), schema)
                finished += 1
    assert finished >= 16


@pytest.mark.slow
def test_forced_text_is_drafted_without_a_network_and_survives_a_lost_row(model):
    llm, text = jspec.LLM(model, "ngram", draft_tokens=4, mesh={"data": 2}), "0123456789qwzxjkvQWZ"
    [result] = llm.generate("Hi", choices=[text], logprobs="sampled", min_new_tokens=30)
    assert (result.text, result.finish_reason, result.stats.accepted) == (text, "stop", [4, 4, 4, 4])
    assert result.logprobs == [0] * 21

    [request] = llm.requests(["Hi"], {"json_schema": PERSON, "logprobs": "sampled"})
    llm.engine.submit([request.sequence])
    llm.engine.wait(lambda: len(request.sequence.answer) > 2)
    llm.update_weights(model)
    assert request.result().text == llm.generate("Hi", json_schema=PERSON, logprobs="sampled")[0].text


@pytest.mark.slow
def test_eight_constraints_decode_at_once_and_each_may_begin_in_the_middle_of_a_draft(model, drafting_itself):
    constraints = [Cycle(start) for start in range(8)]
    requests = submitted(drafting_itself, constraints)
    drafting_itself.engine.wait(lambda: any(request.sequence.answer_length > 1 for request in requests))
    assert all(request.sequence.answer_length > 1 for request in requests)
    for request, constraint in zip(requests, constraints, strict=True):
        assert request.result().tokens == masked_greedy(model, constraint, 12)
        assert request.result().stats.accepted[:2] == [3, 3]


@pytest.mark.slow
def test_a_recursive_schema_is_kept_to(drafting_itself):
    def depth(node):
        return 1 + max(map(depth, node["c"]), default=0)

    results = drafting_itself.generate("Hi", json_schema=NESTED, n=24, temperature=5.0, seed=0, max_new_tokens=200)
    trees = [json.loads(result.text) for result in results if result.finish_reason == "stop"]
    for tree in trees:
        jsonschema.validate(tree, NESTED)
    assert max(map(depth, trees)) >= 3


@pytest.mark.slow
def test_the_error_of_a_matcher_fails_its_own_request_alone(model, drafting_itself):
    text = masked_greedy(model, Cycle(start=12), 12)
    elsewhere = [*text[:2], next(token for token in TEXT_TOKENS if token != text[2])]
    breaking = [Breaking(after=text[:length]) for length in (0, 3, 11)]
    requests = submitted(drafting_itself, [*breaking, Breaking(after=elsewhere), Cycle(), None])
    for request in requests[:3]:
        with pytest.raises(ConstraintError, match="the matcher broke"):
            request.result()
    assert [request.result().tokens for request in requests[3:5]] == [text, [2, 3, 4] * 4]
    assert len(requests[5].result().tokens) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": {"pipeline": 2, "tensor": 2}, "kernels": "xla", "draft_tokens": 3},
        pytest.param({"mesh": {"data": 2, "pipeline": 2, "context": 2}}, marks=pytest.mark.exhaustive),
        pytest.param({"draft_tokens": 3, "tree_nodes": 8}, marks=pytest.mark.exhaustive),
    ],
    ids=["through jax's callback", "scheduled on a mesh", "tree"],
)
def test_seeded_tokens_depend_on_neither_the_mesh_nor_the_drafter(settings, model, drafting_itself):
    llm = jspec.LLM(model, Vanilla(perturbed(model, 0.4)), batch_size=8, **settings)
    options = {"json_schema": NESTED, "n": 8, "temperature": 1.0, "seed": 0, "max_new_tokens": 40}
    expected = [result.tokens for result in drafting_itself.generate("Hi", **options)]
    assert [result.tokens for result in llm.generate("Hi", **options)] == expected


@pytest.mark.exhaustive
def test_a_students_taped_drafts_keep_to_a_constraint(model):
    llm = jspec.LLM(model, random_student(model), draft_tokens=4)
    results = llm.generate("Hi", regex="[ab]{9}c", n=4, temperature=llm.drafter.tape_temperature)
    assert all(re.fullmatch("[ab]{9}c", result.text) for result in results)


def test_mistakes_are_named(model):
    with pytest.raises(ValueError, match="only one of regex and choices"):
        jspec.LLM(model).generate("Hi", regex="a", choices=["a"])
    with pytest.raises(ValueError, match="leave out ignore_eos"):
        jspec.LLM(model).generate("Hi", regex="a", ignore_eos=True)
    with pytest.raises(ValueError, match="regex needs a tokenizer"):
        jspec.LLM(testing.tiny_model()).generate([1], regex="a")
