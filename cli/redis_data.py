"""The embedded Redis's files: an append-only file that is damaged, and a snapshot that someone has put beside it."""

import logging
import mmap
import os
import re
import shlex
import shutil
import subprocess
from itertools import count
from pathlib import Path

from shared.errors import FatalError

logger = logging.getLogger(__name__)

_COMMAND = re.compile(rb"\*(\d{1,10})\r\n")
_ARGUMENT = re.compile(rb"\$(\d{1,12})\r\n")
_ANNOTATION = re.compile(rb"#[^\r\0]*\r\n")
_ANY_COMMAND = re.compile(rb"\*\d+\r\n\$\d+\r\n[A-Za-z]+\r\n")
_ABOUT_DATA = re.compile(r"append.?only|\bAOF\b|\bRDB\b|manifest", re.IGNORECASE)


class RedisData:
    def __init__(self, folder: Path, server: Path) -> None:
        self._folder, self._server = folder, server
        self._parts = folder / "appendonlydir"
        self._manifest = self._parts / "appendonly.aof.manifest"
        self.log_file = folder / "redis.log"
        self._log_read = self.log_file.stat().st_size if self.log_file.exists() else 0

    @property
    def snapshot_name(self) -> str:
        """Where SAVE writes, which must not be over a snapshot that was never loaded."""
        return "saved.rdb" if (self._folder / "dump.rdb").exists() else "dump.rdb"

    def prepare(self) -> None:
        for snapshot in (self._folder / "dump.rdb", self._folder.parent / "dump.rdb"):
            if snapshot.is_file():
                self._adopt(snapshot)
        # Reading the whole file is slow, and is left until Redis refuses it. But it could take zeros for a value.
        if (files := self._files()) and _ends_in_zero(files[-1]):
            self._repair()

    def recover(self) -> None:
        """Repairs what is safe to repair, and raises FatalError for any other fault of the data."""
        said = self._newly_logged()
        if not self._repair() and (about_data := [line for line in said[-3:] if _ABOUT_DATA.search(line)]):
            raise FatalError(
                f"Redis cannot use its data in {self._parts}, and says: {' '.join(about_data).rstrip('.')}. "
                "Restore that folder from a backup, or move it away to start with no keys, usage or batches."
            )

    def _adopt(self, snapshot: Path) -> None:
        """With an append-only file turned on, Redis ignores a snapshot, unless it is that file's first part."""
        if (self._parts.exists() and any(self._parts.iterdir())) or (self._folder / "appendonly.aof").exists():
            logger.warning(
                "%s is not loaded, because Redis already has data. To use it instead, stop Baton and move %s away.",
                snapshot,
                self._parts,
            )
            return
        # The server is its own checker, when it is called by that name.
        check = subprocess.run(["redis-check-rdb", snapshot], executable=self._server, capture_output=True, check=False)
        if check.returncode:
            raise FatalError(
                f"{snapshot} cannot be loaded: it is damaged, or was saved by a server newer than {self._server}. "
                "Move it away to start without it."
            )
        # Made aside and then renamed, so that an interruption leaves nothing that looks like data.
        (draft := self._parts.with_suffix(".new")).mkdir(exist_ok=True)
        _copy(snapshot, base := draft / "appendonly.aof.1.base.rdb")
        (draft / self._manifest.name).write_text(f"file {base.name} seq 1 type b\n")
        draft.rename(self._parts)
        kept = snapshot.rename(_unused(snapshot, "loaded"))
        logger.info("Redis starts with the data of %s, which is kept as %s.", snapshot, kept.name)

    def _files(self) -> list[Path]:
        """In the order in which Redis reads them."""
        listing = self._manifest.read_text(errors="replace") if self._manifest.exists() else ""
        names = re.findall(r"^file ([\w.]+) seq \d+ type [bi]", listing, re.MULTILINE)
        return [self._parts / name for name in names if (self._parts / name).is_file()]

    def _repair(self) -> bool:
        """Only a tail with no command in it is cut off. A command that is dropped could be a key's revocation."""
        files = self._files()
        for file in files:
            if file.suffix == ".rdb" or not (size := file.stat().st_size):
                continue
            with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if (sound := _sound_length(content)) == size:
                    continue
                is_tail = file == files[-1] and not _ANY_COMMAND.search(content, sound + 1)
            if not is_tail:
                checker = self._server.with_name(self._server.name.replace("server", "check-aof"))
                raise FatalError(
                    f"Redis's append-only file {file} is damaged after byte {sound} of {size}, and data follows the "
                    f"damage, so nothing was changed. Restore {self._parts} from a backup, or move it away to start "
                    f"empty. Or copy it and try `{shlex.join([str(checker), '--fix', str(self._manifest)])}`, which "
                    "drops all that follows, revocations of keys included."
                )
            _copy(file, kept := _unused(self._folder / file.name, "damaged"))
            os.truncate(file, sound)
            logger.warning(
                "Redis's append-only file ended in %d damaged bytes, as after a power cut. They were cut off, so the "
                "last writes may be lost: check `baton keys list`. The file as it was is %s.",
                size - sound,
                kept,
            )
            return True
        return False

    def _newly_logged(self) -> list[str]:
        if not self.log_file.exists():
            return []
        with self.log_file.open("rb") as log:
            log.seek(self._log_read)
            text, self._log_read = log.read().decode(errors="replace"), log.tell()
        return re.findall(r"^\d+:\w .*? # (?!WARNING)(.*)", text, re.MULTILINE)


def _sound_length(content: mmap.mmap) -> int:
    """How many bytes at the start are whole commands."""
    sound = 0
    while True:
        if note := _ANNOTATION.match(content, sound):
            sound = note.end()
            continue
        if not (command := _COMMAND.match(content, sound)):
            return sound
        place = command.end()
        for _ in range(int(command[1])):
            if not (argument := _ARGUMENT.match(content, place)):
                return sound
            place = argument.end() + int(argument[1]) + 2
            if content[place - 2 : place] != b"\r\n":
                return sound
        sound = place


def _ends_in_zero(file: Path) -> bool:
    with file.open("rb") as opened:
        opened.seek(max(file.stat().st_size - 1, 0))
        return opened.read(1) == b"\0"


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("rb") as copy:
        os.fsync(copy.fileno())


def _unused(file: Path, label: str) -> Path:
    names = (file.with_name(f"{file.name}.{label}-{number}") for number in count(1))
    return next(name for name in names if not name.exists())
