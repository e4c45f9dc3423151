"""A bulk run that an earlier version left half done goes on to the right file."""

import json
import shutil
from pathlib import Path

import pytest

from jspec import generate
from tests.released.make_bulk import FLAGS

ARGUMENTS = [*FLAGS, "--out", "half.jsonl"]


@pytest.fixture(autouse=True)
def archive(request, tmp_path, monkeypatch):
    version = getattr(request, "param", 1)
    shutil.unpack_archive(Path(__file__).with_name(f"bulk-version-{version}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def without_digests(name):
    lines = [json.loads(line) for line in Path(name).read_text().splitlines()]
    for line in lines:
        if line["jspec"]["version"] >= 3 and "text" in line:
            assert line.pop("message")["content"] == line["text"]
    return [line | {"jspec": (line["jspec"]["record"], line["jspec"]["sample"])} for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("archive", [1, 2], indirect=True)
def test_a_killed_run_resumes_to_the_file_of_an_unbroken_one():
    before = Path("half.jsonl").read_bytes().splitlines()
    assert b"cache_tokens=64" in before[4]
    assert generate.main(ARGUMENTS) == 1, "the second record has no prompt"

    resumed, expected = without_digests("half.jsonl"), without_digests("whole.jsonl")
    for line in (*resumed[2:4], *expected[2:4]):
        assert line.pop("error").startswith("prompts.jsonl, line 2: the record has only id")
    assert resumed == expected
    after = Path("half.jsonl").read_bytes().splitlines()
    assert [after[number] for number in (0, 1, 6)] == [before[number] for number in (0, 1, 6)]

    # The new lines know the model by its contents.
    Path("model/generation_config.json").write_text('{"top_k": 2}')
    first_with_digest = 1 if json.loads(before[0])["jspec"]["version"] > 1 else 5
    with pytest.raises(ValueError, match=f"line {first_with_digest}: this is from another model"):
        generate.main(ARGUMENTS)


def test_version_1_refuses_other_settings_and_stays_as_it_is():
    before = Path("half.jsonl").read_bytes()
    with pytest.raises(ValueError, match="line 1: this is from another model or other settings"):
        generate.main([*ARGUMENTS, "--seed", "1"])
    assert Path("half.jsonl").read_bytes() == before


@pytest.mark.parametrize("archive", [1, 2], indirect=True)
@pytest.mark.parametrize("flags", [["--template", "Item {id}"], ["--system", "Be brief."]])
def test_a_run_does_not_go_on_with_prompts_that_are_made_in_a_new_way(flags):
    with pytest.raises(ValueError, match=r"line 1: this is from another (--template|model or other settings)"):
        generate.main([*ARGUMENTS, *flags])


def test_version_1_ran_no_adapter_even_if_its_folder_held_one():
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    Path("model/adapter_model.safetensors").touch()
    with pytest.raises(ValueError, match="line 1: this is from another model"):
        generate.main(ARGUMENTS)
