"""The Redis server that `baton up` runs when it is given none."""

import logging
import os
import re
import secrets
import shlex
import socket
from ipaddress import ip_address
from pathlib import Path

import platformdirs
import psutil
from filelock import FileLock, Timeout

from cli.redis_data import RedisData
from shared.errors import FatalError, brief
from shared.system.programs import find_or_fetch

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_VIRTUAL = ("docker", "br-", "virbr", "cni", "flannel", "podman", "lxc", "vmnet")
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
    def __init__(self, data_dir: Path | None, preferred_port: int, shared_address: str | None = None) -> None:
        """With `shared_address`, it listens there as well as on loopback, and needs a password."""
        self._program = find_or_fetch("redis-server", "valkey-server")
        self._folder = (data_dir or platformdirs.user_data_path("baton")).expanduser().absolute() / "redis"
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Two servers that append to one file would corrupt it. Held until this process ends.
            self._lock = FileLock(self._folder / "lock")
            self._lock.acquire(blocking=False)
            self._data = RedisData(self._folder, self._program)
            self._data.prepare()
            self._config = self._folder / "shared.conf" if shared_address else None
            self.password = _password_in(self._config) if self._config else None
        except Timeout:
            raise FatalError(
                f"Another `baton up` is using {self._folder.parent}; give this one a --data-dir."
            ) from None
        except OSError as error:
            raise FatalError(f"Cannot keep data in {self._folder.parent}: {brief(error)}.") from None
        self.port = free_port(preferred_port)
        self._addresses = list(dict.fromkeys([LOOPBACK, shared_address or LOOPBACK]))
        if shared_address:
            _check_can_share(shared_address, self.port, preferred_port)
        self.url = self._url_at(LOOPBACK)
        self.shared_url = shared_address and self._url_at(shared_address)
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
        words = (word for name, value in options.items() for word in (f"--{name}", str(value)))
        return [str(self._program), *([str(self._config)] if self._config else []), "--bind", *self._addresses, *words]

    @property
    def client_command(self) -> str:
        client = self._program.with_name(self._program.name.replace("server", "cli"))
        command = shlex.join([str(client) if client.exists() else "redis-cli", "-p", str(self.port)])
        return f"REDISCLI_AUTH={self.password} {command}" if self.password else command

    def _url_at(self, address: str) -> str:
        user = f":{self.password}@" if self.password else ""
        return f"redis://{user}{f'[{address}]' if ':' in address else address}:{self.port}"


def outside_address() -> str:
    """The address by which other machines are most likely to reach this one: private before public, and that of a
    real network before that of a bridge for containers."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        (name.startswith(_VIRTUAL), not address.is_private, name, str(address))
        for name, entries in psutil.net_if_addrs().items()
        for address in (ip_address(entry.address) for entry in entries if entry.family == socket.AF_INET)
        if name in up and not (address.is_loopback or address.is_link_local)
    ]
    if not found:
        raise FatalError("--share found no network address on this machine; give one as --share-address.")
    return min(found)[-1]


def _check_can_share(address: str, port: int, preferred_port: int) -> None:
    if ip_address(address).is_unspecified:
        raise FatalError(f"--share-address must be an address that other machines can reach, and not {address}.")
    if preferred_port and port != preferred_port:
        logger.warning(
            "Port %d is taken, so the line that joins machines may change; see --redis-port.", preferred_port
        )
    try:
        socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise FatalError(f"Redis cannot listen on {address} port {port}: {cause}. See --share-address.") from None


def _password_in(config: Path) -> str:
    """It lasts, so that the machines which have joined come back after a restart. A file keeps it out of `ps`."""
    if not config.exists():
        config.touch(mode=0o600)
    if not (found := re.search(r"^requirepass ([\w-]{16,})$", config.read_text(), re.MULTILINE | re.ASCII)):
        config.write_text(f"requirepass {secrets.token_hex(24)}\n")
        return _password_in(config)
    return found[1]
