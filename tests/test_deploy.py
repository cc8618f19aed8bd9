"""The Kubernetes manifests fit their schemas, and Baton."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from cli.arguments import parse
from shared.redis.names import ModelKeys
from tests.model_files import read_models_dir

DEPLOY = Path(__file__).parents[1] / "deploy"
FILES = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
OBJECTS = [one for name in FILES for one in yaml.safe_load_all((DEPLOY / name).read_text())]


def of_kind(*kinds):
    return [one for one in OBJECTS if one["kind"] in kinds]


@pytest.mark.parametrize("manifest", of_kind("Service", "Deployment", "StatefulSet"))
def test_a_manifest_fits_kubernetes_schema(manifest):
    assert kubernetes_validate.validate(manifest, "1.32", strict=True)


def test_each_command_is_batons_and_has_time_to_drain():
    for deployment in of_kind("Deployment"):
        pod = deployment["spec"]["template"]["spec"]
        command, *words = pod["containers"][0]["args"]
        given = vars(parse(command, words))
        needed = float(given.get("drain_timeout") or given.get("shutdown_grace") or 0)
        assert pod.get("terminationGracePeriodSeconds", 30) > needed


def test_a_worker_keeps_to_the_cores_that_it_asks_for_and_to_one_commit_of_its_model():
    [container] = yaml.safe_load((DEPLOY / "worker.yaml").read_text())["spec"]["template"]["spec"]["containers"]
    assert f"--threads={container['resources']['requests']['cpu']}" in container["args"]
    for model in read_models_dir(DEPLOY / "models"):
        assert re.fullmatch("[0-9a-f]{40}", model.worker["revision"])


def test_composes_gpu_worker_insists_on_its_gpu_and_its_image_can_quantise():
    services = yaml.safe_load((DEPLOY.parent / "compose.yaml").read_text())["services"]
    assert services["gpu-worker"]["environment"] == services["worker"]["environment"] | {"BATON_DEVICE": "cuda"}
    assert "'.[worker,quantize]'" in (DEPLOY.parent / "Dockerfile").read_text()


def test_the_scaler_counts_the_stream_of_the_model_that_it_scales():
    [scaler], [model] = of_kind("ScaledObject"), read_models_dir(DEPLOY / "models")
    [target] = [
        one for one in OBJECTS if one["kind"] == "Deployment" and one["metadata"] == scaler["spec"]["scaleTargetRef"]
    ]
    assert target["spec"]["template"]["spec"]["containers"][0]["args"][:2] == ["worker", model.name]
    watched = scaler["spec"]["triggers"][0]["metadata"]
    assert (watched["stream"], "consumerGroup" in watched) == (ModelKeys(model.name).jobs, False)
