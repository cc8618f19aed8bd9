"""Finds a model's files, on disk or on the hub, and fingerprints them."""

import hashlib
import re
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm import tqdm

from shared.errors import FatalError, brief
from worker.model import Report

_DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ["*.safetensors", "pytorch_model*.bin"]  # In order of preference.
_FINGERPRINTED = ["*config.json", "*token*", "chat_template.*", "vocab.*", "merges.txt"]


def locate(source: str, report: Report) -> Path:
    """The folder of a checkpoint, downloaded first if `source` is a hub id."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise FatalError(f"{source} is a file; give the folder that holds config.json and the weights.")
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise FatalError(f"There is no folder {source}.")
        folder = _download(source, report)
    if not (folder / "config.json").exists():
        raise FatalError(f"{source} has no config.json, so it is not a transformers checkpoint.")
    if not _weight_files(folder):
        raise FatalError(f"{source} has no weights: neither *.safetensors nor pytorch_model*.bin.")
    return folder


def fingerprint(folder: Path, variant: str) -> str:
    """Covers weights, tokeniser, template and defaults, wherever the files lie."""
    files = {*_weight_files(folder), *(file for pattern in _FINGERPRINTED for file in folder.glob(pattern))}
    digests = [(file.name, _digest(file)) for file in sorted(files) if file.is_file()]
    return hashlib.sha256(repr((digests, variant)).encode()).hexdigest()[:16]


def _weight_files(folder: Path) -> list[Path]:
    found = (
        [file for file in folder.glob(pattern) if not file.name.startswith("consolidated")] for pattern in _WEIGHTS
    )
    return next(filter(None, found), [])


def _digest(file: Path) -> str:
    # The hub's cache names a large file by its SHA-256, which saves reading it.
    if re.fullmatch(r"[0-9a-f]{64}", name := file.resolve().name):
        return name
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _download(repo: str, report: Report) -> Path:
    class Progress(tqdm):  # type: ignore[type-arg]
        def display(self, *_: Any, **__: Any) -> None:
            if self.desc.startswith("Reconstructing") and self.total and self.total > 2**24:
                report(f"downloading, {int(self.n / self.total * 20) * 5}% of {self.total / 1e6:.0f} MB")

        def close(self) -> None:
            self.disable = True

    report("looking for the model")
    try:
        for weights in _WEIGHTS:
            folder = Path(
                snapshot_download(
                    repo,
                    allow_patterns=[*_DESCRIPTIONS, weights],
                    ignore_patterns=["*/*", "consolidated*"],
                    tqdm_class=Progress,  # type: ignore[arg-type]
                )
            )
            if _weight_files(folder):
                break
    except errors.GatedRepoError:
        raise FatalError(f"{repo} is gated: accept its terms on huggingface.co, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise FatalError(f"{repo} is not a folder, nor a model on the hub (a private one needs HF_TOKEN).") from None
    except Exception as error:
        cause = brief(error.__cause__ or error)
        raise FatalError(f"{repo} is not a folder, and could not be downloaded from the hub: {cause}.") from error
    return folder
