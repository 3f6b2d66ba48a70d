"""Prompts that take many steps, on a model whose context is larger than its pool."""

import json
import random
import socket
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.engine.settings import EngineSettings
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import Fronts, rpc_error, wait_for
from tests.models import save_tiny_model
from tests.worker.steps import StepWatcher

PROMPT = random.Random(0).choices(range(3, 259), k=8000)


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("long"))
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_model(folder, max_position_embeddings=2**14, **narrow)
    settings = EngineSettings(model=folder, dtype="float32", threads=1, num_blocks=512)
    backend = EngineBackend(settings)
    with closing(backend.engine), closing(Fronts(backend, folder)) as fronts:
        yield fronts


@pytest.fixture
def steps(fronts, monkeypatch):
    return StepWatcher(fronts.backend.engine.ranks, monkeypatch)


def test_8000_tokens_are_scored_a_few_rows_of_logits_at_a_time(fronts, steps):
    oracle, ids = AutoModelForCausalLM.from_pretrained(fronts.settings.model), torch.tensor(PROMPT)
    with torch.no_grad():
        logprobs = oracle(ids[None]).logits[0].log_softmax(-1)
    expected = logprobs[:-1].gather(1, ids[1:, None]).flatten().tolist()
    for max_tokens in (1, 0):
        reply = fronts.complete(prompt=PROMPT, echo=True, logprobs=1, max_tokens=max_tokens)
        first, *values = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert (first, len(values)) == (None, len(expected) + max_tokens)
        assert values[: len(expected)] == pytest.approx(expected, abs=2e-3)
    assert max(len(plan.scored_rows) for plan in steps.plans) <= 256


def test_a_prompt_too_long_for_the_pool_is_refused_and_the_next_is_served(fronts, steps):
    too_long = [5] * 9000
    assert "9000 tokens" in fronts.refusal(prompt=too_long, stream=True)
    code, _ = rpc_error(fronts.stub.GenerateStream, pb.GenerateRequest(token_ids=too_long))
    assert (code, steps.plans) == ("INVALID_ARGUMENT", [])
    assert fronts.complete(prompt=[5], max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_hanging_up_in_prefill_stops_every_choice(fronts, steps, protocol):
    options = {"num_return_sequences": 3, "cache_salt": protocol}
    steps.may_run.clear()
    if protocol == "grpc":
        call = fronts.stub.GenerateStream(pb.GenerateRequest(token_ids=PROMPT, options=options))
        wait_for(lambda: steps.plans)
        call.cancel()
    else:
        body = json.dumps({"prompt": PROMPT, **options})
        head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", fronts.port)) as client:
            client.sendall((head + body).encode())
            wait_for(lambda: steps.plans)
    wait_for(lambda: not fronts.service.active)
    steps.may_run.set()
    fronts.complete(prompt=[5], max_tokens=1)
    wait_for(lambda: fronts.backend.at_rest)
    assert len(steps.plans) == 2
