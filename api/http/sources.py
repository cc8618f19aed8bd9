"""What a definition that arrives over HTTP may say. Even an admin's key must not be a way to run code on a node."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from api.http.body import refusal
from shared.errors import Code, FatalError, RequestError, first_problem
from shared.models.definitions import Definition
from shared.models.spec import ModelSpec, as_hub_id
from shared.models.states import HIDDEN
from shared.models.templates import names_a_file
from shared.settings import WorkerSettings

# A list of what is allowed, so that a setting which is added later is refused until someone has thought about it.
SAFE_SETTINGS = frozenset(
    "revision task chat_template trust_control_tokens truncate normalize_scores lora engine path vision "
    "max_image_pixels max_image_tiles device dtype quantize gpus num_gpus max_gpu_memory cpu_offloading threads "
    "max_batch max_model_len max_step_tokens kv_cache_tokens cpu_memory_utilization gpu_memory_utilization compile "
    "max_audio_seconds max_output_pixels simd speculate flush_interval worker_ttl hang_timeout drain_timeout".split()
)
_PART = r"\w[\w.+-]*"
_HUB_ID = re.compile(rf"(?P<repo>{_PART}/{_PART})(:[\w.-]+|(/{_PART})+\.(gguf|onnx))?", re.ASCII)
_REVISION = re.compile(rf"{_PART}(/{_PART})*", re.ASCII)
_LONGEST_SOURCE = 1024


def checked(spec: ModelSpec, before: Definition | None, allowed: list[str]) -> Definition:
    """What the operator wrote into `before` may stay, but only for the files that it was written for."""
    old = before.spec if before else ModelSpec(name=spec.name)
    worker = _settings(spec.worker, old.worker)
    if "lora" in worker and worker["lora"] != old.worker.get("lora"):
        adapters = (entry.partition("=") for entry in worker["lora"])
        worker["lora"] = [f"{name}={_allowed(path, allowed, 'worker.lora')}" for name, _, path in adapters]
    source = spec.source if before and spec.source == old.source else _allowed(spec.source, allowed, "source")
    has_other_files = source != old.source or any(
        worker.get(key) != old.worker.get(key) for key in ("revision", "lora")
    )
    if has_other_files and (unsafe := sorted(name for name in worker.keys() - SAFE_SETTINGS if worker[name])):
        message = f"This model has {unsafe[0]} set, so only `baton models set` can change which files it runs."
        raise RequestError(Code.FORBIDDEN, message, "source")
    is_untrusted = has_other_files or bool(before and before.is_untrusted)
    try:
        return Definition.of(spec.model_copy(update={"source": source, "worker": worker}), is_untrusted=is_untrusted)
    except FatalError as error:
        raise RequestError(Code.INVALID_REQUEST, str(error)) from None


def _settings(given: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    if given.get("engine_api_key") == HIDDEN and "engine_api_key" in old:
        given = given | {"engine_api_key": old["engine_api_key"]}
    changed = {name: value for name, value in given.items() if name not in old or old[name] != value}
    for name in sorted(changed.keys() - SAFE_SETTINGS):
        if name not in WorkerSettings.model_fields:
            raise refusal(f"worker.{name[:64]}", "`baton worker` has no such setting")
        raise RequestError(Code.FORBIDDEN, f"worker.{name}: It cannot be set over HTTP.", f"worker.{name}")
    try:
        values = WorkerSettings.only(changed).model_dump(mode="json", include=set(changed))
    except ValidationError as error:
        (field, *_), problem = first_problem(error)
        raise refusal(f"worker.{field}", problem[0].upper() + problem[1:]) from None
    if values.get("chat_template") and names_a_file(values["chat_template"]):
        message = "worker.chat_template: Over HTTP it must be the template itself, and not a file."
        raise RequestError(Code.FORBIDDEN, message, "worker.chat_template")
    if values.get("revision") is not None and not _REVISION.fullmatch(values["revision"]):
        raise refusal("worker.revision", "It must be a branch, a tag or a commit")
    if not all(gpu.isascii() and gpu.isdigit() for gpu in values.get("gpus", ())):
        raise refusal("worker.gpus", "Each must be a GPU's number")
    return given | values


def _allowed(source: str, allowed: list[str], field: str) -> str:
    """The hub id, or the path with its links resolved. The answer does not tell whether a path exists."""
    if not source or len(source) > _LONGEST_SOURCE or not source.isprintable():
        raise refusal(field, "It must be a hub id such as OWNER/NAME, or an absolute path")
    folders = [entry for entry in allowed if entry.startswith(("/", ".", "~"))]
    if source.startswith("/"):
        try:
            path = Path(source).resolve()
        except (OSError, RuntimeError):  # A loop of links.
            path = Path("/")
        if "," not in str(path) and any(path.is_relative_to(Path(one).expanduser().resolve()) for one in folders):
            return str(path)
    elif parts := _HUB_ID.fullmatch(hub_id := as_hub_id(source) or source):
        if any(fnmatchcase(parts["repo"].lower(), entry.lower()) for entry in allowed if entry not in folders):
            return hub_id
    elif not re.match(r"[.~]|\w+://|.*\.\.", source):
        raise refusal(field, "It must be a hub id such as OWNER/NAME, or an absolute path")
    message = f"{field}: {source[:200]!r} is not among the hub models and folders that --model-sources allows."
    raise RequestError(Code.FORBIDDEN, message, field)
