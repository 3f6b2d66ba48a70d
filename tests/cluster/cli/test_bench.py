import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from shoal.cluster.bench.agent import AGENT
from shoal.cluster.bench.run import Objectives, Run, run_jobs, warm_up
from shoal.cluster.bench.targets import Dialect, TimedReply, open_ai_target
from shoal.cluster.bench.workloads import PRESETS, BenchRequest
from shoal.engine.errors import Overloaded, ShoalError

IDS = range(1000, 30000)


@pytest.mark.parametrize("target", ["{url}", "{url}/v1/", "{address}"])
def test_both_protocols_are_measured(shoal, fronts, target):
    target = target.format(url=fronts.url, address=fronts.address)
    shape = "--requests=4", "--prompt-tokens=20", "--output-tokens=2", "--shared-prefix=10"
    result = shoal("bench", target, *shape, "-c1", "-c4", "--json")

    assert (result.status, result.err) == (0, "")
    one, four = json.loads(result.out)["results"]
    assert (one["workload"], four["workload"]) == ("chat c=1", "chat c=4")
    assert (four["requests"], four["output_tokens"], four["prompt_tokens"]) == (4, 8, 120)
    assert 0 < four["first_token_ms"]["p50"] <= four["request_ms"]["p50"]
    last = fronts.backend.submitted[-4:]
    assert len({tuple(request.prompt_ids[:10]) for request in last}) == 1
    assert all(r.options.ignore_eos and not r.options.samples for r in last)


def test_a_table_a_plot_and_a_warning_about_short_answers(shoal, fronts):
    result = shoal(
        "bench", fronts.url, "-w", "single", "--rate=500", "--plot", "plot.svg", "--max-gap-s=600"
    )
    assert "good requests 100.0%" in " ".join(result.out.split())
    assert result.out.split()[:4] == ["single", "500/s", "output", "tokens/s"]
    assert "3 answers were shorter" in result.err
    assert "Gap between chunks" in Path("plot.svg").read_text()


def test_presets_repeat_their_lengths_and_never_their_tokens():
    first, second = (PRESETS["chat"].jobs(IDS) for _ in range(2))
    assert [(len(j.prompt_ids), j.output_tokens) for j in first] == [
        (len(j.prompt_ids), j.output_tokens) for j in second
    ]
    assert first[0].prompt_ids != second[0].prompt_ids
    paced = replace(PRESETS["single"], requests=2000, prompt_tokens=(1, 1), rate=50).jobs(IDS)
    assert paced[-1].start_s == pytest.approx(40, rel=0.1)


class CountingTarget:
    open = most_open = 0

    async def send(self, job, dialect):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(0)
        self.open -= 1
        if not job.output_tokens:
            raise Overloaded("full")
        return TimedReply([1.0], job.output_tokens, 1, 0)


@pytest.mark.parametrize(("concurrency", "most_open"), [(3, 3), (None, 10)])
async def test_concurrency_is_held_and_failures_are_counted(concurrency, most_open):
    target, jobs = CountingTarget(), [BenchRequest([1], index % 5) for index in range(10)]
    summary = (await run_jobs(target, Dialect(), jobs, concurrency)).summary()
    assert target.most_open == most_open
    assert (summary.requests, summary.errors, summary.output_tokens) == (10, {"full": 2}, 20)


@pytest.mark.parametrize(
    ("objectives", "good"), [(Objectives(1, 0.5), 1), (Objectives(1), 2), (Objectives(None, 2), 3)]
)
def test_goodput_counts_the_requests_that_meet_every_objective(objectives, good):
    times = [[1.0, 1.5, 2.0], [0.1, 0.2, 0.8], [1.5]]
    answered = [(BenchRequest([1], 3), TimedReply(each, 3, 1, 0)) for each in times]
    goodput = Run(2.0, answered, ["one failed"]).summary(objectives).goodput
    assert (goodput.share, goodput.requests_per_s) == (good / 4, good / 2)
    assert goodput.output_tokens_per_s == 3 * good / 2


@asynccontextmanager
async def other_server(route, handler):
    app = web.Application()
    app.router.add_post(route, handler)
    async with (
        TestServer(app, host="127.0.0.1") as server,
        open_ai_target(f"http://127.0.0.1:{server.port}", "model", None, 30) as target,
    ):
        yield target


def events(*chunks):
    return "".join(f"data:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


async def test_a_strict_server_with_chat_alone_is_measured_and_the_limits_are_named():
    async def chat(request):
        if "ignore_eos" in await request.json():
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"}]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        last = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        return web.Response(text=": ping\n\n" + events(*chunks, last))

    async with other_server("/v1/chat/completions", chat) as target:
        dialect = await warm_up(target)
        reply = await target.send(BenchRequest([1, 2, 3], 2), dialect)
    assert "may end early" in dialect.caveat
    assert (len(reply.chunk_times), reply.output_tokens) == (2, 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<html></html>", "not a whole stream"),
        (events({"choices": [{"text": "a"}]}), "not a whole stream"),
        (events({"error": {"message": "it broke"}}), "it broke"),
        ("data: {\n\n", "does not answer as OpenAI's API does"),
        (events([]), "does not answer as OpenAI's API does"),
    ],
)
async def test_a_broken_reply_is_a_failure_and_not_a_fast_answer(body, message):
    async def complete(request):
        return web.Response(text=body)

    async with other_server("/v1/completions", complete) as target:
        with pytest.raises(ShoalError, match=message):
            await target.send(BenchRequest([1], 2), Dialect())


async def test_an_agent_s_turns_follow_each_other_and_grow_to_fit_any_tokenizer():
    texts = {}

    class Reader:
        async def send(self, job, dialect):
            texts.setdefault(job.text.partition("\n")[0], []).append(job.text)
            await asyncio.sleep(0)
            return TimedReply([1.0], job.output_tokens, len(job.text) // 5, 0)

    summary = (await run_jobs(Reader(), Dialect(), AGENT.jobs(IDS), 2)).summary()
    assert (summary.requests, len(texts)) == (AGENT.calls, AGENT.requests)
    for turns in texts.values():
        assert all(later.startswith(earlier) for earlier, later in pairwise(turns))
        assert len(turns[-1]) // 5 == pytest.approx(7700, abs=200)
        history, _, cue = turns[0].rpartition("```python\n")
        assert cue in history


async def test_the_turns_after_one_that_failed_count_as_failed():
    class Short:
        async def send(self, job, dialect):
            if job.later_turns < 5:
                raise Overloaded("full")
            return TimedReply([1.0], job.output_tokens, 2000, 0)

    summary = (await run_jobs(Short(), Dialect(), AGENT.jobs(IDS))).summary()
    assert (summary.requests, summary.failed) == (AGENT.calls, 5 * AGENT.requests)


def test_an_agent_refuses_other_lengths(shoal):
    result = shoal("bench", "-w", "agent", "--prompt-tokens=5")
    assert result.status
    assert "lengths of its own" in result.err
