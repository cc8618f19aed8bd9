"""The manual says what the product does."""

import re
from pathlib import Path

from api.errors import STATUS
from bench.harness.workers import Quirks
from cli.reference import settings_page
from shared.errors import Code
from tests.client import Stream, story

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
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", file.read_text()):
            headings = re.findall(r"^#+ (.*)", (file.parent / target).read_text(errors="replace"), re.MULTILINE)
            assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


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

    for key in redis.client.keys("*"):
        assert f"`{re.sub(r'(job|log|worker):.*', lambda kind: kind[1] + ':ID', key).replace('tiny', 'M')}`" in manual
    for field in redis.client.hkeys(f"baton:{{tiny}}:job:{running.job_id}") + redis.client.hkeys("baton:{tiny}:card"):
        assert f"`{field}`" in manual
