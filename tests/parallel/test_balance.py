"""Experts are placed by their load, and nothing else changes. The devices are simulated."""

import functools
import gc
import weakref
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.names import published_names
from jspec.interface import rebalancing
from jspec.models.arrangement import plan_of
from jspec.models.block import Block
from jspec.models.experts import Experts
from jspec.models.weights import map_weights, on_devices, to_tensors
from jspec.parallel.balance import NOWHERE, Planner, sources
from jspec.trainer.precision import values_of
from tests.helpers import assert_greedy, compilations, perturbed, random_model, random_prompts
from tests.hybrids import hybrid
from tests.parallel.meshes import ALL_FIVE
from tests.parity.make_quantized import TOKENS, write

EXPERTS = 16
MIXTURE = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAVOURITES = (0, 9)  # of each layer
FOUR = {"expert": 4}
PROMPTS = random_prompts(*[24] * 8)
LOAD = np.tile(np.arange(EXPERTS, 0, -1) ** 3, (2, 1))


@functools.cache
def skewed():
    """Nearly every token takes its layer's favourite, which is twice what a device should get."""

    def skew(name, weight):
        value = np.array(weight[...])
        if name == "embed_tokens.weight":
            value[:, 0] = 4
        if name.endswith("router"):
            value[..., 0] = 0
            value[(0, 1), FAVOURITES, 0] = 4
        return jnp.asarray(value)

    return map_weights(skew, random_model(**MIXTURE))


def assert_same_values(model, expected):
    values = values_of(model)
    assert values.keys() == expected.keys()
    for name, value in values.items():
        np.testing.assert_array_equal(value, expected[name], name)


@pytest.mark.parametrize(("devices", "spare"), [(4, 0), (8, 1), (32, 2)])
def test_a_plan_evens_out_a_zipf_load_and_gives_each_place_one_expert(devices, spare):
    planner = Planner(128, devices, spare)
    load = np.random.default_rng(0).permuted(np.tile(1 / np.arange(1, 129), (3, 1)), axis=1)
    old = planner.in_order(3)
    new = planner.improved(old, load)
    assert planner.imbalance(old, load) > 1.3
    assert planner.imbalance(new, load) < 1.1
    np.testing.assert_array_equal(planner.improved(new, load), new)
    assert (new[..., 0] != NOWHERE).all()
    for before, after, moves in zip(old, new, sources(old, new, devices * planner.places_each), strict=True):
        experts, copies = np.nonzero(after != NOWHERE)
        places = after[experts, copies]
        assert len(set(places)) == len(set(zip(experts, places // planner.places_each, strict=True))) == len(places)
        np.testing.assert_array_equal(moves[places], before[experts, 0])


def test_nothing_is_copied_where_placing_is_enough():
    planner = Planner(EXPERTS, 4, 2)
    plan = planner.improved(planner.in_order(1), np.arange(10, 10 + EXPERTS)[None])
    assert (plan[..., 1:] == NOWHERE).all()


@pytest.mark.slow
def test_the_busiest_device_gets_little_more_than_the_mean_and_the_tokens_stay(monkeypatch):
    llm = jspec.LLM(skewed(), mesh=FOUR, spare_experts=1, prefix_cache=False)
    options = {"max_new_tokens": 8, "ignore_eos": True}
    before, old_target = llm.generate(PROMPTS, **options), llm.target
    with compilations() as compiled:
        predicted = llm.rebalance_experts()
        after = llm.generate(PROMPTS, **options)
    assert {event["fun_name"] for event in compiled} <= {"jit(_moved)"}
    assert [x.tokens for x in after] == [x.tokens for x in before]
    assert [x.stats.expert_load for x in after] == [x.stats.expert_load for x in before]
    for prompt, result in zip(PROMPTS, after, strict=True):
        assert_greedy(skewed(), prompt, result.tokens)

    received, mix = [], Experts._mix_in_turn

    def counted(self, x, chosen, weights, *, tile, scope):
        pairs = ((chosen >= 0) & (chosen < self.gate_proj[...].shape[-3])).sum()
        layer = self.router[...][:, 0].argmax()  # is known by its favourite
        jax.debug.callback(
            lambda *x: received.append(tuple(map(int, x))), layer, scope.placement.index("expert"), pairs
        )
        return mix(self, x, chosen, weights, tile=tile, scope=scope)

    @jax.jit
    def run(target, tokens):
        def on_device(target, tokens):
            return target(tokens, Block.causal(jnp.zeros(len(tokens), jnp.int32), tokens.shape[1])).hidden

        by_row = target.placement.spec(("rows",))
        return on_devices(on_device, (target,), (by_row,), by_row)(tokens)

    def measured_imbalance(target):
        received.clear()
        tokens = np.array([[*x.prompt_token_ids, *x.tokens] for x in after])
        jax.block_until_ready(run(target, tokens))
        jax.effects_barrier()
        pairs = Counter()
        for layer, device, count in received:
            pairs[layer, device] += count
        assert pairs.total() == tokens.size * 2 * len(FAVOURITES)
        return max(pairs.values()) / (pairs.total() / (4 * len(FAVOURITES)))

    monkeypatch.setattr(Experts, "_mix_in_turn", counted)
    assert measured_imbalance(old_target) > 2
    assert measured_imbalance(llm.target) <= 1.2
    assert predicted.before > 2
    assert predicted.after <= 1.2
    monkeypatch.undo()

    with compilations() as compiled:
        request = llm.submit(PROMPTS[0], **options)
        llm.rebalance_experts(LOAD)
    assert request.result().tokens == before[0].tokens
    assert "jit(_moved)" not in {event["fun_name"] for event in compiled}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_layers_of_several_kinds_keep_their_tokens_on_all_five_axes():
    model = hybrid(experts=True)
    llm = jspec.LLM(model, "ngram", mesh=ALL_FIVE, spare_experts=1)
    load = np.random.default_rng(0).random((model.config.num_layers, model.config.layer.experts)) ** 6
    imbalance = llm.rebalance_experts(load)
    assert imbalance.after < imbalance.before
    prompts = random_prompts(9, 40, 3, 17, vocab=model.config.vocab)
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=12), strict=True):
        assert_greedy(model, prompt, result.tokens)
    assert_same_values(llm.target, to_tensors(model))


def test_a_model_that_the_caller_holds_is_never_changed_and_no_other_copy_is_kept():
    held = jspec.LLM(skewed(), mesh=FOUR | {"pipeline": 2, "tensor": 2}).target
    llm = jspec.LLM(held)
    assert llm.target.layers.mlp.up_proj.get_value() is held.layers.mlp.up_proj.get_value()
    llm.rebalance_experts(LOAD)
    assert not np.array_equal(plan_of(llm.target), plan_of(held))
    replaced = weakref.ref(llm.target.layers.mlp.up_proj.get_value())
    llm.rebalance_experts(LOAD**3)
    gc.collect()
    assert replaced() is None
    for model in (held, llm.target):
        assert_same_values(model, to_tensors(skewed()))


@pytest.mark.parametrize("form", ["one device", "same mesh", "mapping"])
def test_new_weights_go_to_the_same_places(form):
    llm, new = jspec.LLM(skewed(), mesh=FOUR, spare_experts=1), perturbed(skewed())
    llm.rebalance_experts(LOAD**3)
    plan, expected = plan_of(llm.target), to_tensors(new)
    given = {
        "one device": new,
        "same mesh": jspec.LLM(new, mesh=FOUR).target,
        "mapping": published_names(expected, "llama", new.config),
    }[form]
    llm.update_weights(given)
    np.testing.assert_array_equal(plan_of(llm.target), plan)
    assert not any(x.is_deleted() for x in jax.tree.leaves(given) if isinstance(x, jax.Array))
    assert_same_values(llm.target, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("mxfp4", {"expert": 2, "tensor": 2}),  # which has biases
        pytest.param("fp8-block", {"expert": 2, "pipeline": 2, "context": 2, "data": 2}, marks=pytest.mark.exhaustive),
        pytest.param("gptq-desc-act", {"expert": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_quantised_experts_move_with_their_scales_and_biases(case, mesh, tmp_path):
    logits = write(case, tmp_path)
    llm = jspec.LLM(tmp_path, mesh=mesh, spare_experts=1)
    config = llm.target.config
    load = np.ones((config.num_layers, config.layer.experts))
    load[:, 1] = 100
    llm.rebalance_experts(load)
    assert (plan_of(llm.target)[:, 1] != NOWHERE).all(), "it has a copy"
    llm.update_weights(tmp_path)
    expected = jax.nn.log_softmax(logits)[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    tokens = np.asarray(TOKENS).tolist()
    np.testing.assert_allclose(llm.score(tokens[:1], tokens[1:])[0], expected, atol=2e-4)


@pytest.mark.parametrize("obstacle", [None, "too few tokens", "even load", "setting", "seed", "borrowed", "no room"])
def test_experts_move_between_calls_only_where_that_is_safe(obstacle, monkeypatch):
    model = jspec.LLM(skewed(), mesh=FOUR).target if obstacle == "borrowed" else skewed()
    llm = jspec.LLM(model, mesh=FOUR, rebalance=obstacle != "setting")
    plan = plan_of(llm.target)
    llm.engine.expert_load = {"too few tokens": LOAD, "even load": 100_000 + LOAD}.get(obstacle, 100 * LOAD)
    if obstacle == "no room":
        monkeypatch.setattr(rebalancing, "free_bytes", lambda _: 1000)
    llm.results(PROMPTS[0], seed=0 if obstacle == "seed" else None)
    assert np.array_equal(plan_of(llm.target), plan) == (obstacle is not None)


def test_the_cache_is_dropped_only_to_make_room(monkeypatch):
    llm = jspec.LLM(skewed(), mesh=FOUR)
    llm.runner.arrays = pool = object()
    llm.rebalance_experts(LOAD)
    assert llm.runner.arrays is pool
    monkeypatch.setattr(rebalancing, "free_bytes", lambda _: 1000 if llm.runner.arrays else 1 << 30)
    llm.rebalance_experts(LOAD[:, ::-1] ** 3)
    assert llm.runner.arrays is None


def test_what_cannot_be_done_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match=r"spare_experts=1 .* no expert axis"):
        jspec.LLM(skewed(), spare_experts=1)
    with pytest.raises(ValueError, match="spare_experts=13 is more than the 12"):
        jspec.LLM(skewed(), mesh=FOUR, spare_experts=13)
    with pytest.raises(ValueError, match="no expert axis"):
        jspec.LLM(skewed()).rebalance_experts(LOAD)
    llm = jspec.LLM(skewed(), mesh=FOUR)
    for load, message in [(None, "no load has been measured"), (LOAD[0], "shape"), (-LOAD, "negative"), ("x", "table")]:
        with pytest.raises(ValueError, match=message):
            llm.rebalance_experts(load)
    monkeypatch.setattr(rebalancing, "free_bytes", lambda _: 1000)
    with pytest.raises(ValueError, match="holds the experts twice"):
        llm.rebalance_experts(LOAD)
    assert_same_values(llm.target, to_tensors(skewed()))
