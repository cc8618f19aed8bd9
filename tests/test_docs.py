"""The manual says what the product does."""

import base64
import json
import re
import shutil
import struct
from pathlib import Path

from safetensors.torch import load_file, save_file

from api.http.errors import STATUS
from bench.harness.processes import wait_until
from bench.harness.release import Release
from bench.harness.workers import Quirks
from cli.reference import settings_page
from shared.errors import Code
from tests.client import Stream, http, outcome, post, story

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_settings_page_is_current():
    assert page("settings.md") == settings_page()


def test_every_error_code_is_documented_with_its_status():
    for code in Code:
        assert re.search(rf"^\| [^|]*{STATUS[code]}[^|]* \| [^|]*`{code}`", page("api.md"), re.MULTILINE), code


def test_every_link_between_pages_leads_somewhere():
    for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
            linked = file.parent / (target or file.name)
            headings = re.findall(r"^#+ (.*)", linked.read_text(errors="replace"), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]


def test_the_redis_cli_commands_work_and_every_key_and_field_is_documented(stack, tiny):
    redis = stack.redis()
    stack.worker(tiny, Quirks(0.02), max_batch=1, worker_ttl=10)
    gateway, chat = stack.gateway(), story(None, 1500, messages=[{"role": "user", "content": "Hello"}])
    running = Stream(gateway, chat, {"Idempotency-Key": "k"}).started()
    Stream(gateway, story())
    manual, client = page("redis.md"), redis.program.with_name("redis-cli")
    commands = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1]
    script = f'set -e; redis-cli() {{ {client} -e -p {redis.port} "$@"; }}\n{commands}'

    shell = stack.run(["bash", "-c", script], {"M": "tiny"})
    shell.wait_for_log("pmessage")
    for shown in ("context_length", "pending", running.job_id, "lease", '"accepted"', "kv_pages"):
        assert shown in shell.log

    for key in (re.sub(r"\d{4}-\d\d-\d\d$", "DAY", key) for key in redis.client.keys("*")):
        documented = re.sub(r"(job|log|counted|worker):.*", r"\1:ID", key).replace("tiny", "M")
        assert f"`{documented}`" in manual
    for field in redis.client.hkeys(f"baton:{{tiny}}:job:{running.job_id}") + redis.client.hkeys("baton:{tiny}:card"):
        assert f"`{field}`" in manual


def test_the_manuals_examples_each_take_the_files_and_the_lines_that_it_shows(stack, tiny):
    gateway = assert_a_dialect_an_engine_and_a_family_work(page("contributing.md"), stack, tiny)

    def pack(text, headers=None, **fields):
        return http.post(f"{gateway.url}/pack", data={"model": "echo"} | fields, files={"file": text}, headers=headers)

    text = "Once upon a time. " * 70_000  # More than one part of a blob.
    ids = http.post(f"{gateway.url}/tokenize", json={"model": "echo", "prompt": text}).json()["tokens"]
    assert pack(text.encode(), width=8).content == struct.pack(f"<{len(ids)}Q", *ids)
    assert pack(b"a", width=3).json()["error"]["param"] == "width"
    assert pack(b"a", width="wide").json()["error"]["param"] == "width"
    assert pack(b"a", stream="true").json()["error"]["param"] == "stream"
    assert pack(b"a", width=[4, 8]).json()["error"]["message"] == "width: It is given more than once."
    assert pack(b"a", stream="false").is_success
    assert pack(b"a", model="tiny").status_code == 400  # Its worker does not have the file.
    later = gateway.url + pack(b"Once", {"prefer": "respond-async", "idempotency-key": "k"}).json()["url"]
    assert base64.b64decode(wait_until(lambda: http.get(later).json()["result"])) == pack(b"Once").content
    assert pack(b"Twice", {"idempotency-key": "k"}).status_code == 422


def assert_a_dialect_an_engine_and_a_family_work(manual, stack, tiny):
    source, model = stack.folder / "source", Path(shutil.copytree(tiny, stack.folder / "alpaca"))
    for package in ("api", "cli", "shared", "worker"):
        shutil.copytree(ROOT / package, source / package)
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", manual, re.DOTALL):
        (file := source / name).write_text(code)
        listing = file.with_name("__init__.py")
        listing.write_text(listing.read_text().replace("_MODULES = [", f'_MODULES = ["{file.stem}", '))
    weights, config = model / "model.safetensors", model / "config.json"
    save_file({re.sub("^model", "body", name): one for name, one in load_file(tiny / weights.name).items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "alpaca"}))

    stack.redis()
    extended = Release(source)
    workers = [
        extended.baton(stack, "worker", *words, forked=True, dtype="float32")
        for words in ([str(tiny), "--name=echo", "--engine=echo"], [str(model)])
    ]
    stack.worker(tiny)
    gateway = extended.gateway(stack)
    for worker in workers:
        worker.wait_for_log("Serving")
    asked = http.post(f"{gateway.url}/ask", json={"model": "echo", "question": "abc"})
    assert asked.json() == {"answer": "abcabcab"}
    assert outcome(post(gateway, story(model="alpaca")).json()) == outcome(post(gateway, story()).json())
    assert "/ask" in http.get(f"{gateway.url}/openapi.json").json()["paths"]
    return gateway
