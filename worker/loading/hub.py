"""Downloads from the Hugging Face hub."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, list_repo_files, logging, snapshot_download
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # It is exported lazily.
from huggingface_hub.utils.tqdm import tqdm

from shared.errors import FatalError, brief
from shared.settings import PullSettings
from worker.engine.files import WEIGHT_PATTERNS, weight_files
from worker.engine.protocol import Report

# OWNER/NAME, OWNER/NAME:QUANTISATION or OWNER/NAME/FILE.gguf
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(:(?P<tag>[\w.-]+)|/(?P<file>[\w./+-]+\.gguf))?")
SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")

_DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_REPORT_EVERY = 5.0
_USUAL_QUANTISATION = "Q4_K_M"


def download(source: str, settings: PullSettings, report: Report, *, with_weights: bool) -> Path:
    """A checkpoint's folder, or a GGUF file."""
    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    parts = HUB_ID.fullmatch(source)
    assert parts
    repo = parts["repo"]

    class Progress(tqdm):
        """A bar that draws nothing. Of the several that a download makes, the one for bytes written reports."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._counts_bytes, self._reported_at = options.get("desc", "").startswith("Reconstructing"), 0.0

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            is_due = time.monotonic() - self._reported_at > _REPORT_EVERY
            if is_due and self._counts_bytes and self.total and self.total > 2**24:
                self._reported_at = time.monotonic()
                report(f"downloading, {self.n / self.total:.0%} of {self.total / 1e6:.0f} MB")

    def fetch(patterns: list[str], ignored: list[str]) -> Path:
        options: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ignored, "tqdm_class": Progress}
        try:
            return Path(snapshot_download(repo, revision=settings.revision, **options))
        except httpx.ProxyError:  # On every other network failure, the hub's client falls back to its cache itself.
            with suppress(errors.LocalEntryNotFoundError):
                return Path(snapshot_download(repo, revision=settings.revision, local_files_only=True, **options))
            raise

    report("looking for the model")
    with _explained(repo, settings.revision):
        if not (parts["tag"] or parts["file"]):
            descriptions = _DESCRIPTIONS + ["*.py"] * settings.trust_remote_code
            for weights in WEIGHT_PATTERNS:
                wanted = [weights, weights.replace("pytorch", "adapter"), f"*/{weights}"] if with_weights else []
                folder = fetch(descriptions + wanted, _other_formats(descriptions + wanted))
                if weight_files(folder) or not with_weights:
                    return folder
        names = [name for name in _file_names(repo, settings.revision) if name.endswith(".gguf")]
        if not (names or parts["tag"] or parts["file"]):
            return folder
        name = parts["file"] or _choose_gguf(repo, names, parts["tag"])
        return fetch([SHARD_NUMBER.sub("-*.gguf", name)], []) / name


def _other_formats(patterns: list[str]) -> list[str]:
    """Patterns not to download: other formats of the weights, mostly in subfolders. Numbered subfolders
    (sentence-transformers' modules) and chat templates are still wanted."""
    return ["consolidated*", *(f"[!0-9]*/{pattern}" for pattern in patterns if pattern != "*.jinja")]


def _file_names(repo: str, revision: str | None) -> list[str]:
    try:
        return list_repo_files(repo, revision=revision)
    except Exception:
        with suppress(errors.LocalEntryNotFoundError):  # Without the hub, what has been pulled will do.
            folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
            return [str(file.relative_to(folder)) for file in folder.rglob("*")]
        raise


def _choose_gguf(repo: str, names: list[str], tag: str | None) -> str:
    models = [name for name in names if "mmproj" not in name and not re.search(r"-(?!00001)\d{5}-of-\d{5}", name)]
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
