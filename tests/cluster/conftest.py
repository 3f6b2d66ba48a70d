import pytest

from tests.cluster.servers import Server
from tests.cluster.traffic import Traffic


@pytest.fixture(scope="session")
def shared_server(tiny_llama, tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("server"),
        tiny_llama,
        served_model_name="tiny",
        replicas=2,
        tensor_parallel=2,
        num_blocks=256,
        max_batch_tokens=64,
        max_running=32,
        max_queued=48,
        stall_timeout_s=4,
        reasoning_format="think",
    ) as server:
        yield server


@pytest.fixture
def live_server(shared_server):
    """A real `shoal serve` of the tiny model as "tiny": two idle replicas of two ranks, float32.

    Every test shares it. See `tests.cluster.servers.Server`.
    """
    shared_server.wait_until_at_rest(2)
    return shared_server


@pytest.fixture
async def live_traffic(live_server, tmp_path):
    async with live_server.async_client() as client:
        yield Traffic(client, tmp_path)


@pytest.fixture(scope="session")
def check_parity(tiny_llama):
    """Asserts that a server's greedy tokens are transformers', on both protocols."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    prompts = [[1, 70, 71], list(range(3, 150))]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :]
        for ids in prompts
    ]

    def check(server):
        with server.client() as client:
            for ids, tokens in zip(prompts, expected, strict=True):
                [over_grpc] = client.generate(ids, max_new_tokens=40).choices
                assert list(over_grpc.token_ids) == tokens.tolist()
                body = {"prompt": ids, "max_tokens": 40, "temperature": 0, "return_token_ids": True}
                [over_http] = server.http.post("/v1/completions", json=body).json()["choices"]
                assert over_http["token_ids"] == tokens.tolist()

    return check
