"""`baton usage`"""

import argparse
import json
import sys

from cli.connection import with_link
from cli.tables import new_console, table
from shared.errors import FatalError, RequestError
from shared.settings import RedisSettings
from shared.usage import GROUPS, Query, read_usage


def add_arguments(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    by = f"What each row stands for: some of {', '.join(GROUPS)}, with commas between. [{','.join(Query.by)}]"
    parser.add_argument("--by", metavar="GROUPS", help=by)
    parser.add_argument("--since", metavar="DAY", help="The first day to count, as YYYY-MM-DD in UTC.")
    parser.add_argument("--until", metavar="DAY", help="The last day to count.")
    parser.add_argument("--key", metavar="NAME", help="Only this API key's, by its name or its id.")
    parser.add_argument("--model", metavar="NAME", help="Only this model's.")
    parser.add_argument("--user", metavar="NAME", help="Only this end user's.")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="Print it as JSON.")
    formats.add_argument("--csv", action="store_true", help="Print it as CSV, for a spreadsheet.")
    return [parser]


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    try:
        query = Query.parse(vars(arguments))
        report = with_link(settings.redis_url, lambda link: read_usage(link, query))
    except RequestError as error:
        raise FatalError(f"--{error}") from None
    if arguments.json:
        print(json.dumps(report.rows, indent=2))
    elif arguments.csv:
        sys.stdout.buffer.write(report.as_csv())
    elif report.rows:
        new_console().print(table(report.columns, (row.values() for row in report.rows)))
    else:
        print("Nothing has been used yet." if query == Query(query.by) else "No usage matches.")
