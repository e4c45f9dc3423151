import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jspec
from jspec import Draft, Drafter, Sampling, decode
from jspec.decoding.context import Context
from jspec.decoding.sampling import pick
from jspec.methods.kforcing import KForcingMethod
from jspec.methods.kforcing.drafter import phi
from jspec.methods.shared.student import Student
from jspec.models.weights import map_weights, named_weights, to_tensors
from jspec.testing import check_law, check_lossless
from tests.helpers import TINY, full_logits, random_model, random_prompts, read_checkpoint, write_chat_model
from tests.scheduling import fixed
from tests.students import random_student, window_alone
from tests.toy import DRAFT, TARGET, markov_law, markov_model

slow = pytest.mark.slow
WARM, KEY = Sampling(temperature=1.0), jax.random.key(5)


def test_the_noises_features_are_the_papers():
    expected = [0, 0.987688, 0.999877, 0.999999, 1, 0.156434, 0.015707, 0.001571]
    np.testing.assert_allclose(phi(0.25, 8), expected, atol=1e-6)


def test_the_inverse_cdf_is_strict_and_never_picks_a_token_without_mass():
    logits = jnp.tile(jnp.array([-jnp.inf, 0, -jnp.inf, 0, -jnp.inf]), (5, 1))
    assert pick(logits, jnp.array([0, 0.49, 0.5, 1 - 2**-24, 1])).tolist() == [1, 1, 3, 3, 3]


class Table(Drafter):
    """Two tokens by the inverse CDF of a Markov chain. `crossed`, each reads the other's noise."""

    table: jax.Array
    crossed: bool = struct.field(default=False, pytree_node=False)
    draft_tokens: int = struct.field(default=2, kw_only=True, pytree_node=False)
    tape_temperature = 1.0

    def propose(self, target, memory, context, depth):
        z, logits = context.tape(jnp.arange(2)), jnp.log(self.table)
        first = pick(logits[context.root], z[:, int(self.crossed)])
        second = pick(logits[context.root], z[:, 0]) if self.crossed else pick(logits[first], z[:, 1])
        return Draft.chain(context.root, jnp.stack([first, second], 1)).replace(origin="taped"), memory


def row_keys(rows):
    return jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(KEY, row), (2,), jnp.uint32))(jnp.arange(rows))


@slow
def test_worked_examples_on_a_known_tape(monkeypatch):
    tapes = np.full((101, 16), 0.1)  # position 1 is prefill's, and gives token 0
    tapes[0, 2:6] = 0.35, 0.45, 0.95, 0.05
    tapes[1:, 2:4] = 0.05 + np.indices((10, 10)).reshape(2, -1).T / 10  # integrates two noises exactly
    keys = row_keys(len(tapes))

    def known_tape(context, depths):
        rows = (context.keys[:, None] == keys).all(-1).argmax(-1)  # prefill reads only some of the rows at a time
        return jnp.take_along_axis(jnp.array(tapes)[rows], context.lengths[:, None] + depths, 1)

    monkeypatch.setattr(Context, "tape", known_tape)
    target, prompts = markov_model(TARGET, kernels="xla"), (np.zeros((101, 1), int), np.ones(101, int))
    poor, perfect = (decode(target, Table(q), *prompts, KEY, WARM, max_new_tokens=5) for q in (DRAFT, TARGET))
    assert poor.tokens[0].tolist() == [0, 1, 2, 2, 0]
    assert poor.accepted[0, :2].tolist() == [1, 2]
    assert (poor.accepted[1:, 0].sum(), perfect.accepted[1:, 0].sum()) == (69, 200)
    np.testing.assert_array_equal(poor.tokens, perfect.tokens)


@slow
def test_the_tape_outlives_a_mismatch():
    """With this drafter, redrawing the unused noise would be off by a total variation of 79/500."""
    prompts = np.zeros((10_000, 1), int), np.ones(10_000, int)
    out = decode(markov_model(TARGET), Table(TARGET, crossed=True), *prompts, KEY, WARM, max_new_tokens=4)
    check_law(np.asarray(out.tokens), markov_law(TARGET))


@slow
def test_an_untrained_student_leaves_the_law_exact():
    target = random_model(vocab_size=6, num_hidden_layers=1)
    sampling = Sampling(temperature=0.8, top_k=4, frequency_penalty=0.3)
    report = check_lossless(random_student(target, architecture="heads"), target, sampling=sampling, samples=10_000)
    assert report.sampled_tokens_per_round > 1.05


def ragged(target, student, sampling, verify):
    """Each row's prompt, its tape by position, its tokens and what its rounds accepted."""
    prompts = random_prompts(1, 5, 32, 33, vocab=target.config.vocab)
    tokens, lengths = np.array([np.pad(p, (0, 33 - len(p))) for p in prompts]), np.array([*map(len, prompts)])
    out = decode(target, student, tokens, lengths, KEY, sampling, max_new_tokens=22, verify=verify)
    keys = row_keys(4)
    tapes = np.asarray(Context(tokens, 0 * lengths, lengths, sampling, keys, False).tape(jnp.arange(64)))
    accepted = [counts[:rounds] for counts, rounds in zip(out.accepted.tolist(), out.rounds, strict=True)]
    return zip(prompts, tapes, out.tokens.tolist(), accepted, strict=True)


@slow
@pytest.mark.parametrize("architecture", ["causal", "heads"])
def test_alone_it_writes_the_argmax_of_each_window_less_the_penalty(architecture):
    target = random_model()
    student, texts = random_student(target, architecture=architecture), []
    for penalty in (0.0, 0.5):
        for prompt, tape, tokens, accepted in ragged(target, student, WARM.replace(frequency_penalty=penalty), "none"):
            new = []
            while len(new) < len(tokens):
                for logits in window_alone(student.network, prompt + new, tape[len(prompt + new) :][:4]):
                    new.append(int((logits - penalty * np.bincount(new, minlength=32)).argmax()))
            assert (tokens, accepted) == (new[:22], [3] * 6)
        texts.append(tokens)
    assert texts[0] != texts[1]


@slow
def test_checked_it_gives_the_targets_inverse_cdf_and_accepts_each_windows_agreement():
    target = random_model(vocab_size=2)
    student, seen = random_student(target, k=2), set()
    for prompt, tape, tokens, accepted in ragged(target, student, WARM, "auto"):
        text, at = prompt + tokens, len(prompt) + 1
        cdf = np.cumsum(jax.nn.softmax(full_logits(target, np.pad(text, (0, 64 - len(text))))), -1)
        assert tokens == [(cdf[t - 1] > tape[t]).argmax() for t in range(len(prompt), len(text))]
        for count in accepted[:-1]:
            draft = window_alone(student.network, text[:at], tape[at : at + 2]).argmax(-1)
            assert count == np.cumprod(draft == text[at : at + 2]).sum()
            at += count + 1
            seen.add(count)
    assert seen == {0, 1, 2}


@slow
@pytest.mark.parametrize("verify", ["auto", "none"])
def test_a_mesh_gives_the_text_of_one_device(verify, monkeypatch):
    monkeypatch.setattr("jspec.checkpoints.layout.SMALLEST_SPLIT_LAYER_BYTES", 0)
    target = random_model(vocab_size=5)
    student, prompts = random_student(target, k=2, architecture="heads"), random_prompts(3, 9, 70, vocab=5)
    one, many = (
        fixed(target, student, verify=verify, mesh=mesh).generate(prompts, max_new_tokens=12, temperature=1, seed=0)
        for mesh in (None, {"data": 2, "tensor": 2, "context": 2})
    )
    assert [(r.tokens, r.stats.accepted) for r in many] == [(r.tokens, r.stats.accepted) for r in one]


def save(folder, raw, student, dtype=np.float32):
    folder.mkdir(exist_ok=True)
    values = to_tensors(student.network)
    KForcingMethod().write(folder, Student(student.network.replace(dtype=dtype), {}, 1, raw), values, None, {})
    return folder


@pytest.fixture(scope="module")
def without_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    model = write_chat_model(folder / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
    save(folder / "student", read_checkpoint(model)[0], random_student(jspec.load_model(model)))
    (model / "model.safetensors").unlink()
    return model, folder / "student"


@slow
def test_alone_it_needs_no_weights_of_the_model_and_says_that_it_is_lossy(without_weights, caplog):
    llm = jspec.LLM(*without_weights, verify="none", draft_tokens=3)
    assert "lossy" in caplog.text
    [result] = llm.generate("Hi", max_new_tokens=12, ignore_eos=True, seed=0)
    assert (result.decoded, result.stats.tokens_per_round, len(result.stats.accepted)) == (12, 3, 4)
    assert result.to_dict()["stats"]["lossy"]
    assert "".join(llm.stream("Hi", max_new_tokens=12, ignore_eos=True, seed=0, temperature=1)) == result.text
    [stopped] = llm.generate("Hi", seed=0, stop_token_ids=result.tokens[1])
    assert stopped.tokens == result.tokens[: result.tokens.index(result.tokens[1]) + 1]
    for option in ({"logprobs": True}, {"temperature": 0.7}, {"temperature": 0}, {"top_p": 0.9}):
        with pytest.raises(ValueError, match=next(iter(option))):
            llm.generate("Hi", **option)


def test_mistakes_are_refused(without_weights):
    model, student = without_weights
    for arguments, settings, message in [
        ((model, "ngram"), {"verify": "none"}, "needs a K-Forcing student"),
        ((model, model), {"verify": "none"}, "needs a K-Forcing student"),
        ((model, student), {"verify": "none", "draft_tokens": 5}, "trained for: 4"),
        ((model, student), {"verify": "none", "confidence_threshold": 0.5}, "leave out confidence_threshold"),
        ((student,), {}, "give it as the drafter"),
    ]:
        with pytest.raises(ValueError, match=message):
            jspec.LLM(*arguments, **settings)
    target = markov_model(TARGET)
    with pytest.raises(ValueError, match="K-Forcing has none"):
        decode(target, Table(DRAFT), [[0]], [1], KEY, WARM, max_new_tokens=2, verify="block")
    with pytest.raises(ValueError, match="trained for temperature=1"):
        decode(target, Table(DRAFT), [[0]], [1], KEY, Sampling(), max_new_tokens=2, verify="none")


@slow
def test_a_student_alone_that_gives_nan_is_an_error():
    target = random_model()
    broken = map_weights(lambda _, weight: weight[...] * np.nan, random_student(target, k=2))
    with pytest.raises(ValueError, match="student's logits for prompt 0 are NaN"):
        jspec.LLM(target, broken, verify="none").generate([1, 2])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_a_saved_student_opens_with_its_noise_encoder_in_float32(family, tmp_path):
    raw = TINY | {"model_type": family, "num_key_value_heads": 4}
    student = random_student(random_model(**raw), k=2, architecture="heads", temperature=0.7)
    save(tmp_path, raw, student, jnp.bfloat16)
    loaded = jspec.load_drafter(tmp_path, random_model(dtype=jnp.bfloat16, **raw))
    assert (loaded.network.config, loaded.draft_tokens) == (student.network.config, 2)
    weights = named_weights(loaded.network)
    for name, weight in named_weights(student.network).items():
        dtype = jnp.float32 if name.startswith("noise_encoder") else jnp.bfloat16
        np.testing.assert_array_equal(weights[name][...], np.asarray(weight[...]).astype(dtype))


@slow
@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "version 3"), ({"architecture": "heads"}, "lacks further_heads"), ({"new": 1}, "exactly")],
)
def test_a_student_is_loaded_strictly(change, message, tmp_path):
    target = random_model()
    config = read_checkpoint(save(tmp_path, TINY, random_student(target)))[0]
    config["jspec_kforcing"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        jspec.load_drafter(tmp_path, target)
