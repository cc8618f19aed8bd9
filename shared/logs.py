"""One log format for every process."""

import logging


def configure(role: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {role}: %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    for package in ("api", "cli", "shared", "worker"):
        logging.getLogger(package).setLevel(level.upper())
