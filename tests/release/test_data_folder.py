"""`baton up` opens the release's data folder and model files as they are."""

import json
import signal

from bench.harness.processes import BATON, wait_until
from bench.harness.stack import Gateway, flags
from tests.cli.node.support import chat, listed
from tests.client import http, outcome, post
from tests.shared.models.test_model_files import LUNA
from tests.team import bearer


def test_the_releases_data_folder_and_model_files_open_unchanged(release, stack, tiny):
    def ready(process):
        port, url = process.wait_for_log(r"(?s)ready at \S+:(\d+).*--redis-url (\S+)").groups()
        return Gateway(process, int(port)), url

    (folder := stack.folder / "models").mkdir()
    (folder / "luna.yaml").write_text(LUNA.replace("SOURCE", str(tiny)) + "aliases: [moon]\n")
    (folder / "luna-chat.tmpl").write_text("{{.Input}}\nASSISTANT:")
    (folder / "plain.yaml").write_text(f"source: {tiny}\n")
    files = {file: file.read_bytes() for file in folder.iterdir()}
    settings = {"models_dir": folder, "data_dir": stack.folder / "data", "auth": True, "port": 0, "redis_port": 0}
    settings |= {"dtype": "float32", "compile": False}

    old, url = ready(stack.run([*BATON, "up", *flags(settings)], {"PYTHONPATH": str(release.folder)}))
    key = bearer(release.baton(stack, "keys", "add", "ada", redis_url=url).wait_for_log(r"sk-\S+")[0])
    wait_until(lambda: http.get(f"{old.url}/v1/models", headers=key).is_success)
    body, names = chat(20, model="moon"), listed(old, key)
    expected = outcome(post(old, body, key).json())
    [model] = [one for one in http.get(f"{old.url}/v1/fleet", headers=key).json()["models"] if one["workers"]]
    old.process.signal(signal.SIGINT)
    assert old.process.wait() == 0

    new, url = ready(stack.baton("up", **settings))
    assert listed(new, key) == names == ["lunademo", "moon", "plain"]
    assert outcome(post(new, body, key).json()) == expected
    [now] = [one for one in http.get(f"{new.url}/v1/fleet", headers=key).json()["models"] if one["workers"]]
    assert now["workers"][0]["fingerprint"] == model["workers"][0]["fingerprint"]
    usage = stack.baton("usage", redis_url=url, json=True)
    assert usage.wait() == 0
    assert [(row["name"], row["requests"], row["completion_tokens"]) for row in json.loads(usage.log)] == [
        ("ada", 2, 40)
    ]
    assert {file: file.read_bytes() for file in folder.iterdir()} == files
