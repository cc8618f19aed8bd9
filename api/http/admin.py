"""Who may use the routes that change the fleet."""

import ipaddress
import re

from starlette.requests import Request

from api.http.access import api_key_of
from shared.api_keys import ANYONE
from shared.errors import Code, RequestError

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::[0-9]+)?")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


async def require_admin(request: Request) -> str:
    """Gives the caller's name, for the record of changes."""
    api_key = api_key_of(request)
    if api_key is ANYONE:
        _require_local(request)
    elif not api_key.runs_fleet:
        message = "This needs an admin key that is not kept to some models: `baton keys add NAME --admin` makes one."
        raise RequestError(Code.FORBIDDEN, message)
    return name_of_caller(request)


def name_of_caller(request: Request) -> str:
    if (api_key := api_key_of(request)) is ANYONE:
        return f"anyone at {request.client.host if request.client else 'an unknown address'}"
    return f"key {api_key.name} ({api_key.id})"


def _require_local(request: Request) -> None:
    """With no key to ask for, the caller must be on this machine, and not another site's page in a browser here."""
    headers, client, server = request.headers, request.client, request.scope.get("server")
    is_direct = not any(name in headers for name in _PROXY_HEADERS)
    if not (is_direct and client and server and _is_loopback(client.host) and _is_loopback(server[0])):
        message = "Without --auth, this route answers only on loopback, and not through a proxy."
        raise RequestError(Code.FORBIDDEN, message)
    # A site can point its own name at 127.0.0.1, and its pages are then of the same origin.
    host = headers.get("host", "").lower()
    if not ((parts := _HOST.fullmatch(host)) and _names_this_machine(parts["v6"] or parts["name"])):
        raise RequestError(Code.FORBIDDEN, "Without --auth, this route needs localhost or a loopback address as Host.")
    own = f"{request.scope['scheme']}://{host}"
    is_own_page = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    if not is_own_page or headers.get("origin", own).lower() != own:
        raise RequestError(Code.FORBIDDEN, "Without --auth, this route does not answer another site's page.")


def _names_this_machine(name: str) -> bool:
    return name == "localhost" or _is_loopback(name)


def _is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
