"""`baton api`"""

import argparse

import uvloop

from api.server import serve
from shared.settings import GatewaySettings


def run(settings: GatewaySettings, _: argparse.Namespace) -> None:
    uvloop.run(serve(settings))
