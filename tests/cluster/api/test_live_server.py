"""Real clients against a real `shoal serve`."""

import json
import subprocess
from typing import Literal

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from tests.cluster.api.fronts import HELLO, WEATHER, program, wait_for

pytestmark = pytest.mark.ray

ASK = {"model": "tiny", "messages": HELLO, "temperature": 0}


@pytest.fixture
def connection(live_server):
    return {"base_url": f"{live_server.url}/v1", "api_key": "none", "max_retries": 0}


async def test_the_openai_clients_and_grpcurl_agree(live_server, connection):
    with openai.OpenAI(**connection) as client:
        text = client.chat.completions.create(**ASK, max_tokens=12).choices[0].message.content
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="other", prompt="a")
    async with openai.AsyncOpenAI(**connection) as client:
        stream = await client.chat.completions.create(**ASK, max_tokens=12, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == text
    assert grpcurl_text(live_server.grpc_address) == text


def grpcurl_text(address):
    body = json.dumps({"messages": HELLO, "options": {"max_new_tokens": 12}})
    method = "shoal.v1.GenerationService/Generate"
    command = [program("grpcurl"), "-plaintext", "-d", body, address, method]
    return json.loads(subprocess.check_output(command, timeout=60))["choices"][0]["text"]


def test_parse_and_a_tool_round_trip(connection):
    class Answer(BaseModel):
        colour: Literal["red", "blue"]

    with openai.OpenAI(**connection) as client:
        chat, ask = client.chat.completions, ASK | {"reasoning_effort": "none"}
        assert chat.parse(**ask, response_format=Answer).choices[0].message.parsed.colour
        asked = chat.create(**ask, tools=[WEATHER], tool_choice="required").choices[0].message
        (call,) = asked.tool_calls
        assert json.loads(call.function.arguments).keys() == {"city"}
        history = [*HELLO, asked, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
        answer = chat.create(**ask | {"messages": history}, tools=[WEATHER], max_tokens=2)
        assert answer.usage.completion_tokens == 2


def test_the_log_reaches_standard_output_and_metrics_cover_every_replica(live_server):
    live_server.http.post("/v1/completions", json={"prompt": "a", "request_id": "find-me"})
    wait_for(lambda: "find-me" in live_server.output)
    (line,) = [line for line in live_server.output.splitlines() if "find-me" in line]
    assert json.loads(line)["prompt_tokens"] == 1
    families = text_string_to_metric_families(live_server.http.get("/metrics").text)
    (blocks,) = [family for family in families if family.name == "shoal_kv_blocks"]
    owners = {sample.labels["owner"] for sample in blocks.samples}
    assert owners == {replica.id for replica in live_server.status().replicas}


def test_replicas_that_start_together_each_print_their_budget(live_server):
    budgets = [line for line in live_server.errors.splitlines() if "memory budget" in line]
    for replica in live_server.status().replicas:
        assert sum(replica.id in line for line in budgets) == len(replica.ranks)
