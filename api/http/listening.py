"""Opens the gateway's port."""

import socket

from shared.errors import FatalError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise FatalError(f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port.") from None
