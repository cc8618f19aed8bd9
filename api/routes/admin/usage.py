"""`/v1/admin/usage`"""

import asyncio

from fastapi import APIRouter, Request
from starlette.responses import Response
from typing_extensions import TypedDict

from api.gateway import Gateway
from api.http.body import refusal
from api.http.errors import json_response
from api.reference.declare import parameters
from shared.usage import GROUPS, Query, Row, read_usage

_PARAMETERS = {
    "by": f"What each row stands for: some of {', '.join(GROUPS)}, with commas between. Unset: key,model.",
    "since": "The first day to count, as YYYY-MM-DD in UTC.",
    "until": "The last day to count.",
    "key": "Only this API key's, by its name or its id.",
    "model": "Only this model's.",
    "user": "Only this end user's.",
    "format": "json or csv. Unset: json.",
}
_AS_FILE = {"content-disposition": 'attachment; filename="usage.csv"', "x-content-type-options": "nosniff"}


class UsageList(TypedDict):
    object: str
    """Always `list`."""
    data: list[Row]
    """Each row has the groups in `by`, and its `requests`, `prompt_tokens` and `completion_tokens`."""


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Admin: activity"])

    @router.get(
        "/usage",
        response_model=UsageList,
        responses={200: {"content": {"text/csv": {}}}},
        openapi_extra=parameters("query", _PARAMETERS),
    )
    async def usage(request: Request) -> Response:
        """Read usage. It counts requests and tokens by day, key, model and end user. The rows are those of `baton
        usage`."""
        given = request.query_params
        for name in given:
            # A filter that was misspelt, or given twice, would otherwise bill one customer for another's use.
            if name not in _PARAMETERS:
                raise refusal(name[:64], f"There is no such parameter; there are {', '.join(_PARAMETERS)}")
            if len(given.getlist(name)) > 1:
                raise refusal(name, "It is given more than once")
        if (style := given.get("format", "json")) not in ("json", "csv"):
            raise refusal("format", "It takes json or csv")
        report = await read_usage(gateway.link, Query.parse(given))
        if style == "csv":
            return Response(await asyncio.to_thread(report.as_csv), 200, _AS_FILE, "text/csv; charset=utf-8")
        return json_response({"object": "list", "data": report.rows})

    return router
