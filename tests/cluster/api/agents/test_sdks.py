"""Each real client library streams a tool loop: a call, its result, and an answer."""

import sys

import agents
import anthropic
import openai
import pydantic_ai
import pytest
import smolagents
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.cluster.api.agents.scripts import (
    RESPONSES_TOOL,
    anthropic_client,
    call,
    prompt_of,
    thought,
)

MODEL, QUESTION, ANSWER = "shoal/model", "How is Paris?", "Take a coat."
FIRST_TURN = thought("I should look.") + call("get_weather", city="Paris")

_strays = []  # while a test runs, it holds one list of the hosts that were asked for


def _stay_on_loopback(event, args):
    if not _strays or event not in ("socket.getaddrinfo", "socket.connect", "socket.sendto"):
        return
    address = args if event == "socket.getaddrinfo" else args[1]
    if not isinstance(address, tuple):  # a Unix socket
        return
    host = address[0].decode() if isinstance(address[0], bytes) else address[0]
    if host != "127.0.0.1":
        _strays[0].append(host)
        raise OSError(f"a client library tried to reach {host}")


sys.addaudithook(_stay_on_loopback)


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    agents.set_tracing_disabled(True)
    _strays.append([])
    yield
    assert not _strays.pop()


@pytest.fixture
def model(fronts):
    fronts.backend.say(FIRST_TURN, thought("Cold, then.") + ANSWER)
    return fronts


def get_weather(city: str) -> str:
    """Tell the weather.

    Args:
        city: Where.
    """
    return f"Rain in {city}"


def assert_looped(fronts):
    """The second prompt goes on from the first and the model's own words, so a cache would hit."""
    assert len(fronts.backend.submitted) == 2
    assert prompt_of(fronts, 1).startswith(prompt_of(fronts, 0) + FIRST_TURN)
    assert "Rain in Paris" in prompt_of(fronts, 1)


def test_openai(model):
    history = [{"role": "user", "content": QUESTION}]

    def ask():
        with model.openai.responses.stream(model=MODEL, input=history, tools=[RESPONSES_TOOL]) as s:
            return s.get_final_response()

    history += ask().output
    result = get_weather("Paris")
    history += [{"type": "function_call_output", "call_id": history[-1].call_id, "output": result}]
    assert ask().output_text == ANSWER
    assert_looped(model)


def test_anthropic(model):
    with anthropic_client(model) as client:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=1000,
            messages=[{"role": "user", "content": QUESTION}],
            tools=[anthropic.beta_tool(get_weather)],
            thinking={"type": "adaptive"},
            stream=True,
        )
        assert runner.until_done().content[-1].text == ANSWER
    assert_looped(model)


async def test_openai_agents(model):
    async with openai.AsyncOpenAI(**model.openai_settings) as client:
        agent = agents.Agent(
            "forecaster",
            instructions="Help.",
            tools=[agents.function_tool(get_weather)],
            model=agents.OpenAIResponsesModel(MODEL, client),
        )
        run = agents.Runner.run_streamed(agent, QUESTION)
        kinds = {e.data.type async for e in run.stream_events() if e.type == "raw_response_event"}
    assert "response.function_call_arguments.delta" in kinds
    assert run.final_output == ANSWER
    assert_looped(model)


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
async def test_pydantic_ai(model, kind):
    if kind is AnthropicModel:
        client = anthropic.AsyncAnthropic(base_url=model.url, api_key="none", max_retries=0)
        provider = AnthropicProvider(anthropic_client=client)
    else:
        client = openai.AsyncOpenAI(**model.openai_settings)
        provider = OpenAIProvider(openai_client=client)
    agent = pydantic_ai.Agent(kind(MODEL, provider=provider), tools=[get_weather])
    agent.instrument = False
    async with client, agent.run_stream(QUESTION) as run:
        assert await run.get_output() == ANSWER
    assert_looped(model)


def test_smolagents(model):
    model.backend.say(call("get_weather", city="Paris"), call("final_answer", answer=ANSWER))
    agent = smolagents.ToolCallingAgent(
        [smolagents.tool(get_weather)],
        smolagents.OpenAIModel(MODEL, api_base=f"{model.url}/v1", api_key="none"),
        stream_outputs=True,
        verbosity_level=smolagents.LogLevel.OFF,
        max_steps=2,
    )
    assert agent.run(QUESTION) == ANSWER
    assert "Rain in Paris" in prompt_of(model, 1)


def test_a_real_engine_takes_the_stop_strings_that_smolagents_sends_with_a_required_tool(tiny):
    model = smolagents.OpenAIModel(tiny.model.name, api_base=f"{tiny.url}/v1", api_key="none")
    question = [{"role": "user", "content": QUESTION}]
    reply = model.generate(
        question,
        ["Observation:"],
        tools_to_call_from=[smolagents.tool(get_weather)],
        max_tokens=200,
        seed=1,
    )
    assert reply.tool_calls[0].function.name == "get_weather"
