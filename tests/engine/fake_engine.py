"""The real engine on a model whose logits are a hash of the KV that it reads."""

import itertools
from dataclasses import dataclass, field

import torch

from shoal.engine.cache.kinds import FULL
from shoal.engine.decoding.assistant import Assistant
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.jobs import JobFactory
from shoal.engine.engine import Engine
from shoal.engine.messages import Failure, Request
from shoal.engine.options.model import Options
from shoal.engine.pipelined import PipelinedEngine
from shoal.engine.plan import Capacity
from shoal.engine.plugins import Registry
from shoal.engine.sampling.ops import SamplingOps
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.share import ONE_SHARE
from tests.engine.paged_memory import PagedMemory, check_integrity
from tests.models import EOS, TINY, byte_tokenizer

TOKENIZER = byte_tokenizer()
VOCAB_SIZE = TINY["vocab_size"]


class FakeRunner:
    vocab_size = VOCAB_SIZE
    sampling_ops = SamplingOps()

    def __init__(self, num_blocks=512, max_batch_tokens=256, asynchronous=False, groups=(FULL,)):
        length = min(256, 4 * num_blocks)
        self.capacity = Capacity(num_blocks, 4, length, max_batch_tokens, max_batch_tokens, groups)
        self.asynchronous = asynchronous
        self.planned_ahead = self.num_runs = 0
        self._memory = PagedMemory(self.capacity)
        self._logits = torch.empty(max_batch_tokens, VOCAB_SIZE)  # reused, as a real runner may

    def run(self, plan, last_sampled=None):
        self.num_runs += 1
        self.planned_ahead += int((plan.token_ids < 0).sum())
        digests = self._memory.run(plan, [] if last_sampled is None else last_sampled.tolist())
        self._logits.fill_(torch.nan)
        for row, digest in zip(self._logits, digests, strict=False):
            row.normal_(std=2, generator=torch.Generator().manual_seed(digest % 2**63))
        return self._logits[: len(digests)]

    def check(self):
        pass


class FakeStages(FakeRunner):
    """A step reaches the KV when it is launched, and gives its logits only when it is finished."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.in_flight, self.most_in_flight, self.plans = {}, 0, []

    def launch(self, plan):
        logits = self.run(plan).clone()
        self.in_flight[self.num_runs] = logits
        self.most_in_flight = max(self.most_in_flight, len(self.in_flight))
        self.plans.append(plan)
        return self.num_runs

    def finish(self, number):
        assert number == min(self.in_flight)
        logits = self.in_flight.pop(number)
        return self._logits.fill_(torch.nan)[: len(logits)].copy_(logits)


class Alternate:
    """A plug-in with state: it favours one token on every other call."""

    def __init__(self, token_id, fail_after=None):
        self.token_id, self.fail_after, self.calls = token_id, fail_after, 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        if self.fail_after is not None and self.calls > self.fail_after:
            raise RuntimeError("out of ideas")
        scores[:, self.token_id] += 50 * (self.calls % 2)
        return scores


def longer_than(length):
    return lambda input_ids, scores: torch.full((len(input_ids),), input_ids.shape[1] > length)


@dataclass
class Output:
    token_ids: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    ending: tuple | None = None


def collect(deltas):
    """Each choice's output. It also checks the contract of the stream."""
    choices = {}
    for delta in deltas:
        output = choices.setdefault(delta.choice, Output())
        assert output.ending is None, "a delta came after the last one"
        assert delta.position == len(output.token_ids)
        output.token_ids += delta.token_ids
        output.text += delta.text
        output.logprobs += delta.logprobs or []
        output.prompt_logprobs = output.prompt_logprobs or delta.prompt_logprobs
        if delta.finish_reason:
            output.ending = delta.finish_reason, delta.stop_reason, delta.score
    return [choices[index] for index in sorted(choices)]


class FakeEngine:
    _ids = itertools.count()

    def __init__(self, runner=None, clock=None, stages=1, **sizes):
        """With a `clock` to time its steps by, it drafts for requests that do not ask it to."""
        self.runner = runner or (FakeStages if stages > 1 else FakeRunner)(**sizes)
        scheduler = Scheduler(self.runner.capacity, stages=stages)
        governor = clock and Governor(scheduler, self.runner.asynchronous, clock)
        self.engine = (PipelinedEngine if stages > 1 else Engine)(self.runner, scheduler, governor)
        self.factory = JobFactory(
            self.runner,
            torch.device("cpu"),
            TOKENIZER,
            Registry("logits_processors", {"alternate": f"{__name__}:Alternate"}),
            Registry("stopping_criteria", {"longer_than": f"{__name__}:longer_than"}),
            {"twin": Assistant(FakeRunner())},
            governor=governor,
        )
        self.events = {}

    def prepare(self, prompt_ids, resume=None, hooks=None, **options):
        options = Options.parse({"eos_token_id": EOS, "seed": 1, "max_new_tokens": 12} | options)
        request = Request(str(next(self._ids)), prompt_ids, options, resume)
        return self.factory.prepare(request, hooks=hooks)

    def add(self, prompt_ids, share=ONE_SHARE, **options):
        job = self.prepare(prompt_ids, **options)
        job.ticket.share = share
        self.events[job.id] = []
        self.engine.add(job)
        return job.id

    def step(self):
        for event in self.engine.step():
            self.events[event.request_id].append(event)
        check_integrity(self.engine.scheduler)

    def drain(self):
        for _ in range(20_000):
            if not self.engine.busy:
                break
            self.step()
        stats = self.engine.stats()
        assert (stats.free_blocks, stats.running, stats.waiting) == (stats.total_blocks, 0, 0)

    def outcome(self, request_id):
        events = self.events[request_id]
        return events[-1] if isinstance(events[-1], Failure) else collect(events)

    def run(self, prompt_ids, **options):
        request_id = self.add(prompt_ids, **options)
        self.drain()
        return self.outcome(request_id)
