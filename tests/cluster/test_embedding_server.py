"""An embedder under a real `shoal serve`, behind Serve's proxy."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.worker import LLM
from tests.cluster.servers import Server, wait_for
from tests.pooled_models import save_transformer

pytestmark = pytest.mark.ray


def test_a_call_outlives_its_replica(tmp_path):
    save_transformer(model := tmp_path / "model", "bert")
    texts = [f"{number} " + "fish " * 60 for number in range(2048)]
    with LLM(model, threads=1, dtype="float32") as llm:
        expected = llm.embed(texts[::64], truncate=True).tolist()
    with (
        Server(tmp_path, model, max_running=1, ingress="proxy") as server,
        server.client() as client,
        ThreadPoolExecutor(1) as caller,
    ):
        assert "/v1/embeddings" in server.errors
        call = caller.submit(client.embed, texts, truncate=True)
        (first,) = wait_for(lambda: [r for r in server.ready_replicas() if r.served], "some texts")
        os.kill(first.ranks[0].pid, signal.SIGKILL)
        assert [list(each.values) for each in call.result().embeddings[::64]] == expected
        wait_for(lambda: '"moves"' in server.output, "the call's line in the log")
        reply = server.http.post("/v1/embeddings", json={"input": texts[0], "truncate": True})
        assert reply.json()["data"][0]["embedding"] == expected[0]
