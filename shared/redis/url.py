"""Reads `--redis-url`: a single server, a Sentinel group or a Cluster."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import parse_url

from shared.errors import FatalError, brief

_FORMS = "redis://HOST:PORT, rediss://…, unix:///PATH, redis+sentinel://HOST:PORT,…/NAME or redis+cluster://HOST:PORT,…"
_NO = ("0", "f", "false", "n", "no", "off")
_URL = re.compile(
    r"(?P<scheme>rediss?|valkeys?|unix)(?:\+(?P<topology>sentinel|cluster))?://"
    r"(?P<user>[^/?]*@)?(?P<hosts>[^/?@]*)(?P<path>[^?]*)(?P<query>\?.*)?"
)


@dataclass(frozen=True)
class RedisUrl:
    topology: str
    nodes: list[tuple[str, int]]
    service: str
    # Arguments for redis-py: credentials, database, TLS and whatever the query string holds.
    options: dict[str, Any]
    sentinel_options: dict[str, Any]
    # The address without its secrets, for messages.
    label: str

    @classmethod
    def parse(cls, url: str) -> "RedisUrl":
        parts = _URL.fullmatch(url.strip())
        if parts is None:
            raise FatalError(f"The Redis URL must look like {_FORMS}.")
        scheme, topology, path, service = parts["scheme"], parts["topology"] or "single", parts["path"], ""
        scheme = scheme.replace("valkey", "redis")
        if topology == "sentinel":
            service, slash, database = path.lstrip("/").partition("/")
            path = slash + database
            if not service:
                raise FatalError("A Sentinel URL must name its master, as in redis+sentinel://HOST:26379/mymaster.")
        if scheme != "unix" and not re.fullmatch(r"/?\d*", path):
            raise FatalError("A Redis URL's path must be a database number; percent-encode any / in its password.")
        try:
            default_port = 26379 if topology == "sentinel" else 6379
            addresses = [urlsplit(f"//{host}") for host in parts["hosts"].split(",")]
            nodes = [(address.hostname or "127.0.0.1", address.port or default_port) for address in addresses]
        except ValueError:
            # The error would quote the bad port, which is part of a password if that holds a ? or a #.
            raise FatalError("The Redis URL has a bad host or port; percent-encode any ? or # in it.") from None
        if topology == "single" and len(nodes) > 1:
            raise FatalError("Only redis+sentinel:// and redis+cluster:// URLs may list several hosts.")
        try:
            options = dict(parse_url(f"{scheme}://{parts['user'] or ''}{path}{parts['query'] or ''}"))
        except ValueError as error:
            raise FatalError(f"The Redis URL is not valid: {brief(error)}.") from None
        options.pop("connection_class", None)
        # redis-py leaves `ssl` as text, and to it any text is true. `rediss` is never downgraded.
        if scheme != "rediss" and str(options.get("ssl")).lower() in _NO:
            options = {name: value for name, value in options.items() if not name.startswith("ssl")}
        if scheme == "unix":
            options["unix_socket_path"] = options.pop("path", "")
        elif scheme == "rediss":
            options["ssl"] = True
        own = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        tls = {name: value for name, value in options.items() if name.startswith("ssl")}
        return cls(topology, nodes, service, options, tls | own, label=parts["hosts"] or path)
