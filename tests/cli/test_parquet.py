"""Parquet as the prompts and as the results of a bulk run."""

import datetime
import decimal
import json
import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jspec.cli import parquet_results, typed_records
from jspec.text import parquet_records
from jspec.text.prompt_files import read_prompts, read_records
from tests.cli.echo import Killed, bulk, echo_llm, write_prompts, written  # noqa: F401

TO_PARQUET = "--out", "out.parquet"
IN_KIND = "--prompts", "in.parquet", *TO_PARQUET


@pytest.fixture
def table(llm, monkeypatch):
    monkeypatch.setattr(parquet_records, "BATCH_ROWS", 2)
    table = pa.table(
        {
            "prompt": pa.array(list("abcd"), pa.large_string()),
            "text": pa.array(list("xyxy")).dictionary_encode(),
            "small": pa.array([1, None, 3, 4], pa.int8()),
            "when": pa.array([1, 2, 3, None], pa.timestamp("ns", "UTC")),
            "days": [[datetime.date(2020, 1, 2)]] * 4,
            "price": pa.array([decimal.Decimal("1.50")] * 4, pa.decimal128(5, 2)),
            "image": [{"bytes": b"\xff\x00", "path": None}] * 4,
            "counts": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int64())),
        }
    )
    pq.write_table(table, "in.parquet", row_group_size=3)
    return pq.read_table("in.parquet")


def column(name):
    return pq.read_table("out.parquet")[name].to_pylist()


def left_behind():
    return [path.name for path in Path().glob("*out.parquet?*") if path.suffix != ".lock"]


def test_chats_lose_the_null_keys_that_their_structs_gave_them(tmp_path):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]

    records = [{"messages": calling(city="Rome"), "max_tokens": 3}, {"messages": calling(day=1), "max_tokens": None}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "no-extension")
    (tmp_path / "same.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [record.fields for record in read_records(str(tmp_path / "no-extension"))] == records
    from_parquet, from_json = (read_prompts(str(tmp_path / name)) for name in ("no-extension", "same.jsonl"))
    assert [entry.prompt for entry in from_parquet] == [entry.prompt for entry in from_json]
    assert from_parquet[1].where.endswith("row 2")


def test_values_that_json_lacks_become_text(table):
    assert bulk("--prompts", "in.parquet") == 0
    line = written()[0]
    assert line["when"] == "1970-01-01 00:00:00.000000001Z"
    assert (line["days"], line["price"]) == (["2020-01-02"], "1.50")
    assert (line["image"], line["counts"]) == ({"bytes": "/wA="}, {"a": 1})


def test_the_results_follow_the_columns_of_the_input_with_their_types(table, monkeypatch):
    monkeypatch.setattr(parquet_results, "GROUP_BYTES", 700)
    assert bulk(*IN_KIND, "--n", 2, "--choices", "x", "y") == 0
    out = pq.read_table("out.parquet")
    inputs = out.select(range(table.num_columns))
    assert inputs.column_names[:2] == ["prompt", "input_text"]
    assert inputs.schema.types == table.schema.types
    for name, written_column in zip(table.column_names, inputs.columns, strict=True):
        assert written_column.combine_chunks() == table[name].take([0, 0, 1, 1, 2, 2, 3, 3]).combine_chunks()
    assert column("text") == [prompt + sample for prompt in "abcd" for sample in "01"]
    assert column("message")[0] == {"role": "assistant", "content": "a0", "reasoning": None, "tool_calls": []}
    assert column("choice_probabilities")[0] == [("x", 0.5), ("y", 0.5)]
    assert (out.schema.metadata[b"jspec.version"], left_behind()) == (b"1", [])


def test_a_message_keeps_its_thinking_and_its_calls(llm, monkeypatch):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    message = {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]}
    monkeypatch.setattr("jspec.result.Result.message", message)
    write_prompts("a", [5, 6])
    assert bulk(*TO_PARQUET) == 0
    assert column("message") == [message, None]


def test_records_of_text_get_the_types_of_their_values(llm, monkeypatch):
    monkeypatch.setattr(typed_records, "BATCH_ROWS", 1)
    write_prompts(
        {"prompt": "a", "score": 1, "mixed": 1, "tags": [], "empty": {}, "huge": 2**60 + 1},
        {"prompt": "b", "score": 0.5, "mixed": "x", "tags": ["t"], "huge": 0.5, "odd": "\ud800"},
    )
    with open("in.jsonl", "a") as file:
        file.write('{"prompt": "cut\n')
    assert bulk(*TO_PARQUET) == 1
    assert (column("score"), column("tags")) == ([1, 0.5, None], [[], ["t"], None])
    assert (column("mixed"), column("empty")[0], column("huge")[0]) == (["1", '"x"', None], "{}", str(2**60 + 1))
    assert "line 3: this is not valid JSON" in column("error")[2]


@pytest.mark.parametrize("moment", ["answering", "renaming", "removing the lines"])
def test_a_killed_run_loses_nothing_and_shows_no_half_of_a_file(llm, table, moment, monkeypatch):
    bulk("--prompts", "in.parquet", "--out", "whole.parquet")
    llm.answered.clear()

    unlink = Path.unlink

    def killed(path, *_, **options):
        if moment == "renaming" or path.suffix == ".unfinished":
            raise Killed
        unlink(path, **options)

    with monkeypatch.context() as patch:
        if moment == "answering":
            llm.outcomes = {"c0": Killed()}
        else:
            patch.setattr(Path, "replace" if moment == "renaming" else "unlink", killed)
        with pytest.raises(Killed):
            bulk(*IN_KIND)
    assert Path("out.parquet").exists() == (moment == "removing the lines")
    with open("out.parquet.unfinished", "ab") as lines:
        lines.write(b'{"jspec": {"ver')
    llm.outcomes = {}
    assert bulk(*IN_KIND) == 0
    assert Path("out.parquet").read_bytes() == Path("whole.parquet").read_bytes()
    assert (llm.answered, left_behind()) == (["a0", "b0", "c0", "d0"], [])


def test_a_finished_file_stays_or_has_its_errors_tried_again(llm, table):
    flags = "--prompts", "in.parquet", "--choices", "x", "y"
    llm.outcomes = {"b0": ValueError("raise cache_tokens")}
    assert bulk(*flags, *TO_PARQUET) == 1
    assert column("error") == [None, "in.parquet, row 2: raise cache_tokens", None, None]
    llm.outcomes = {}
    assert bulk(*flags, *TO_PARQUET) == 0
    assert llm.answered == ["a0", "c0", "d0", "b0"]

    before = os.stat("out.parquet")
    assert bulk(*flags, *TO_PARQUET) == 0
    with pytest.raises(ValueError, match="other settings"):
        bulk(*flags, *TO_PARQUET, "--seed", 1)
    assert (os.stat("out.parquet").st_mtime_ns, llm.loads, left_behind()) == (before.st_mtime_ns, 2, [])
    bulk(*flags, "--out", "whole.parquet")
    assert Path("out.parquet").read_bytes() == Path("whole.parquet").read_bytes()


@pytest.mark.parametrize("kind", ["text", "table", "added column", "newer", "another run's"])
def test_nothing_of_the_users_is_overwritten(llm, table, kind):
    bulk("--prompts", "in.parquet", "--out", "ours.parquet", "--seed", 1)
    ours = pq.read_table("ours.parquet")
    if kind == "another run's":
        llm.outcomes = {"c0": Killed()}
        with pytest.raises(Killed):
            bulk(*IN_KIND)
    tables = {
        "table": table,
        "added column": ours.append_column("grade", pa.array([1, 2, 3, 4])),
        "newer": ours.replace_schema_metadata({"jspec.version": "2"}),
    }
    pq.write_table(tables.get(kind, ours), "out.parquet")
    if kind == "text":
        Path("out.parquet").write_text("mine")
    before = Path("out.parquet").read_bytes()
    with pytest.raises(ValueError, match=r"not as jspec wrote it|has version 2|has results that"):
        bulk(*IN_KIND)
    assert Path("out.parquet").read_bytes() == before


@pytest.mark.parametrize(("name", "message"), [("in.jsonl", "has changed during"), ("out.parquet", "something else")])
def test_a_file_that_changes_during_the_run_is_noticed(llm, monkeypatch, name, message):
    answer = llm.answer
    monkeypatch.setattr(llm, "answer", lambda text: Path(name).write_text('"z"\n') and answer(text))
    with pytest.raises(ValueError, match=message):
        bulk(*TO_PARQUET)
    assert (Path(name).read_text(), left_behind()) == ('"z"\n', ["out.parquet.unfinished"])


def test_a_file_is_read_a_batch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_records, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(parquet_records, "BUFFER_BYTES", 100_000)
    prompts = pa.table({"prompt": [os.urandom(2000).hex() for _ in range(2000)]})
    pq.write_table(prompts, tmp_path / "a.parquet", use_dictionary=False, data_page_size=50_000, write_batch_size=8)
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in read_records(str(tmp_path / "a.parquet")))
    assert peak - before < prompts.nbytes / 5


def test_what_cannot_be_read_is_refused_by_name(llm, table, monkeypatch):
    Path("cut.parquet").write_bytes(Path("in.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"cut\.parquet cannot be read as Parquet"):
        bulk("--prompts", "cut.parquet")
    with pytest.raises(ValueError, match="must be a file, and no pipe"):
        bulk("--prompts", "-", *TO_PARQUET)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for flags in (["--prompts", "in.parquet"], TO_PARQUET):
        with pytest.raises(ValueError, match=r"needs pyarrow: run `pip install pyarrow`$"):
            bulk(*flags)
