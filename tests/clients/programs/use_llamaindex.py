import sys

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank

url = sys.argv[1]
where = {"api_base": f"{url}/v1", "api_key": "none"}
embedder = OpenAILikeEmbedding(model_name="minilm", **where)
llm = OpenAILike(model="smol", is_chat_model=True, context_window=8192, max_tokens=40, temperature=0, **where)
ranker = CohereRerank(model="ranker", base_url=url, api_key="none", top_n=1)

# Each is one chunk at LlamaIndex's default size, and longer than either model takes.
facts = ["The keeper of the lighthouse is named Marta. ", "Bread rises because of yeast. ", "Owls hunt mice at night. "]
index = VectorStoreIndex.from_documents([Document(text=fact * 75) for fact in facts], embed_model=embedder)
answer = index.as_query_engine(llm=llm, node_postprocessors=[ranker]).query("Who keeps the lighthouse?")
[source] = answer.source_nodes
assert source.text.startswith(facts[0])
assert 0.5 < source.score <= 1
assert "Marta" in answer.response
