"""Runs the gateway on uvicorn."""

import asyncio
import gc
import ipaddress
import logging
import math
import resource
import signal
import socket
import ssl
from contextlib import suppress

import uvicorn

from api.app import create_app
from api.gateway import Gateway
from api.http.connections import protocol_with
from api.http.listening import BACKLOG, listen
from shared.errors import FatalError, brief
from shared.redis.link import RedisUnavailableError, RedisUnsuitableError
from shared.settings import GatewaySettings
from shared.system.memory import map_large_blocks, trim_heap

logger = logging.getLogger(__name__)

_TRIM_EVERY = 2.0


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        config = uvicorn.Config(
            create_app(gateway),
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            ssl_certfile=gateway.settings.tls_cert,
            ssl_keyfile=gateway.settings.tls_key,
            http=protocol_with(gateway.settings),
            timeout_keep_alive=math.ceil(gateway.settings.keep_alive_timeout),
            timeout_graceful_shutdown=int(gateway.settings.shutdown_grace) + 2,
        )
        if gateway.settings.tls_key and not gateway.settings.tls_cert:
            raise FatalError("--tls-key needs a --tls-cert.")
        try:
            config.load()
        except ssl.SSLError as error:
            raise FatalError(
                f"--tls-cert and --tls-key are not a certificate and its key, in PEM: {brief(error)}."
            ) from None
        super().__init__(config)
        self._gateway = gateway

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn would cut off the replies that outlast its patience; this way they end with an error.
        asyncio.get_running_loop().call_later(self._gateway.settings.shutdown_grace, self._gateway.end_replies)
        await super().shutdown(sockets)


def warn_if_open(settings: GatewaySettings, address: str) -> None:
    if not settings.checks_keys and not ipaddress.ip_address(address).is_loopback:
        logger.warning(
            "WARNING: THIS GATEWAY IS OPEN TO ANYONE WHO CAN REACH %s. They can use every model, read every file and "
            "drain every worker. Start it with --auth, and make keys with `baton keys add NAME`.",
            settings.host,
        )


async def serve(settings: GatewaySettings) -> None:
    listener = listen(settings.host, settings.port)
    address, settings.port, *_ = listener.getsockname()
    warn_if_open(settings, address)
    gateway = Gateway(settings)
    try:
        await gateway.link.connect()
    except RedisUnsuitableError:
        raise
    except RedisUnavailableError:
        pass  # It may start after we do.
    # Each open stream is a file descriptor, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = _Server(gateway)
    # A stream of audio that fails is cut off on purpose, and has its own line in the log.
    logging.getLogger("uvicorn.error").addFilter(lambda line: "without completing response" not in str(line.msg))
    # For a signal before uvicorn has its own handler. It raises one again after shutting down, too.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    map_large_blocks()
    gateway.duties.repeat(lambda: asyncio.to_thread(trim_heap), _TRIM_EVERY)
    gc.freeze()
    gc.set_threshold(20_000)  # At the default, thousands of open requests are walked over and over.
    logger.info("Listening on %s port %d.", settings.host, listener.getsockname()[1])
    await server.serve([listener])
