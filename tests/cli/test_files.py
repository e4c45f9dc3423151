"""Prompt files and presets as people really save them."""

import gzip
import io
import json

import pytest

from jspec import generate
from jspec.cli import command
from jspec.text.prompt_files import read_prompts, read_records

PROMPTS = ["Héllo, you", 'Say "hi"; twice']
FILES = {
    "a.jsonl": '{"prompt": "Héllo, you", "id": 1}\n\n{" Prompt": "Say \\"hi\\"; twice"}\n',
    "a.json": '[\n "Héllo, you",\n {"PROMPT":\n "Say \\"hi\\"; twice"}\n]',
    "json-without-a-suffix": '{"prompt": "Héllo, you"}\n{"prompt": "Say \\"hi\\"; twice"}',
    "a.csv": 'id,prompt\n1,"Héllo, you"\n,\n2,"Say ""hi""; twice"\n',
    "semicolons.csv": 'My prompts\n\nPrompt ;note\nHéllo, you;x\n"Say ""hi""; twice";\n',
    "a.tsv": 'n\tprompt\n1\tHéllo, you\n2\tSay "hi"; twice\n',
    "from-a-spreadsheet.txt": 'Mine\n\nn\tprompt\n1\tHéllo, you\n2\tSay "hi"; twice\n',
    "role.json": '[{"role": "x", "prompt": "Héllo, you"}, {"role": "y", "prompt": "Say \\"hi\\"; twice"}]',
    "a.md": '# Mine\n\n| n | **Prompt** |\n|---|:---|\n| 1 | Héllo, you |\n| 2 | Say "hi"; twice |\n',
    "records.txt": '{"prompt": "Héllo, you"}\n{"prompt": "Say \\"hi\\"; twice"}',
    "one-column.tsv": 'prompt\nHéllo, you\nSay "hi"; twice',
    "a.txt": '\nHéllo, you  \n\nSay "hi"; twice',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
def test_every_form_gives_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
    assert [entry.prompt for entry in read_prompts(str(tmp_path / name))] == PROMPTS


def test_messages_tokens_and_sharegpt(tmp_path):
    lines = ['{"messages": [{"role": "user", "content": "a"}]}', '{"conversations": [{"from": "human", "value": "a"}]}']
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"tokens": [1, 2]}']))
    messages = [{"role": "user", "content": "a"}]
    assert [entry.prompt for entry in read_prompts(str(tmp_path / "a.jsonl"))] == [messages, messages, [1, 2]]


def test_one_conversation_and_a_text_that_speaks_of_prompts(tmp_path):
    (tmp_path / "a.json").write_text('[{"from": "human", "value": "a"}]')
    assert [entry.prompt for entry in read_prompts(str(tmp_path / "a.json"))] == [[{"role": "user", "content": "a"}]]
    lines = ["Define: system, prompt, token", "Hello, you", "Bye"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert [entry.prompt for entry in read_prompts(str(tmp_path / "a.txt"))] == lines


SYSTEM, HI = {"role": "system", "content": "In French"}, {"role": "user", "content": "Hi"}
CALL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("-", "[1,2,3]\n[4,5]\n", [[1, 2, 3], [4, 5]]),
        ("-", "[1] is a citation\nBye", None),
        ("-", "[0, 1) is an interval\nBye", None),
        ("-", "id, prompt\n1, Hello", ["Hello"]),
        ("a.txt", "[1,2,3]\n[4,5]", None),
        ("a.txt", "Be accurate, prompt, and kind\nName a red, round, sweet fruit", None),
        ("-", "Be accurate, prompt, and kind\nName a red, round, sweet fruit", None),
        ("a.txt", '["a","b"] is a list; sort it\nBye', None),
        ("a.txt", '{"a": 1}\n{"b": is this JSON?', None),
        ("a.tsv", 'n\tprompt\n1\t"To be" who said it?\n2\t"a\nb"', ['"To be" who said it?', "a\nb"]),
        ("a.csv", 'prompt,n\n"    return x\n",1\n  bare ,2', ["    return x\n", "bare"]),
        ("a.md", 'prompt | n\n--- | ---\n"a" \\| b | 1', ['"a" | b']),
        ("a.jsonl", '{"system": "In French", "prompt": "Hi"}\n{"system": "", "prompt": "Hi"}', [[SYSTEM, HI], "Hi"]),
        ("a.csv", "System,prompt\nIn French,Hi", [[SYSTEM, HI]]),
        ("a.jsonl", json.dumps({"system": "In French", "messages": [SYSTEM, HI]}), [[SYSTEM, HI]]),
        (
            "a.jsonl",
            json.dumps([{"from": "function_call", "value": '{"name": "f"}'}, {"from": "observation", "value": "1"}]),
            [[{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "1"}]],
        ),
    ],
)
def test_a_file_is_read_as_its_author_meant_it(name, text, expected, tmp_path, monkeypatch):
    """None expects a prompt for each line."""
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    assert [entry.prompt for entry in read_prompts(name)] == (expected or text.split("\n"))


def test_another_encoding_is_named_with_a_flag(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\ncafé € “x”", "cp1252")
    flags = ["--prompts", str(tmp_path / "a.csv")]
    [entry] = command.entries(generate.parser().values([*flags, "--encoding", "cp1252"]))
    assert entry.prompt == "café € “x”"
    for more, message in (([], "line 2: .*--encoding cp1252"), (["--encoding", "hex"], "'hex' is unknown")):
        with pytest.raises(ValueError, match=message):
            command.entries(generate.parser().values(flags + more))


def test_too_much_is_refused_from_a_file_and_from_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr("jspec.text.textfile.MAX_BYTES", 8)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(pipe := io.BytesIO(b"a" * 100)))
    (tmp_path / "a").write_text("a" * 9)
    for path in (str(tmp_path / "a"), "-"):
        with pytest.raises(ValueError, match="over the limit"):
            read_prompts(path)
    assert pipe.tell() == 9


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: this is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"text": "b"}', "line 3: the record has only text"),
        ("a.jsonl", b'{"prompt": "a", "tokens": [1]}', "line 1: the record has both prompt and tokens"),
        ("a.jsonl", b'{"prompt": null, "id": 1}', "line 1: prompt is null"),
        ("a.jsonl", b'{"system": "a", "tokens": [1]}', "line 1: system needs a chat"),
        ("a.jsonl", json.dumps({"system": "a", "messages": [SYSTEM]}).encode(), "line 1: .* another system message"),
        ("a.jsonl", b'{"tools": "[oops", "prompt": "a"}', "line 1: tools is not valid JSON"),
        *(
            pytest.param("a.jsonl", b'"a"\n{"prompt":' + b"[" * n + b"]" * n + b"}", "line 2: .*limit of 50", id=str(n))
            for n in (51, 2000, 100_000)
        ),
        ("a.json", b'["a",\n 7]', "line 2: 7 is not a prompt"),
        ("a.csv", b"question\nx", "one column named prompt"),
        ("a.csv", b"prompt\nfine\nHello, you", "line 3: there are more cells than columns"),
        ("a.csv", b'prompt\n"open\nx', "line 2: a quote is misplaced"),
        ("a.csv", b"id,prompt\n1,", "line 2: the prompt is empty"),
        ("a.txt", b"ok\ncaf\xe9 au lait", "line 2: this is not UTF-8"),
        ("a.txt", b"Why is the sky blue?\nHello\0\n\n", "line 2: this has a zero byte"),
        ("a.txt", b"\n \n", "holds no prompts"),
    ],
)
def test_an_ambiguous_file_is_refused_by_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(str(tmp_path / name))


def records_of(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(str(folder / name)))


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.csv", "Name a bird.\nName a fish.\nprompt\nName a tree.", 1),
        ("a.csv", "Name a bird\n\nprompt\nName a tree", 1),
        ("a.csv", "Birds of Europe\nFish of Asia\nprompt\nTrees of Africa", 1),
        ("a.csv", "My prompts\nUn oiseau, c'est quoi ?\n\nid,prompt\n1,a", 2),
        ("a.csv", "question,kind\nA bird,reply\nA fish,prompt\nA tree,reply", 1),
        ("a.txt", "Name a bird.\nsystem,prompt,token\nred,green,blue", 1),
        ("a.txt", "Birds of Europe\nsystem,prompt,token\nred,green,blue", 1),
        ("a.md", "# Mine\nName a bird.\n\n| prompt |\n|---|\n| a |", 2),
    ],
)
def test_a_line_above_a_header_that_could_be_a_prompt_is_named(name, text, line, tmp_path):
    with pytest.raises(ValueError, match=f"line {line}: .* could be a prompt, but line . looks like the header"):
        records_of(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "My questions\nprompt\na"),
        ("a.csv", "List of prompts\nExported 2024-05-01\n\nprompt\na"),
        ("a.csv", "Survey,\nSecond round,\nid,prompt\n1,a"),
        ("a.csv", "sep=;\n# Do not edit this file.\nid;prompt\n1;a"),
        ("a.csv", "```csv\nprompt\na\n```"),
        ("a.txt", "Survey\t\nid\tprompt\n1\ta"),
    ],
)
def test_a_title_above_a_header_is_passed_over(name, text, tmp_path):
    assert [record.prompt for record in records_of(tmp_path, name, text)] == ["a"]


def test_a_line_of_text_that_looks_like_a_header_is_a_prompt(tmp_path):
    lines = ["Name a bird.", "system,prompt,token", "Name a fish."]
    assert [record.prompt for record in records_of(tmp_path, "a.txt", "\n".join(lines))] == lines


@pytest.mark.parametrize(
    ("name", "text", "fields"),
    [
        ("a.jsonl", '{"prompt": "a", "tokens": 12}', {"prompt": "a", "tokens": 12}),
        ("a.jsonl", '{"prompt": "a", "Tokens": "12", "messages": 1}', {"prompt": "a", "Tokens": "12", "messages": 1}),
        ("a.jsonl", '{"prompt": "a", "tokens": {"in": 3}}', {"prompt": "a", "tokens": {"in": 3}}),
        ("a.jsonl", '{"id": 1, "prompt": "a", "id": 1}', {"id": 1, "prompt": "a"}),
        ("a.json", '[{"prompt": "a", "score": Infinity}]', {"prompt": "a", "score": float("inf")}),
        ("a.csv", "prompt,tokens\na,12", {"prompt": "a", "tokens": "12"}),
        ("a.csv", ",prompt,,\n0,a,x,", {"": "0", "prompt": "a", "column 3": "x"}),
    ],
)
def test_a_records_other_fields_are_all_kept(name, text, fields, tmp_path):
    [record] = records_of(tmp_path, name, text)
    assert (record.prompt, record.fields, record.error) == ("a", fields, None)


@pytest.mark.parametrize("header", ["note,prompt,note", "Prompt,id,prompt", "system,prompt,System"])
def test_two_columns_of_one_name_are_refused(header, tmp_path):
    with pytest.raises(ValueError, match=f"line 1: two columns are named '{header.split(',')[-1]}'"):
        records_of(tmp_path, "a.csv", f"{header}\na,b,c")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"prompt": "a", "prompt": "b"}', "the key 'prompt' is there twice"),
        ('{"messages": [{"role": "user", "content": "a", "content": "b"}]}', "the key 'content' is there twice"),
        ('{"messages": [{"role": "user", "content": "a", "value": "b"}]}', "content and value mean the same"),
        ('{"prompt": "a", "system": "b", "system_prompt": "c"}', "system and system_prompt mean the same"),
        ('{"prompt": "a", "system": "b", "System": "c"}', "system and System mean the same"),
        ('{"prompt": "a", "tools": [{"name": "f"}], "functions": [{"name": "g"}]}', "tools and functions mean"),
    ],
)
@pytest.mark.parametrize("layout", ['{}\n"next"', '[{},\n"next"]'])
def test_a_record_that_says_one_thing_twice_has_an_error(record, cause, layout, tmp_path):
    faulty, following = records_of(tmp_path, "a.json", layout.format(record))
    assert f"line 1: {cause}" in faulty.error
    assert following.prompt == "next"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("x.parquet", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("x.XLSX", b"PK\x03\x04\x00", "an Excel workbook, .*CSV"),
        ("x.csv", b"PK\x03\x04\x00", "a zip archive"),
        ("x.jsonl.gz", gzip.compress(b'"a"', mtime=0), "compressed with gzip, .*unpack"),
        ("x.jsonl", gzip.compress(b'"a"', mtime=0), "compressed with gzip"),
        ("x.arrow", b"\xff\xff\xff\xff\x00", "an Arrow file"),
        ("x.txt", b"%PDF-1.4\n1 0 obj\n", "a PDF"),
        ("x.txt", b"{\\rtf1\\ansi Hi}", "a word processor's document"),
        ("x.txt", b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "a Git LFS pointer, .*git lfs pull"),
    ],
)
def test_a_file_that_is_not_text_is_refused_as_what_it_is(name, content, kind, tmp_path):
    with pytest.raises(ValueError, match=f"{name} is {kind}"):
        records_of(tmp_path, name, content)
    with pytest.raises(ValueError, match=f"{name} is {kind}"):
        read_prompts(str(tmp_path / name), encoding="latin-1")


def preset(tmp_path, text):
    (tmp_path / "p.yaml").write_text("model: m\n" + text, encoding="utf-16")
    return generate.parser().values(["--config", str(tmp_path / "p.yaml")])


def test_a_preset_means_what_its_flags_would(tmp_path):
    text = "Min-P: 1e-4\nmesh: {data: 2}\nstop: END\nraw: yes\nchat_template_kwargs: {enable_thinking: false}\nseed:\n"
    text += 'version: "1"'
    flags = ["--model=m", "--min-p=1e-4", "--mesh=data=2", "--stop=END", "--raw"]
    assert preset(tmp_path, text) == generate.parser().values(
        [*flags, '--chat-template-kwargs={"enable_thinking": false}']
    )


def test_a_preset_has_null_tools_and_biases_as_python_does(tmp_path):
    values = preset(tmp_path, "drafter_quantize: null\nlogit_bias: {42: -100}\ntools: [{name: f, count: 2}]")
    expected = {"drafter_quantize": "none", "logit_bias": {"42": -100}, "tools": [{"name": "f", "count": 2}]}
    assert values == {"model": "m"} | expected


@pytest.mark.parametrize(
    ("flag", "suggested"),
    [
        ("--min-tokens", "--min-new-tokens"),
        ("--max_tokens", "--max-new-tokens"),
        ("--num-return-sequences", "--n"),
        ("--topk", "--top-k"),
        ("--temp", "--temperature"),
        *((flag, None) for flag in ("--min-length", "--top-a", "--prompt", "--typical-p")),
    ],
)
def test_only_what_means_the_same_is_suggested(flag, suggested):
    with pytest.raises(ValueError, match=f"did you mean {suggested}\\?" if suggested else "is not a flag: use one of"):
        generate.parser().values([flag, "8"])


def test_a_presets_values_are_read_as_they_are_written(tmp_path):
    values = preset(tmp_path, "version: 1.0\nstop: [12:30, 1.10]\nseed: 010\nmax_new_tokens: 1e3\ndraft_tokens: 2.0")
    assert values == {"model": "m", "stop": ["12:30", "1.10"], "seed": 10, "max_new_tokens": 1000, "draft_tokens": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature: 1", "line 2: temprature is not a setting: did you mean temperature"),
        ("top_k: 2\ntop-k: 3", "line 3: top_k is set twice"),
        ("top_k: 2.5", "line 2: top_k cannot be 2.5"),
        ("version: 2", "needs a newer jspec"),
        ("seed: [1", "not valid YAML"),
        pytest.param("stop: " + "[" * 2000 + "]" * 2000, "line 2: .*limit of 50 levels", id="deep"),
        ("stop: &a [*a]", "limit of 50 levels"),
        pytest.param(
            "".join(f"k{n}: &k{n} [{f'*k{n - 1}' if n else 1}]\n" for n in range(99)), "limit of 50", id="chain"
        ),
        pytest.param(
            "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else 'x'] * 10)}]\n" for n in range(10)),
            "limit of 10,000 values",
            id="aliases",
        ),
        pytest.param("#" * 600_000, "limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_preset_is_refused_by_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        preset(tmp_path, text)
