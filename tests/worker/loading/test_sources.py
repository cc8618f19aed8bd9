"""Finding a model, and saying plainly why it cannot be had."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects, httpx

from bench.harness.checkpoints import write_tiny
from shared.errors import FatalError
from shared.settings import PullSettings
from tests.worker.support import job_of, load, prompt_of, run_jobs
from worker.loading import hub
from worker.loading.checkpoint import locate

HELLO = job_of(messages=[{"role": "user", "content": "Hé"}])
GGUFS = [
    "m-Q8_0.gguf",
    "m-Q4_K_M.gguf",
    "mmproj-Q8_0.gguf",
    "F16/m-F16-00001-of-00002.gguf",
    "F16/m-F16-00002-of-00002.gguf",
]


def test_a_damaged_or_wrong_source_gets_one_sentence(tiny, tmp_path):
    cut, partial = (Path(shutil.copytree(tiny, tmp_path / name)) for name in ("cut", "partial"))
    (cut / "model.safetensors").write_bytes((tiny / "model.safetensors").read_bytes()[:-100])
    (partial / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-2.safetensors"}}))
    (tmp_path / "luna.q4_0.bin").write_bytes(b"tjgg\x03\0\0\0")
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\x03\0\0\0\x09")
    for source, words in [
        (cut, "model.safetensors is cut short"),
        (partial, "model-2.safetensors is missing"),
        (tmp_path / "luna.q4_0.bin", "old GGML format.*convert_llama_ggml_to_gguf.py --input luna.q4_0.bin"),
        (tiny / "config.json", "not a GGUF file"),
        (tmp_path, "no config.json.*name it: .*cut.gguf"),
        (tmp_path / "nothing", "There is no folder"),
        ("nothing.gguf", "There is no file"),
        ("models/nothing.gguf", "There is no file"),
    ]:
        with pytest.raises(FatalError, match=words):
            locate(str(source), print)


@pytest.mark.parametrize(
    ("error", "words"),
    [(errors.GatedRepoError, "is gated: accept its terms"), (errors.RevisionNotFoundError, "has no revision v2")],
)
def test_what_the_hub_refuses_gets_one_sentence(monkeypatch, error, words):
    def refuse(repo, revision, **_):
        assert (repo, revision) == ("org/model", "v2")
        raise error("refused", response=httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(FatalError, match=words):
        locate("org/model", print, PullSettings(revision="v2"))


@pytest.mark.parametrize(
    ("source", "fetched"),
    [
        ("org/m-GGUF", ["m-Q4_K_M.gguf"]),
        ("org/m-GGUF:q8_0", ["m-Q8_0.gguf"]),
        ("org/m-GGUF/m-Q8_0.gguf", ["m-Q8_0.gguf"]),
        ("org/m-GGUF:F16", GGUFS[3:]),
    ],
)
def test_only_the_gguf_file_that_was_meant_and_its_projector_are_fetched(tmp_path, monkeypatch, source, fetched):
    def download(_, allow_patterns, **__):
        for file in (tmp_path / name for name in GGUFS if any(map(Path(name).match, allow_patterns))):
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(b"GGUF")
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: GGUFS)
    assert locate(source, print) == tmp_path / fetched[0]
    assert sorted(tmp_path.rglob("*.gguf")) == [tmp_path / name for name in (*fetched, "mmproj-Q8_0.gguf")]
    with pytest.raises(FatalError, match=r"Say which file.*m-Q8_0.gguf, m-Q4_K_M.gguf"):
        locate("org/m-GGUF:Q2_K", print)


def test_pull_fetches_a_revision_that_a_worker_then_finds_offline(stack, gpt2, monkeypatch):
    pull = stack.baton("pull", "distilbert/distilgpt2", revision="main")
    assert pull.wait() == 0
    assert pull.log.splitlines()[-1] == str(gpt2)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate("distilbert/distilgpt2", print, PullSettings(revision=gpt2.name)) == gpt2


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(tmp_path):
    folder, mark = write_tiny(tmp_path / "model"), tmp_path / "has run"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
    )
    [expected], config = run_jobs(load(folder), HELLO), json.loads((folder / "config.json").read_text())
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": code}))
    with pytest.raises(FatalError, match="--trust-remote-code"):
        load(folder)
    assert not mark.exists()
    assert run_jobs(load(folder, trust_remote_code=True), HELLO) == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_chat_template_is_read_as_it_was_saved_and_is_part_of_the_fingerprint(tiny, tmp_path, encoding):
    file = tmp_path / "chat.jinja"
    file.write_text("«{{ messages[0].content }}»\nAnswer:", encoding, newline="\r\n")
    model = load(tiny, chat_template=str(file))
    assert model.text.vocabulary.decode(prompt_of(model, HELLO)) == "«Hé»\nAnswer:"
    assert model.fingerprint == load(tiny, chat_template="«{{ messages[0].content }}»\nAnswer:").fingerprint
    assert model.fingerprint != load(tiny).fingerprint


@pytest.mark.parametrize(("template", "words"), [("no.jinja", "cannot be read"), ("\n{% if %}", "mistake in line 2")])
def test_a_bad_chat_template_is_refused_at_start(tiny, template, words):
    with pytest.raises(FatalError, match=words):
        load(tiny, chat_template=template)


def test_a_models_other_templates_are_fetched_but_not_its_other_formats(tiny, monkeypatch):
    wanted = ["config.json", "model.safetensors", "1_Pooling/config.json", "additional_chat_templates/tool_use.jinja"]
    others = ["onnx/config.json", "original/model.safetensors", "consolidated.safetensors", "README.md"]
    fetched = []

    def download(_, allow_patterns, ignore_patterns, **__):
        fetched.extend(
            filter_repo_objects(wanted + others, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        )
        return tiny

    monkeypatch.setattr(hub, "snapshot_download", download)
    locate("org/model", print)
    assert fetched == wanted


def test_a_pulled_model_starts_behind_a_proxy_that_refuses_the_hub(tiny, monkeypatch):
    def download(_, local_files_only=False, **__):
        if not local_files_only:
            raise httpx.ProxyError("403 Forbidden")
        return tiny

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert locate("org/model", print) == tiny


def test_a_download_reports_its_share_of_the_bytes_and_draws_no_bar(tiny, monkeypatch, capsys):
    def download(_, tqdm_class, allow_patterns, **__):
        if "*.safetensors" not in allow_patterns:
            return tiny
        for name, done in (("Downloading bytes", 10**6), ("Reconstructing (incomplete total...)", 10**7)):
            with tqdm_class(desc=name, total=4 * 10**7) as bar:
                bar.update(done)
                bar.update(done)  # Too soon after the last to be reported.
        return tiny

    monkeypatch.setattr(hub, "snapshot_download", download)
    reports = []
    locate("org/model", reports.append)
    assert [text for text in reports if text.startswith("downloading")] == ["downloading, 25% of 40 MB"]
    assert not capsys.readouterr().err
