"""Keeps the definitions in Redis equal to the files in `--models-dir`."""

import asyncio
import logging
import socket
from contextlib import suppress
from pathlib import Path

from shared.errors import Code, FatalError, RequestError
from shared.models.changes import Changes
from shared.models.definitions import Definition, Definitions
from shared.models.files import scan_models_dir
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import FolderStatus, folders
from shared.redis.link import Link
from shared.settings import ModelsSettings
from shared.system.tasks import keep_running

logger = logging.getLogger(__name__)

LOOK_EVERY = 0.5


class WatchedFolder:
    """It writes a definition when its file changes, and not whenever the two differ. So machines whose copies of a
    folder are a moment apart do not take turns to undo each other."""

    def __init__(self, link: Link, path: Path) -> None:
        self._link, self._path = link, path.expanduser().absolute()
        self.id = f"{socket.gethostname()}:{self._path}"
        self._definitions, self._changes = Definitions(link), Changes(link, f"the folder {self.id}")
        self._wanted: dict[str, Definition] = {}
        self._written: dict[str, Definition] = {}
        # What is wrong with each file that cannot be read, or with the folder itself.
        self._unreadable: dict[Path, str] = {}
        self._notes: list[str] = []
        self._said: set[str] = set()
        self._seen: object = None
        self._read: object = None

    async def sync(self) -> None:
        await asyncio.to_thread(self._look)
        known = await self._definitions.read()
        watched = {folder.id for folder in await folders(self._link).read()}
        for definition in known.values():
            if self._has_lost_its_file(definition):
                with suppress(RequestError):  # Another watcher was first.
                    await self._changes.remove(definition.name, is_its_file=True)
        self._written = {name: one for name, one in self._written.items() if name in self._wanted or self._is_kept(one)}
        problems = list(self._unreadable.values())
        for name, wanted in self._wanted.items():
            try:
                await self._write(wanted, known.get(name), watched)
            except RequestError as error:
                problems.append(f"{wanted.file}: {error}")
        self._say(problems)
        await folders(self._link).post(FolderStatus(id=self.id, problems=problems, warnings=self._notes))

    async def _write(self, wanted: Definition, stored: Definition | None, watched: set[str]) -> None:
        if stored and not (stored.folder or stored.node):
            message = f"{wanted.name} was defined by a command or a route. Remove it, and this file takes its place."
            raise RequestError(Code.INVALID_REQUEST, message)
        is_new = wanted.name not in self._written or self._written[wanted.name].spec != wanted.spec
        if not (stored or is_new) and await JobQueue(self._link, wanted.name).is_removed():
            return  # Another machine's copy of this folder has already lost the file.
        is_ours_to_write = not stored or stored.folder == self.id or stored.folder not in watched
        is_stale = not stored or (stored.spec, stored.file, stored.folder) != (wanted.spec, wanted.file, self.id)
        if (is_stale and is_ours_to_write) or (is_new and stored and stored.spec != wanted.spec):
            await self._changes.put(wanted.name, lambda _: wanted)
        self._written[wanted.name] = wanted

    def _has_lost_its_file(self, stored: Definition) -> bool:
        is_ours = stored.folder == self.id or (stored.folder and stored.name in self._written)
        return bool(is_ours) and stored.name not in self._wanted and not self._is_kept(stored)

    def _is_kept(self, definition: Definition) -> bool:
        """A file with a mistake in it leaves its models as they were."""
        return self._path in self._unreadable or self._path / Path(definition.file).name in self._unreadable

    def _look(self) -> None:
        """Reads the files once they have stood still for a look, since an editor saves in several steps."""
        before, self._seen = self._seen, self._signature()
        if self._seen == self._read or before not in (None, self._seen):
            return
        self._read = self._seen
        try:
            specs, unreadable = scan_models_dir(self._path, first=[Path(one.file) for one in self._written.values()])
        except FatalError as error:
            specs, unreadable = [], {self._path: str(error)}
        wanted = {}
        for spec in specs:
            try:
                wanted[spec.name] = Definition.of(spec, file=str(spec.path), folder=self.id)
            except FatalError as error:
                unreadable[spec.path] = f"{spec.path}: {error}"
            if wanted.get(spec.name) != self._wanted.get(spec.name):
                for note in spec.notes:
                    logger.warning("%s", note)
        self._wanted, self._unreadable = wanted, unreadable
        self._notes = [note for spec in specs for note in spec.notes]

    def _signature(self) -> list[object]:
        """Of the templates beside the model files too, and in the folders next to them."""
        marks: list[object] = []
        with suppress(OSError):
            nested = (file for suffix in ("jinja", "j2", "tmpl") for file in self._path.glob(f"*/*.{suffix}"))
            for file in sorted((*self._path.iterdir(), *nested)):
                with suppress(OSError):
                    # Weights may be arriving for minutes, and only their names matter.
                    is_small = file.is_file() and (stat := file.stat()).st_size <= 2**20
                    marks.append((file, stat.st_ctime_ns, stat.st_size, stat.st_ino) if is_small else file)
        return [self._path.is_dir(), *marks]

    def _say(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._said:
                logger.error("%s", problem)
        self._said = set(problems)


async def watch_models_dir(link: Link, settings: ModelsSettings) -> None:
    if settings.models_dir:
        await keep_running(WatchedFolder(link, settings.models_dir).sync, LOOK_EVERY)
