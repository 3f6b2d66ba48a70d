"""Requests that share an engine with others, through both fronts."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import pytest
import torch

from shoal.cluster.client import AsyncClient, Client
from shoal.engine.settings import EngineSettings
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import Fronts, wait_for
from tests.worker.families import save_family
from tests.worker.steps import StepWatcher


@pytest.fixture
def steps(tiny, monkeypatch):
    return StepWatcher(tiny.backend.engine.ranks, monkeypatch)


def test_a_seeded_request_is_the_same_among_31_others(tiny, steps):
    def ask(seed):
        body = {"prompt": "x" * (seed + 1), "seed": seed, "logprobs": 1, "cache_salt": "crowd"}
        return tiny.complete(**body, top_p=0.9, frequency_penalty=0.5, ignore_eos=True)

    (alone,) = ask(20)["choices"]
    steps.may_run.clear()
    with ThreadPoolExecutor(32) as threads:
        replies = threads.map(ask, range(32))
        wait_for(lambda: len(tiny.backend.streams) == 32)
        steps.may_run.set()
        (crowded,) = list(replies)[20]["choices"]
    assert steps.most_sequences == 32
    assert crowded["text"] == alone["text"]
    if tiny.backend.engine.ranks.repeatable:
        assert crowded == alone


async def test_mixed_requests_with_random_cancels_leave_nothing_behind(tiny):
    rng = random.Random(0)

    async def ask(client, prompt, options, patience):
        if patience and "num_beams" not in options:  # beams send nothing until they end
            options = options | {"max_new_tokens": 64, "ignore_eos": True}
        async with aclosing(client.stream(prompt, **options)) as stream:
            async for _ in stream:
                if (patience := patience - 1) == 0:
                    break

    kinds = [{}, {"num_return_sequences": 3, "do_sample": True}, {"num_beams": 2}, {"logprobs": 1}]
    calls = [
        (
            "shared " * rng.randrange(8) + str(i),
            {"max_new_tokens": 4, **rng.choice(kinds)},
            rng.randrange(4),
        )
        for i in range(500)
    ]
    num_earlier = len(tiny.log)
    async with AsyncClient(tiny.address) as client:
        await asyncio.gather(*(ask(client, *call) for call in calls))
    wait_for(lambda: tiny.backend.at_rest and not tiny.service.active)
    assert {line["code"] for line in tiny.log[num_earlier:]} == {"OK", "CANCELLED"}


def test_bad_and_huge_schemas_do_not_harm_a_stream_beside_them(tiny, steps):
    def post(schema):
        body = {"prompt": "a", "guided_json": schema, "max_tokens": 2, "seed": 0}
        return tiny.http.post("/v1/completions", json=body).status_code

    large, huge = (
        {"type": "object", "properties": {f"key{i}": {"enum": [i, str(i)]} for i in range(count)}}
        for count in (100, 3000)
    )
    schemas = [large, huge, {"$ref": "#/absent"}, {"$ref": "#"}, {"pattern": "(?=a)"}]
    options = {"max_new_tokens": 200, "ignore_eos": True}
    with Client(tiny.address) as client, ThreadPoolExecutor(6) as threads:
        expected = client.generate("a", **options).choices[0].token_ids
        steps.may_run.clear()
        beside = threads.submit(client.generate, "a", **options)
        wait_for(lambda: tiny.backend.streams)
        posts = [threads.submit(post, schema) for schema in schemas]
        wait_for(lambda: sum(post.done() for post in posts) + len(tiny.backend.streams) == 6)
        steps.may_run.set()
        assert [post.result() for post in posts] == [200, 200, 400, 400, 400]
        assert beside.result().choices[0].token_ids == expected
    assert steps.most_sequences > 1


def test_a_row_with_every_token_banned_fails_alone(tiny):
    assert tiny.refusal(prompt="a", suppress_tokens=list(range(259)))
    assert tiny.complete(prompt="a", max_tokens=1)["choices"]


def test_structured_output_is_the_same_on_both_fronts(tiny):
    properties = {"z": {"type": "boolean"}, "a": {"enum": [1, 2]}}
    schema = {"type": "object", "properties": properties, "required": ["z", "a"]}
    schema["additionalProperties"] = False
    (choice,) = tiny.complete(prompt="a", guided_json=schema, temperature=0, max_tokens=300)[
        "choices"
    ]
    assert (list(json.loads(choice["text"])), choice["finish_reason"]) == (["z", "a"], "stop")
    with Client(tiny.address) as client:
        reply = client.generate("a", structured_output={"json_schema": schema})
    assert reply.choices[0].text == choice["text"]


def test_an_encoder_decoder_model_uses_the_same_routes(tmp_path):
    oracle, prompt = save_family(tmp_path, "t5"), list(range(5, 30))
    options = {"max_new_tokens": 8, "num_beams": 2, "encoder_repetition_penalty": 1.5}
    expected = oracle.generate(torch.tensor([prompt]), **options)[0, 1:].tolist()
    backend = EngineBackend(EngineSettings(model=str(tmp_path), threads=1, num_blocks=64))
    with closing(backend.engine), closing(Fronts(backend, str(tmp_path))) as fronts:
        reply = fronts.complete(prompt=prompt, temperature=0, return_token_ids=True, **options)
        assert reply["choices"][0]["token_ids"] == expected
        with Client(fronts.address) as client:
            assert client.generate(prompt, **options).choices[0].token_ids == expected
