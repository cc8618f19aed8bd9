import sys
from typing import Literal

from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel


class Capital(BaseModel):
    """The answer."""

    city: Literal["Paris", "Rome"]


where, question = {"base_url": sys.argv[1], "api_key": "none"}, "What is the capital of France?"
for responses in (False, True):
    chat = ChatOpenAI(model="smol", temperature=0, max_tokens=40, use_responses_api=responses, **where)
    answer = chat.invoke(question)
    assert "Paris" in answer.text
    assert answer.usage_metadata["output_tokens"] > 0
    assert "".join(piece.text for piece in chat.stream(question)) == answer.text
    for method in ("json_schema", "function_calling"):
        assert chat.with_structured_output(Capital, method=method).invoke(question) == Capital(city="Paris")
vectors = OpenAIEmbeddings(model="minilm", check_embedding_ctx_length=False, **where).embed_documents(["a", "b"])
assert [len(vector) for vector in vectors] == [384, 384]
