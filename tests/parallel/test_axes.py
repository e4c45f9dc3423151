"""Every mesh gives what one device gives. The devices are simulated."""

import pytest

import jspec
from jspec.checkpoints.model import load_model
from jspec.engine.sizes import Demand
from tests.helpers import assert_greedy, random_prompts, write_checkpoint
from tests.parallel.meshes import ALL_FIVE, PROMPTS, assert_same_as_one_device, drafter_for, moe
from tests.parity import make
from tests.scheduling import fixed, priced, verified

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@slow
@pytest.mark.parametrize("tree", [pytest.param(False, marks=exhaustive), True], ids=["chain", "tree"])
@pytest.mark.parametrize(
    ("axis", "size"),
    [pytest.param("data", 2, marks=exhaustive), ("tensor", 4), ("pipeline", 2), ("expert", 4), ("context", 3)],
)
def test_each_axis_alone(axis, size, tree):
    assert_same_as_one_device(moe(), "eagle3", tree, {axis: size})


@slow
@pytest.mark.parametrize(
    ("method", "tree"),
    [
        ("eagle3", True),
        pytest.param("dspark", False, marks=slow),
        *(pytest.param(method, False, marks=exhaustive) for method in ("ngram", "vanilla", "eagle3")),
        *(pytest.param(method, True, marks=exhaustive) for method in ("vanilla", "eagle1", "dflash")),
    ],
)
def test_all_five_together(method, tree):
    assert_same_as_one_device(moe(), method, tree, ALL_FIVE)


@exhaustive
def test_all_five_together_with_the_interpreted_kernels():
    assert_same_as_one_device(moe(), "eagle3", False, ALL_FIVE, "pallas")


@slow
@pytest.mark.parametrize("method", ["vanilla", pytest.param("dspark", marks=exhaustive)])
def test_a_large_drafter_is_split_too(method, monkeypatch):
    monkeypatch.setattr("jspec.checkpoints.layout.SMALLEST_SPLIT_LAYER_BYTES", 0)
    assert_same_as_one_device(moe(), method, False, {"tensor": 2, "context": 2})


@slow
@pytest.mark.smoke
def test_any_number_of_prompts_and_settings_on_any_data_axis():
    settings = {"max_new_tokens": 9, "seed": 1}
    temperatures = [0, 0.7, 1.3, 0, 0.7, 1.3, 0]
    one = fixed(moe(), "ngram").generate(PROMPTS[:7], temperature=temperatures, **settings)
    assert_greedy(moe(), PROMPTS[3], one[3].tokens)
    llm = fixed(moe(), "ngram", mesh={"data": 3, "expert": 2}, batch_size=4)
    for count in (1, 7):
        many = llm.generate(PROMPTS[:count], temperature=temperatures[:count], **settings)
        assert [r.tokens for r in many] == [r.tokens for r in one[:count]]
    # Rows share a prefix only within a shard, and experts do not run on what is shared.
    alike = [
        (a.stats, b.stats) for a, b in zip(many, one, strict=True) if a.stats.cached_tokens == b.stats.cached_tokens
    ]
    assert len(alike) >= 4
    assert [a.expert_load for a, _ in alike] == [b.expert_load for _, b in alike]


@slow
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("gemma3", {"pipeline": 2, "tensor": 2, "context": 2}),
        pytest.param("gpt2", {"pipeline": 2, "tensor": 2}, marks=slow),
        pytest.param("mixtral", {"expert": 2, "tensor": 2}, marks=slow),
    ],
)
def test_a_checkpoint_loads_into_its_shards(name, mesh, tmp_path):
    folder = write_checkpoint(tmp_path, *make.load(name)[:2])
    prompts = random_prompts(3, 20, 9)
    for prompt, result in zip(
        prompts,
        fixed(folder, "ngram", mesh=mesh).generate(prompts, max_new_tokens=12, ignore_eos=True),
        strict=True,
    ):
        assert_greedy(load_model(folder), prompt, result.tokens)


@pytest.mark.parametrize(
    ("method", "mesh", "kernels"),
    [
        pytest.param("eagle3", ALL_FIVE, "auto", marks=slow),
        pytest.param("vanilla", {"data": 2, "tensor": 2}, "auto", marks=exhaustive),
        pytest.param("ngram", {"pipeline": 2}, "pallas", marks=exhaustive),
    ],
)
def test_packed_passes_on_shards_and_micro_batches(method, mesh, kernels):
    rows = 4 * mesh.get("data", 1) * mesh.get("expert", 1)
    llm = jspec.LLM(moe(), drafter_for(moe(), method), mesh=mesh, kernels=kernels, batch_size=rows)
    prompts = PROMPTS[:2] * (rows // 2)
    priced(llm)
    curve = llm.runner.schedules.curve(llm.runner.sizes_for(Demand(), len(prompts)), None)
    assert curve.ladder.group_rows == 4 // mesh.get("pipeline", 1)
    sizes, group_rows = curve.ladder.sizes, curve.ladder.group_rows
    uneven = next(size for size in sizes if size > group_rows and size % group_rows)  # the rows cannot share it equally
    curve.survey = [(3, sizes.index(uneven))] * 12
    results = llm.generate(prompts, max_new_tokens=12)
    assert len(set(verified(results))) > 1, "the rows must be ragged"
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(moe(), prompt, result.tokens)


@slow
def test_the_kernels_run_on_shards_and_micro_batches():
    llm = fixed(moe(), "ngram", mesh={"pipeline": 2, "context": 2}, kernels="pallas")
    for prompt, result in zip(PROMPTS[:2], llm.generate(PROMPTS[:2], max_new_tokens=4), strict=True):
        assert_greedy(moe(), prompt, result.tokens)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"data": 64}, "takes 64 devices, and there are 32. data=32 would work"),
        ({"tensor": 8}, "tensor=8 does not divide the model's 4 attention heads. data=2,tensor=4 would work"),
        ({"pipeline": 3}, "pipeline=3 does not divide the model's 2 layers. data=3 would work"),
        ({"expert": 8}, "expert=8 does not divide the model's 4 experts. data=2,expert=4 would work"),
        ({"tenser": 2}, "did you mean tensor"),
        ({"data": 0}, "data=0 is out of range"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_one_that_would(mesh, message):
    with pytest.raises(ValueError, match=message):
        jspec.LLM(moe(), mesh=mesh)
