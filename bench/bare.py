"""The least that a FastAPI server can do: answer at once, in OpenAI's shapes. `python -m bench.bare PORT`"""

import json
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

app = FastAPI()


def _reply(kind: str, **choice: Any) -> dict[str, Any]:
    choices = [{"index": 0, "logprobs": None, "finish_reason": None} | choice]
    return {"id": "chatcmpl-" + "0" * 32, "object": kind, "created": 0, "model": "tiny", "choices": choices}


@app.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await request.json()
    if not body.get("stream"):
        whole = _reply("chat.completion", message={"role": "assistant", "content": "a"}, finish_reason="length")
        return JSONResponse(whole | {"usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}})

    async def events() -> AsyncIterator[str]:
        for _ in range(body["max_tokens"]):
            yield f"data: {json.dumps(_reply('chat.completion.chunk', delta={'content': 'a'}))}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False)
