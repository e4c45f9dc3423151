"""The hub's real client and cache, against a small server that stands in for the hub."""

import contextlib
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import huggingface_hub
import pytest
from huggingface_hub import constants

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.runtime import progress
from tests.adapters import assert_same_weights, write_pair
from tests.helpers import write_chat_model, write_model

NAME = "someone/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path = urlparse(self.path).path.removeprefix("/api/models").strip("/")
        owner, name, action, revision, *file = path.split("/")
        served = {
            revision: folder for (repo, revision), folder in self.server.served.items() if repo == f"{owner}/{name}"
        }
        commits = {hashlib.sha1(str(folder).encode()).hexdigest(): folder for folder in self.server.published}
        folder = served.get(revision) or commits.get(revision)
        if folder is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if served else "RepoNotFound"})
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        contents = {path.name: path.read_bytes() for path in folder.iterdir()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in contents.items()}
        if action == "revision":
            return self.answer(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode(), {})
        if action == "tree":
            tree = [{"type": "file", "path": name, "size": len(x), "oid": tags[name]} for name, x in contents.items()]
            return self.answer(200, json.dumps(tree).encode(), {})
        if file[0] not in contents:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, contents[file[0]], {"X-Repo-Commit": commit, "ETag": tags[file[0]]})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def publish(folder, name=NAME, revision="main"):
        server.served[name, revision] = folder
        server.published.append(folder)
        return folder

    def set_offline(offline):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(served={}, published=[], asked=[])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "*")
        set_offline(False)
        huggingface_hub.close_session()  # so that a new one reads NO_PROXY
        yield SimpleNamespace(publish=publish, asked=server.asked, set_offline=set_offline)
        huggingface_hub.close_session()
        server.shutdown()


@pytest.fixture
def served(hub, tmp_path):
    folder = write_chat_model(tmp_path / "served")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text("the template")
    (folder / "generation_config.json").write_text("{}")
    return hub.publish(folder)


def test_small_files_come_first_and_a_whole_copy_asks_nothing(hub, served):
    (served / "hf_quant_config.json").write_text("{}")
    (served / "pytorch_model.bin").write_text("not needed")
    folder = Checkpoint(NAME).folder
    assert (folder / "hf_quant_config.json").is_file()
    assert not (folder / "model.safetensors").exists()
    jspec.load_model(NAME)
    assert not (folder / "pytorch_model.bin").exists()
    hub.asked.clear()
    jspec.load_model(NAME)
    assert hub.asked == []


@pytest.mark.parametrize("lost", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize("listed", [True, False], ids=["filtered", "file by file"])
def test_a_partial_copy_is_completed_and_offline_is_refused(hub, served, lost, listed):
    if listed:
        huggingface_hub.snapshot_download(NAME, ignore_patterns=[lost])
    else:
        for path in served.iterdir():
            if path.name != lost:
                huggingface_hub.hf_hub_download(NAME, path.name)
    hub.set_offline(True)
    with pytest.raises(OSError, match=f"cached copy of {NAME} .*{lost}"):
        jspec.load_model(NAME)
    hub.set_offline(False)
    checkpoint = Checkpoint(NAME)
    assert (checkpoint.folder / lost).is_file()
    assert load_tokenizer(checkpoint.folder).chat_template == "the template"


def test_a_whole_copy_that_another_program_made_opens_offline(hub, served):
    (served / "generation_config.json").unlink()
    for name in ("generation_config.json", *(path.name for path in served.iterdir())):
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(NAME, name)
    hub.set_offline(True)
    assert_same_weights(jspec.load_model(NAME), jspec.load_model(served))


def test_a_copy_needs_no_files_that_others_stand_for(hub, served):
    spare = ["tokenizer.model", "pytorch_model.bin.index.json"]
    for name in spare:
        (served / name).write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns=spare)
    hub.asked.clear()
    assert_same_weights(jspec.load_model(NAME), jspec.load_model(served))
    assert hub.asked == []


def test_a_revision_pins_the_model_and_the_drafter(hub, tmp_path):
    first = hub.publish(write_model(tmp_path / "first"), revision="v1")
    second = hub.publish(write_model(tmp_path / "second", seed=1))
    assert_same_weights(jspec.load_model(NAME, revision="v1"), jspec.load_model(first))
    llm = jspec.LLM(NAME, NAME, drafter_revision="v1")
    assert_same_weights(llm.target, jspec.load_model(second))
    assert_same_weights(llm.drafter.model, jspec.load_model(first))
    assert_same_weights(jspec.LLM(NAME, revision="v1").target, jspec.load_model(first))
    with pytest.raises(OSError, match="has no revision 'v2'"):
        jspec.load_model(NAME, revision="v2")


def test_an_update_takes_what_a_branch_now_holds(hub, tmp_path):
    hub.publish(write_model(tmp_path / "first"))
    llm = jspec.LLM(NAME)
    pushed = hub.publish(write_model(tmp_path / "second", seed=1))
    llm.update_weights(NAME)
    assert_same_weights(llm.target, jspec.load_model(pushed))


def test_an_adapter_on_the_hub_finds_its_base_there(hub, tmp_path):
    base, adapter = write_pair(tmp_path, base_model_name_or_path=NAME, revision="v1")
    hub.publish(base, revision="v1")
    hub.publish(adapter, "someone/adapter")
    expected = jspec.load_model(base, adapter=adapter)
    assert_same_weights(jspec.load_model("someone/adapter"), expected)
    hub.publish(shutil.copytree(base, shutil.copytree(adapter, tmp_path / "both"), dirs_exist_ok=True), "someone/both")
    assert_same_weights(jspec.load_model("someone/both"), expected)
    hub.asked.clear()
    jspec.load_model("someone/adapter")
    assert hub.asked == []


def test_a_repository_of_gguf_files_is_refused_as_that(hub, tmp_path):
    (folder := tmp_path / "served").mkdir()
    (folder / "model-Q4_K_M.gguf").touch()
    hub.publish(folder)
    for source in (NAME, NAME, f"{NAME}-GGUF:Q4_K_M", f"{NAME}/model-Q4_K_M.gguf"):
        with pytest.raises(OSError, match="is in GGUF"):
            jspec.load_model(source)


def test_weights_download_inside_a_step_that_a_pipe_can_show(hub, served, monkeypatch):
    @contextlib.contextmanager
    def step(description, total=None):
        before = len(hub.asked)
        yield
        during[description] = hub.asked[before:]

    during = {}
    monkeypatch.setattr(progress, "step", step)
    Checkpoint(NAME).weight_files()
    assert any("model.safetensors" in path for path in during[f"Downloading {NAME}"])
