import sys

import cohere

documents = ["Bread rises because of yeast. " * 200, "Paris is the capital of France. " * 200]
for kind in (cohere.Client, cohere.ClientV2):
    client = kind("none", base_url=sys.argv[1])
    best, worst = client.rerank(model="ranker", query="What is the capital of France?", documents=documents).results
    assert (best.index, worst.index) == (1, 0)
    assert 0 <= worst.relevance_score < 0.5 < best.relevance_score <= 1
