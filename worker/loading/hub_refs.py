"""Which cached commits may stand for a revision."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name


class Refs:
    """The hub's client points a branch at a new commit before it downloads any of it. So a ref of our own, beside the
    client's, names the last commit that was seen to be whole."""

    def __init__(self, repo: str, revision: str | None, selection: str) -> None:
        """`selection` says which of its files are wanted. A commit that is whole for one need not be for another."""
        cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        self._folder = cache / repo_folder_name(repo_id=repo, repo_type="model")
        self._revision = revision or "main"
        digest = hashlib.sha256(selection.encode()).hexdigest()[:12]
        self._ours = self._folder / "refs" / "baton-whole" / digest / self._revision
        self.is_pinned = bool(re.fullmatch("[0-9a-f]{40}", self._revision))

    def commits(self) -> list[str]:
        """Newest first."""
        named = (
            [self._revision] if self.is_pinned else [_read(self._folder / "refs" / self._revision), _read(self._ours)]
        )
        return [commit for commit in dict.fromkeys(named) if commit and (self._folder / "snapshots" / commit).is_dir()]

    def was_whole(self, commit: str) -> bool:
        return commit == _read(self._ours)

    def remember(self, whole: Path) -> None:
        snapshots = self._folder / "snapshots"
        if self.is_pinned or not whole.is_relative_to(snapshots):
            return
        if (commit := whole.relative_to(snapshots).parts[0]) != _read(self._ours):
            with suppress(OSError):  # The cache may be read-only.
                self._ours.parent.mkdir(parents=True, exist_ok=True)
                self._ours.write_text(commit, encoding="ascii")


def _read(ref: Path) -> str:
    try:
        return ref.read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        return ""
