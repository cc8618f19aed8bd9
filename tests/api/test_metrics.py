"""Batches apart from live traffic, the use by key, and the dashboard and alerts that read them."""

import json
import re
from collections import defaultdict

import yaml
from prometheus_client.parser import text_string_to_metric_families

from bench.harness.processes import wait_until
from shared.errors import Code
from tests.api.batches.test_batches import line, submit, wait_for
from tests.client import http, post, story
from tests.team import bearer
from tests.test_deploy import DEPLOY

SELECTOR = re.compile(r"(baton_\w+)(?:\{(.*?)\})?")
ACROSS_GATEWAYS = re.compile(r"max by \(([^)]*)\)\s+\((?:rate\(|increase\()?$")


def samples_of(gateway, key="none"):
    families = text_string_to_metric_families(http.get(f"{gateway.url}/metrics", headers=bearer(key)).text)
    return [sample for family in families for sample in family.samples]


def by(label, name, samples):
    return {sample.labels[label]: sample.value for sample in samples if sample.name == f"baton_{name}"}


def test_a_batch_is_counted_apart_and_the_older_series_still_count_everything(team):
    team.slow_worker(max_batch=1, worker_ttl=10), team.batch_worker()
    client = team.client(gateway := team.stack.gateway())
    post(gateway, story(tokens=5))
    batch = submit(client, [line(number, 30) for number in range(3)])

    def jobs():
        samples = samples_of(gateway)
        return [by("traffic", f"traffic_jobs_{state}", samples) for state in ("running", "waiting")]

    wait_until(lambda: jobs() in [[{"live": 0, "batch": 1}, {"live": 0, "batch": waiting}] for waiting in (1, 2)])
    wait_for(client, batch)
    samples = samples_of(gateway)
    assert by("traffic", "traffic_completion_tokens_total", samples) == {"live": 5, "batch": 90}
    for name in ("first_token_seconds_count", "wait_seconds_count"):
        assert by("traffic", f"traffic_{name}", samples) == {"live": 1, "batch": 3}
    completed = [sample for sample in samples if sample.labels.get("outcome") == "completed"]
    assert by("traffic", "traffic_jobs_ended_total", completed) == {"live": 1, "batch": 3}
    for name in ("prompt_tokens_total", "completion_tokens_total", "between_tokens_seconds_count"):
        assert by("model", name, samples) == {"tiny": sum(by("traffic", f"traffic_{name}", samples).values())}


def test_only_an_admin_of_the_whole_fleet_is_shown_the_use_by_key(team):
    team.worker()
    gateway = team.stack.gateway(auth=True)
    ann, admin = team.key("ann", gateway), team.key("root", gateway, admin=True)
    partial = team.key("partial", gateway, admin=True, models="tiny")
    post(gateway, story(tokens=5), bearer(ann)), post(gateway, story(tokens=2), bearer(admin))
    [(digest, stored)] = [one for one in team.redis.client.hgetall("baton:keys").items() if '"ann"' in one[1]]
    name = 'a"}\nbaton_forged{b="\\'
    team.redis.client.hset("baton:keys", digest, json.dumps(json.loads(stored) | {"name": name}))
    assert by("key_name", "key_completion_tokens_total", samples_of(gateway, admin)) == {name: 5, "root": 2}
    for key in (ann, partial):
        names = {sample.name for sample in samples_of(gateway, key)}
        assert ("baton_workers" in names, [name for name in names if "key" in name]) == (True, [])


def queries():
    """Each with the text that takes labels from its result."""
    for group in yaml.safe_load((DEPLOY / "monitoring" / "alerts.yaml").read_text())["groups"]:
        yield from ((rule["expr"], " ".join(rule["annotations"].values())) for rule in group["rules"])
    for panel in json.loads((DEPLOY / "monitoring" / "dashboard.json").read_text())["panels"]:
        yield from ((target["expr"], target["legendFormat"]) for target in panel.get("targets", ()))


def test_the_dashboard_and_the_alerts_read_only_what_is_served_and_never_add_up_gateways(team):
    team.worker()
    post(gateway := team.stack.gateway(), story(tokens=2))
    served = defaultdict(lambda: defaultdict(set))
    for sample in samples_of(gateway):
        for label, value in sample.labels.items():
            served[sample.name][label] |= {value, *(Code if label == "outcome" else ())}
    checked = set()
    for query, text in queries():
        for selector in SELECTOR.finditer(query):
            assert selector[1] in served, query
            labels = served[selector[1]]
            for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', selector[2] or ""):
                assert label in labels, query
                assert values == "$model" or set(values.split("|")) <= labels[label], query
            grouping = ACROSS_GATEWAYS.search(query[: selector.start()])
            assert grouping, query
            shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text)
            assert set(shown) <= set(grouping[1].split(", ")) <= labels.keys(), query
            checked.add(selector[1])
    assert {"baton_workers", "baton_key_requests_total", "baton_traffic_first_token_seconds_bucket"} <= checked


def test_the_manual_names_every_metric(team):
    manual = (DEPLOY.parent / "docs" / "monitoring.md").read_text()
    names = re.findall(r"# TYPE baton_(?:traffic_)?(\w+)", http.get(f"{team.stack.gateway().url}/metrics").text)
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"`(traffic_)?{name}`", manual)] == []
