"""Downloads from the Hugging Face hub."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_url,
    list_repo_files,
    repo_info,
    snapshot_download,
)
from huggingface_hub import logging as hub_logging
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # It is exported lazily.
from huggingface_hub.utils.tqdm import tqdm

from shared.errors import FatalError, brief
from shared.media.speech import PIPER_VOICE
from shared.settings import PullSettings, WorkerSettings
from worker.engine.files import WEIGHT_PATTERNS, weight_files
from worker.engine.protocol import Report
from worker.loading.hub_progress import unless_stalled
from worker.loading.hub_refs import Refs
from worker.loading.projector import choose_projector, is_projector

logger = logging.getLogger(__name__)

# OWNER/NAME, OWNER/NAME:QUANTISATION, OWNER/NAME:VOICE, or OWNER/NAME/FILE for a .gguf or an .onnx
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(:(?P<tag>[\w.-]+)|/(?P<file>[\w./+-]+\.(gguf|onnx)))?")
SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")

PIPELINE_INDEX = "model_index.json"

_DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "speaker_embeddings/*.npy"]
_PIPELINE_WEIGHTS = (r"\.safetensors", r"\.fp16(-\d+-of-\d+)?\.safetensors")
_USUAL_QUANTISATION = "Q4_K_M"
# The seconds for which the hub may make no progress. A mirror can be silent for minutes while it fetches a file.
PATIENCE = 600.0
PATIENCE_WITH_CACHE = 10.0


class _Wanted(NamedTuple):
    repo: str
    tag: str | None
    file: str | None
    with_weights: bool
    with_code: bool
    with_projector: bool


def download(
    source: str, settings: PullSettings, report: Report, check: Callable[[Path], None], *, with_weights: bool
) -> Path:
    """A checkpoint's folder, or a GGUF file. `check` raises FatalError for one that is not whole."""
    if "HF_HUB_VERBOSITY" not in os.environ:
        hub_logging.set_verbosity_error()
    parts = HUB_ID.fullmatch(source)
    assert parts
    sees = settings.vision if isinstance(settings, WorkerSettings) else True
    wanted = _Wanted(parts["repo"], parts["tag"], parts["file"], with_weights, settings.trust_remote_code, sees)
    repo, revision = wanted.repo, settings.revision
    report("looking for the model")
    with _explained(repo, revision):
        refs = Refs(repo, revision, selection=repr(wanted[:-1]))  # A copy is whole without its projector.
        cached = _find_cached(wanted, refs, check)
    if cached and constants.HF_HUB_OFFLINE:
        return cached

    def fetch_newest(bar: type[tqdm]) -> Path:
        if cached and not refs.is_pinned:
            repo_info(repo, revision=revision)  # The download would fall back to the cache without saying so.
        try:
            path = _fetch(wanted, revision, tqdm_class=bar)
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if refs.is_pinned or not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
                raise
            path = _fetch(wanted, _commit_of_files(repo, revision), tqdm_class=bar)
        check(path)
        refs.remember(path)
        return path

    try:
        with _explained(repo, revision):
            return unless_stalled(fetch_newest, PATIENCE_WITH_CACHE if cached else PATIENCE, report)
    except FatalError as error:
        if not cached:
            raise
        cause = brief(error.__cause__ or error)
        logger.warning("Using %s from the cache, as it cannot be updated from the hub: %s.", cached, cause)
        return cached


def _commit_of_files(repo: str, revision: str | None) -> str | None:
    """A caching mirror may say that a branch is at one commit, and have only the files of another."""
    name = list_repo_files(repo, revision=revision)[0]
    return get_hf_file_metadata(hf_hub_url(repo, name, revision=revision)).commit_hash


def _find_cached(wanted: _Wanted, refs: Refs, check: Callable[[Path], None]) -> Path | None:
    for commit in refs.commits():
        with suppress(FatalError, OSError):
            try:
                path = _fetch(wanted, commit, local_files_only=True)
            except errors.IncompleteSnapshotError as error:
                # Another program may have fetched fewer files than we ask for, which shows once the hub lists them.
                if not refs.was_whole(commit):
                    continue
                path = Path(error.snapshot_path)
            check(path)
            refs.remember(path)
            return path
    return None


def _fetch(wanted: _Wanted, revision: str | None, **options: Any) -> Path:
    repo = wanted.repo

    def fetch(patterns: list[str], ignored: list[str]) -> Path:
        given: dict[str, Any] = options | {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ignored}
        try:
            return Path(snapshot_download(repo, **given))
        except httpx.ProxyError:  # On every other network failure, the hub's client falls back to its cache itself.
            with suppress(errors.LocalEntryNotFoundError):
                given["local_files_only"] = True
                return Path(snapshot_download(repo, **given))
            raise

    def names_in_repo() -> list[str]:
        return _cached_names(repo, revision) if options.get("local_files_only") else _file_names(repo, revision)

    if voice := _voice_file(wanted):
        return fetch([voice, f"{voice}.json"], []) / voice
    if not (wanted.tag or wanted.file):
        descriptions = _DESCRIPTIONS + ["*.py"] * wanted.with_code
        # A pipeline's repository often has the whole model again as one file, which must not be fetched.
        if (fetch([PIPELINE_INDEX], []) / PIPELINE_INDEX).is_file():
            return fetch(descriptions + _pipeline_weights(names_in_repo()), [])
        for weights in WEIGHT_PATTERNS:
            files = [weights, weights.replace("pytorch", "adapter"), f"*/{weights}"] if wanted.with_weights else []
            folder = fetch(descriptions + files, _other_formats(descriptions + files))
            if weight_files(folder) or not wanted.with_weights:
                return folder
    names = [name for name in names_in_repo() if name.endswith(".gguf")]
    if not (names or wanted.tag or wanted.file):
        return folder
    name = wanted.file or _choose_gguf(repo, names, wanted.tag)
    patterns = [SHARD_NUMBER.sub("-*.gguf", name)]
    if wanted.with_projector and (projector := choose_projector(PurePosixPath(name), map(PurePosixPath, names))):
        patterns.append(str(projector))
    return fetch(patterns, []) / name


def _voice_file(wanted: _Wanted) -> str | None:
    """Piper's voices are filed by language, speaker and quality."""
    if wanted.file and wanted.file.endswith(".onnx"):
        return wanted.file
    parts = PIPER_VOICE.fullmatch(wanted.tag or "")
    return (
        parts
        and "{language}/{language}_{country}/{speaker}/{quality}/".format(**parts.groupdict()) + f"{parts[0]}.onnx"
    )


def _pipeline_weights(names: list[str]) -> list[str]:
    """One copy of each part: in full precision, or else in float16."""
    parts: dict[str, list[str]] = {}
    for ending in _PIPELINE_WEIGHTS:
        found: dict[str, list[str]] = {}
        for name in names:
            if re.fullmatch(rf"[^/]+/[\w-]+{ending}", name):
                found.setdefault(name.partition("/")[0], []).append(name)
        parts = found | parts
    return [name for own in parts.values() for name in own]


def _other_formats(patterns: list[str]) -> list[str]:
    """Patterns not to download: other formats of the weights, mostly in subfolders. Numbered subfolders
    (sentence-transformers' modules) and chat templates are still wanted."""
    return ["consolidated*", *(f"[!0-9]*/{pattern}" for pattern in patterns if pattern != "*.jinja")]


def _file_names(repo: str, revision: str | None) -> list[str]:
    try:
        return list_repo_files(repo, revision=revision)
    except Exception:
        with suppress(errors.LocalEntryNotFoundError):  # Without the hub, what has been pulled will do.
            return _cached_names(repo, revision)
        raise


def _cached_names(repo: str, revision: str | None) -> list[str]:
    folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    return [str(file.relative_to(folder)) for file in folder.rglob("*")]


def _choose_gguf(repo: str, names: list[str], tag: str | None) -> str:
    models = [name for name in names if not is_projector(name) and not re.search(r"-(?!00001)\d{5}-of-\d{5}", name)]
    pattern = rf"(^|[-._/]){re.escape(tag or _USUAL_QUANTISATION)}(-00001-of-\d+)?\.gguf$"
    chosen = [name for name in models if re.search(pattern, name, re.IGNORECASE)] or ([] if tag else models)
    if len(chosen) != 1:
        raise FatalError(f"Say which file of {repo} to serve, as {repo}/FILE. It has: {', '.join(models) or 'none'}.")
    return chosen[0]


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except FatalError:
        raise
    except errors.GatedRepoError:
        raise FatalError(f"{repo} is gated: accept its terms on huggingface.co, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise FatalError(f"{repo} has no revision {revision or 'main'}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise FatalError(f"{repo} is not a folder, nor a model on the hub (a private one needs HF_TOKEN).") from None
    except Exception as error:
        cause = brief(error.__cause__ or error)
        raise FatalError(f"{repo} is not a folder, and could not be downloaded from the hub: {cause}.") from error
