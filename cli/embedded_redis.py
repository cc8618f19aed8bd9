"""The Redis server that `baton up` runs when it is given none."""

import shlex
import socket
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from cli.redis_data import RedisData
from shared.errors import FatalError, brief
from shared.system.programs import find_or_fetch

LOOPBACK = "127.0.0.1"
# Redis exits if the environment names a locale that is not installed, as one that ssh forwards often does.
REDIS_ENVIRONMENT = {"LC_ALL": "C"}


def free_port(preferred: int = 0) -> int:
    try:
        with socket.create_server((LOOPBACK, preferred)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return free_port()


class EmbeddedRedis:
    def __init__(self, data_dir: Path | None, preferred_port: int) -> None:
        self._program = find_or_fetch("redis-server", "valkey-server")
        self._folder = (data_dir or platformdirs.user_data_path("baton")).expanduser().absolute() / "redis"
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Two servers that append to one file would corrupt it. Held until this process ends.
            self._lock = FileLock(self._folder / "lock")
            self._lock.acquire(blocking=False)
            self._data = RedisData(self._folder, self._program)
            self._data.prepare()
        except Timeout:
            raise FatalError(
                f"Another `baton up` is using {self._folder.parent}; give this one a --data-dir."
            ) from None
        except OSError as error:
            raise FatalError(f"Cannot keep data in {self._folder.parent}: {brief(error)}.") from None
        self.port = free_port(preferred_port)
        self.url = f"redis://{LOOPBACK}:{self.port}"
        self.log_file = self._data.log_file

    def recover(self) -> None:
        """For when the server has exited with an error."""
        try:
            self._data.recover()
        except OSError as error:
            raise FatalError(
                f"Redis has stopped, and its data cannot be checked or repaired: {brief(error)}."
            ) from None

    @property
    def command(self) -> list[str]:
        options = {
            "bind": LOOPBACK,
            "port": self.port,
            "dir": self._folder,
            "logfile": self.log_file,
            "loglevel": "warning",
            "appendonly": "yes",
            # Plain commands can be read by whichever version is on PATH next time, and a snapshot cannot.
            "aof-use-rdb-preamble": "no",
            "save": "",
            "dbfilename": self._data.snapshot_name,
            "maxmemory-policy": "noeviction",
        }
        return [str(self._program), *(word for name, value in options.items() for word in (f"--{name}", str(value)))]

    @property
    def client_command(self) -> str:
        client = self._program.with_name(self._program.name.replace("server", "cli"))
        return shlex.join([str(client) if client.exists() else "redis-cli", "-p", str(self.port)])
