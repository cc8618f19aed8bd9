"""Model files, and the Go templates of LocalAI's."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench.harness.processes import wait_until
from shared.errors import FatalError
from shared.jobs import Sampling, Tool
from shared.models.files import read_model_file
from shared.models.localai.go_template import GoTemplate, Struct, TemplateError
from shared.settings import WorkerSettings
from tests.api.dialects.samples import user
from tests.client import http, post
from tests.model_files import read_models_dir
from tests.worker.support import admitted, job_of, prompt_of, run_jobs
from worker.loading.load import load_model

LUNA = """\
# Café
name: lunademo
backend: llama-cpp
context_size: 1024
f16: true
parameters:
  model: SOURCE
  top_p: 0.7
  top_k: 80
  temperature: 0.2
roles:
  user: 'USER: '
  assistant: 'ASSISTANT: '
  system: 'SYSTEM: '
stopwords:
- «
template:
  chat: luna-chat
  completion: |
    Complete: {{.Input}}
"""
DATA = Struct(
    Input="a <b>", Count=2, Items=[Struct(name="x", map={"z": 1, "a": [True]}), Struct(name="y", map={})], Empty=""
)


@pytest.fixture
def folder(tmp_path, tiny):
    (tmp_path / "luna.yaml").write_text(LUNA.replace("SOURCE", str(tiny)))
    (tmp_path / "luna-chat.tmpl").write_text("{{.Input}}\nASSISTANT:")
    return tmp_path


def loaded(folder, more=""):
    (folder / "luna.yaml").write_text((folder / "luna.yaml").read_text() + more)
    [file] = read_models_dir(folder)
    return load_model(file.source, WorkerSettings(**file.worker, dtype="float32", threads=1), lambda _: None, file)


def text_of(model, **fields):
    return model.text.vocabulary.decode(prompt_of(model, job_of(**fields)))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{.Input}}|{{ $.Count }}|{{/* no }} */}}|{{ `}}` }}", "a <b>|2||}}"),
        ("a \n{{- .Count -}} \n b {{-3}}", "a2b -3"),
        ("{{if eq .Count 1}}one{{else if eq .Count 3 2}}two{{else}}many{{end}}", "two"),
        ("{{if and .Input (not .Empty)}}yes{{end}}{{if or .Empty (gt .Count 5)}}no{{end}}", "yes"),
        ("{{if and .Empty (index .Items 9)}}x{{end}}{{or .Count (index .Items 9)}}", "2"),
        ("{{range .Items}}{{.Name}};{{else}}none{{end}}{{range .Empty}}x{{else}}none{{end}}", "x;y;none"),
        ("{{range $i, $e := .Items}}{{if $i}}, {{end}}{{$e.Name}}{{$.Count}}{{end}}", "x2, y2"),
        ("{{range $k, $v := (index .Items 0).Map}}{{$k}}={{$v}} {{end}}", "a=[true] z=1 "),
        (
            "{{toJson .Items}} {{.Input | toJson}}",
            r'[{"name":"x","map":{"a":[true],"z":1}},{"name":"y","map":{}}] "a \u003cb\u003e"',
        ),
        ('{{$n := 0}}{{range .Items}}{{$n = add $n 2}}{{end}}{{printf "%d%% %q" $n "é"}}', '4% "é"'),
        ('{{with .Empty}}x{{else}}{{.Empty | default "d" | upper}}{{end}}{{with .Input}}{{len .}}{{end}}', "D5"),
    ],
)
def test_go_templates_render_as_go_documents(source, expected):
    assert GoTemplate(source, frozenset(DATA)).render(DATA) == expected


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('\n\n{{define "x"}}{{end}}', "line 3 .* no define"),
        ("{{.Input | b64enc}}", "no b64enc"),
        ("{{range .Items}}{{break}}{{end}}", "no break"),
        ("{{.Inptu}}", "no field .Inptu"),
        ("{{if .Input}}", "has no {{end}}"),
        ("{{end}}", "closes nothing"),
        ("a\n{{.Input", "line 2 .* not closed"),
        ("{{$x}}", r"\$x has not been set"),
        ("{{" + "(" * 5000 + "}}", "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_construct_that_we_lack_is_named(source, words):
    with pytest.raises(TemplateError, match=words):
        GoTemplate(source, frozenset(DATA))


def test_localais_file_gives_prompts_context_and_defaults_that_a_request_beats(folder):
    model, chat = loaded(folder), [{"role": "system", "content": "S"}, *user("Hi")]
    assert model.engine.info.context_length == 1024
    assert text_of(model, messages=chat) == "SYSTEM: S\nUSER: Hi\nASSISTANT:"
    assert (text_of(model, prompts=["Hi"]), text_of(model, prompts=["Hi"], is_rendered=True)) == (
        "Complete: Hi\n",
        "Hi",
    )

    def reply(**sampling):
        return run_jobs(model, job_of(messages=chat, max_tokens=30, sampling=Sampling(**sampling)))[0].ids

    assert reply() == reply(temperature=0.2, top_p=0.7, top_k=80) != reply(temperature=2)
    bytes_of_the_stop_word = dict.fromkeys(model.text.vocabulary.encode("«", add_special_tokens=False), 100.0)
    stopped = job_of(
        messages=chat, max_tokens=99, sampling=Sampling(temperature=2, top_p=1, logit_bias=bytes_of_the_stop_word)
    )
    assert run_jobs(model, stopped)[0].stop == "«"


def test_message_and_function_templates_get_localais_fields(folder):
    more = """\
  chat_message: '[{{.RoleName}}{{if .LastMessage}}!{{end}}]{{.Content}}{{with .FunctionCall}}{{toJson .}}{{end}}'
  function: '{{.SystemPrompt}} <tool_call> {{range .Functions}}{{.Name}}: {{toJson .Parameters}}{{end}} {{.Input}}'
system_prompt: Rules
"""
    called = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [
        *user("Hi"),
        {"role": "assistant", "content": "", "tool_calls": [called]},
        {"role": "tool", "content": "Done"},
    ]
    calls = json.dumps([{"index": 0} | called], separators=(",", ":"))
    expected = f'Rules <tool_call> f: {{"type":"object"}} [user]Hi\n[assistant]{calls}\n[tool!]Done'
    assert text_of(loaded(folder, more), messages=chat, tools=[Tool("f", "", {"type": "object"})]) == expected


def test_a_files_seed_limit_and_tidying_apply_and_change_the_fingerprint(folder):
    plain = loaded(folder)
    (folder / "luna.yaml").write_text(
        (folder / "luna.yaml").read_text().replace("top_k: 80", "max_tokens: 20\n  seed: 7")
    )
    model = loaded(folder, "cutstrings: ['a+']\n")
    assert model.fingerprint != plain.fingerprint

    def reply(**fields):
        letters = Sampling(temperature=2, top_p=1, logit_bias={64: 100, 65: 100})
        return run_jobs(model, job_of(prompts=["x"], max_tokens=None, usual_max_tokens=16, sampling=letters, **fields))[
            0
        ]

    assert (len(reply().ids), set(reply().text), set(reply(is_streamed=True).text)) == (20, {"b"}, {"a", "b"})
    assert reply(seed=1).ids == reply(seed=7, is_seeded=True).ids != reply(seed=1, is_seeded=True).ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them_read_the_same(folder, encoding):
    [expected], text = read_models_dir(folder), (folder / "luna.yaml").read_text()
    (folder / "luna.yaml").unlink()
    listed = "".join(
        f"{'- ' if number == 1 else '  '}{line}" for number, line in enumerate(text.splitlines(keepends=True))
    )
    for content in (text, listed, f"---\n{text}---\n"):
        (folder / "luna.YML").write_text(content, encoding, newline="\r\n")
        (folder / "luna-chat.tmpl").write_text("{{.Input}}\nASSISTANT:", encoding, newline="\r\n")
        assert [file.model_dump() for file in read_models_dir(folder)] == [expected.model_dump()]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("top_p: 0.7", "top_p: 7", "line 8, parameters.top_p: input should be less than or equal to 1"),
        ("temperature", "temprature", "line 10, parameters.temprature: .* did you mean temperature"),
        ("context_size: 1024", "context_size: big", "line 4, context_size: input should be a valid integer"),
        ("name: lunademo", "name: a b", "line 2, name: a name must be up to 200 ASCII letters"),
        ("- «", "- [a]", r"line 16, stopwords\[0\]"),
        ("luna-chat", "lost", "line 18, template.chat: .* no file .*lost.tmpl"),
        ("{{.Input}}", "{{.Input | nope}}", "line 19, template.completion: in line 1 .* no nope"),
        ("f16: true", "worker:\n  max-batch: 0", "line 6, worker.max_batch: input should be greater"),
        ("f16: true", "worker:\n  speed: 11", "line 6, worker.speed: .* no such setting"),
        ("f16: true", "\tf16: true", "line 5: it is not YAML"),
        ("f16: true", "f16: " + "[" * 5000, "line 5: it is nested over 32"),
        ("f16: true", "f16: !!python/object:os.system []", "line 5: it is not YAML"),
        ("f16: true", "context_size: 7", "line 5, context_size: it is given twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_file_line_and_key(folder, old, new, words):
    (folder / "luna.yaml").write_text((folder / "luna.yaml").read_text().replace(old, new))
    with pytest.raises(FatalError, match=f"luna.yaml, {words}"):
        read_models_dir(folder)


def test_localais_sources_are_found_and_what_does_not_apply_is_noted(tmp_path, caplog):
    (file := tmp_path / "all.yaml").write_text(
        "- {name: a, parameters: {model: 'huggingface://o/r/f.gguf'}, gpu_layers: 9, mirostat: 2}\n"
        "- {name: b, parameters: {model: f.gguf}, download_files: [{filename: f.gguf, uri: 'hf://o/s/f.gguf'}]}\n"
        "- {name: c, backend: sentencetransformers, embeddings: true, parameters: {model: all-MiniLM-L6-v2}}\n"
        "- {name: d, backend: whisper, parameters: {model: base.bin}}\n"
        "- {name: e, backend: silero-vad}\n"
    )
    first, *others = read_model_file(file)
    assert [one.source for one in (first, *others)] == [
        "o/r/f.gguf",
        "o/s/f.gguf",
        "sentence-transformers/all-MiniLM-L6-v2",
    ]
    assert first.worker["llama_arguments"] == "--n-gpu-layers 9"
    ignored, unreadable = first.notes
    assert ignored == f"{file}, line 1, mirostat: Baton has no such key, and ignores it."
    assert "line 4, parameters.model: base.bin is in whisper.cpp's format" in unreadable
    assert "line 5, backend: Baton does not serve silero-vad" in caplog.text


def test_localais_gpu_layers_do_not_send_an_embedding_model_to_llama_cpp(tmp_path):
    (file := tmp_path / "a.yaml").write_text("parameters: {model: 'hf://o/r/f.gguf'}\nembeddings: true\ngpu_layers: 9")
    [spec] = read_model_file(file)
    assert "llama_arguments" not in spec.worker


def test_localais_mmproj_is_passed_to_llama_cpp_if_it_is_there(tmp_path):
    (file := tmp_path / "a.yaml").write_text("parameters: {model: 'hf://o/r/f.gguf'}\nmmproj: eyes.gguf")
    [missing] = read_model_file(file)
    assert "llama_arguments" not in missing.worker
    assert "line 2, mmproj: there is no such file" in missing.notes[0]
    (tmp_path / "eyes.gguf").touch()
    [found] = read_model_file(file)
    assert (found.worker["llama_arguments"], found.notes) == (f"--mmproj {tmp_path}/eyes.gguf", [])


def test_what_is_under_worker_adds_to_the_rest_of_the_file(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "source: a.gguf\nnotes: Ours\nlora_adapters: [b.gguf]\n"
        "worker: {gpus: 0, lora: null, llama_arguments: --mlock, chat_template: t.jinja}"
    )
    settings = WorkerSettings(**read_model_file(file)[0].worker)
    assert (settings.gpus, settings.chat_template) == (["0"], str(tmp_path / "t.jinja"))
    assert settings.llama_arguments == f"--lora {tmp_path}/b.gguf --mlock"


def test_a_files_system_prompt_and_stop_words_hold_when_a_strict_tool_is_offered(tmp_path, tiny):
    (tmp_path / "luna.yaml").write_text(f"source: {tiny}\nsystem_prompt: Be a pirate.\nstopwords: [aa]")
    model, only_a = loaded(tmp_path), Sampling(temperature=0, logit_bias={64: 100})
    job = job_of(messages=user("Hi"), tools=[Tool("wait", "", {}, strict=True)], ignore_eos=False, sampling=only_a)
    assert "Be a pirate." in model.text.vocabulary.decode(prompt_of(model, job))
    assert run_jobs(model, job)[0].stop == "aa"


def test_a_request_for_a_declared_model_or_its_alias_waits_for_the_first_worker(stack, folder, tiny):
    (folder / "luna.yaml").write_text((folder / "luna.yaml").read_text() + "aliases: [gpt-4]\nworker: {max_batch: 3}\n")
    stack.redis()
    stack.worker(tiny)
    gateway = stack.gateway(models_dir=folder)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, gateway, {"model": "gpt-4", "messages": user("Hi"), "max_tokens": 2})
        wait_until(lambda: stack.status("lunademo").waiting)
        worker = stack.baton("worker", "lunademo", models_dir=folder, redis_url=stack.redis_url)
        assert reply.result().json()["model"] == "gpt-4"
    assert stack.status_of(worker, "lunademo").capacity == 3


def test_up_serves_a_folder_without_the_models_that_cannot_start(stack, folder):
    (folder / "old.bin").write_bytes(b"tjgg\x03\0\0\0")
    (folder / "old.yml").write_text("parameters: {model: old.bin}")
    up = stack.baton("up", models_dir=folder, port=0, redis_port=0, data_dir=folder / "data")
    url = up.wait_for_log(r"ready at (\S+)")[1]
    replies = [http.post(f"{url}/completions", json={"model": name, "prompt": "a"}) for name in ("lunademo", "old")]
    assert (replies[0].status_code, replies[1].status_code, "old GGML" in replies[1].text) == (200, 503, True)
    assert "convert_llama_ggml_to_gguf.py" in up.log


def test_a_file_in_batons_own_schema_sets_the_system_prompt_the_defaults_and_the_worker(tmp_path, tiny):
    manual = (Path(__file__).parents[3] / "docs" / "model-files.md").read_text()
    example = re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "own.yaml").write_text(re.sub("source: .*", f"source: {tiny}", example).replace("4096", "300"))
    [spec] = read_models_dir(tmp_path)
    model = load_model(spec.source, WorkerSettings(**spec.worker, dtype="float32", threads=1), lambda _: None, spec)
    assert (spec.name, model.aliases, model.engine.info.context_length) == ("helper", ("gpt-4o-mini",), 300)
    assert "Answer in one sentence." in text_of(model, messages=user("Hi"))
    [choice] = admitted(job_of(prompts=["a"], sampling=Sampling(), max_tokens=None), model).choices
    assert (choice.request().sampling.temperature, choice.limit) == (0.3, 200)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("baton: 2\nsource: a/b", r"line 1.*baton"),
        ("baton: 1\nsource: a/b\nstopwords: [a]", r"line 3.*stopwords.*no such key"),
        ("baton: 1\nsource: a/b\ndefaults:\n  temprature: 1", r"line 4.*temprature"),
        ("baton: 1\nsource: a/b\ndefaults:\n  top_p: 2", r"line 4.*top_p"),
        ("baton: 1", "source: it is missing"),
    ],
)
def test_a_mistake_in_batons_own_schema_is_named_with_its_line(tmp_path, text, cause):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(FatalError, match=cause):
        read_models_dir(tmp_path)


@pytest.mark.parametrize("name", ["name:", 'name: ""'])
@pytest.mark.parametrize("rest", ["baton: 1\nsource: a/b\nworker:\n  max_batch:\n", "parameters:\n  model: a/b\n"])
def test_an_empty_name_is_the_files(tmp_path, name, rest):
    (file := tmp_path / "luna.yaml").write_text(f"{name}\n{rest}")
    assert [spec.name for spec in read_model_file(file)] == ["luna"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("baton: 1\nsource:\xa0a/b\n", "line 2: it has U.00A0 .no-break space"),
        ("name\xa0: a\nsource: a/b\n", "line 1: it has U.00A0"),
        ("parameters:\n\xa0\xa0model: a/b\n", "line 2: it has U.00A0"),
        ("source: a/b\nstopwords:\n-\u3000a\n", "line 3: it has U.3000 .ideographic space"),
        (
            "name: a\nconfig_file: |\n  backend: llama-cpp\n",
            "line 2, config_file: this is an entry of LocalAI's gallery",
        ),
        ("- name: a\n  url: github:a/b/c.yaml\n  overrides: {}\n", "an entry of LocalAI's gallery"),
    ],
)
def test_a_pasted_file_gets_a_message_that_names_the_cause(tmp_path, text, cause):
    (file := tmp_path / "luna.yaml").write_text(text)
    with pytest.raises(FatalError, match=cause):
        read_model_file(file)


def test_a_no_break_space_in_a_prompt_is_kept(tmp_path):
    (file := tmp_path / "luna.yaml").write_text(
        "baton: 1\nsource: a/b\nsystem_prompt: |\n  Note\xa0: a\n  Rule:\xa0b\n"
    )
    assert read_model_file(file)[0].system_prompt == "Note\xa0: a\nRule:\xa0b\n"


def test_a_setting_is_taken_as_meant(monkeypatch):
    given = {"LOG_LEVEL": "INFO", "DTYPE": "BF16", "DEVICE": "CPU ", "QUANTIZE": "Int8", "NAME": "Half"}
    for name, value in given.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    taken = WorkerSettings(log_format="JSON", truncate="True ").model_dump()
    meant = {"log_level": "info", "dtype": "bfloat16", "device": "cpu", "quantize": "int8", "name": "Half"}
    assert {name: taken[name] for name in meant} == meant
    assert (taken["log_format"], taken["truncate"]) == ("json", True)
