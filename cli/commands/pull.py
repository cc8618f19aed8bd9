"""`baton pull`"""

import argparse
import sys
from functools import cache

from cli.models import require_packages
from shared.models.spec import as_hub_id
from shared.settings import PullSettings


def run(settings: PullSettings, arguments: argparse.Namespace) -> None:
    require_packages("worker")
    from worker.loading.load import pull  # It needs the packages just checked for.

    @cache  # So that each step is said once.
    def report(progress: str) -> None:
        print(f"{arguments.model}: {progress}.", file=sys.stderr)

    print(pull(as_hub_id(arguments.model) or arguments.model, settings, report))
