"""Shoal's three promises, under drawn combinations of its features.

1. An option gives what it gives in `generate()`.
2. A request has one answer, whatever else runs or is cached, and however the model is divided.
3. A stream goes on elsewhere, with its KV, as if nothing had happened.

SHOAL_TEST_DRAWS=100 tries more combinations.
"""

import itertools
import os
import queue
import random
from collections import defaultdict
from contextlib import closing, contextmanager

import pytest
import torch

from shoal.engine.inputs import Inputs, block_hashes
from shoal.engine.messages import ChoiceProgress, Failure, Request
from shoal.engine.options.model import Options
from shoal.engine.settings import EngineSettings
from shoal.worker.forecast import forecast
from shoal.worker.startup import start_engine
from tests.engine.fake_engine import collect
from tests.models import EOS
from tests.worker.families import CASES
from tests.worker.lora import save_adapter
from tests.worker.pipelines import SMALL, launcher_of, save_deep

FORMATS = [
    {},
    {"dtype": "bfloat16"},
    {"quantization": "int8"},
    {"quantization": "int4", "dtype": "bfloat16"},
    {"quantization": "fp8", "kv_cache_dtype": "fp8"},
]
# Stages, the ranks of each, and the ranks on a node.
LAYOUTS = [(1, 1, None), (1, 3, None), (2, 1, None), (2, 1, 1), (2, 2, None), (2, 2, 1)]
OF_GENERATE = [
    {},
    {"repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(3, 130))},
    {"num_beams": 2},
]
SAMPLED = {"do_sample": True, "temperature": 0.9, "logprobs": 1}
KINDS = [
    *(options | {"logprobs": 0} for options in OF_GENERATE),
    SAMPLED | {"top_p": 0.9, "num_return_sequences": 2},
    SAMPLED | {"guidance_scale": 1.5},
    SAMPLED | {"prompt_logprobs": 0},
    SAMPLED | {"structured_output": {"regex": "[ab]{12}"}},
    SAMPLED | {"logit_bias": {70: 12, 71: 12}, "prompt_lookup_num_tokens": 3},
]
LENGTH = {"max_new_tokens": 14, "min_new_tokens": 12}


class Replica:
    _ids = itertools.count()

    def __init__(self, engine, events, adapter):
        self.loop, self._events = engine.loop, events
        self.adapter = adapter and engine.examine_adapter("a", str(adapter))

    def run(self, *requests, resume=None):
        """Each request's deltas. They run side by side."""
        deltas, left = defaultdict(list), {}
        for prompt, options in requests:
            options = Options.parse({"eos_token_id": EOS, "seed": 1} | LENGTH | options)
            request = Request(str(next(self._ids)), prompt, options, resume, adapter=self.adapter)
            left[request.id] = options.num_choices - sum(each.finished for each in resume or ())
            self.loop.submit(self.loop.prepare(request))
        while any(left.values()):
            for event in self._events.get(timeout=120):
                assert not isinstance(event, Failure), event
                deltas[event.request_id].append(event)
                left[event.request_id] -= event.finish_reason is not None
        return [deltas[request_id] for request_id in left]

    def preempt_soon(self, rng):
        """Before some of the next steps, even if the pool has room."""
        scheduler = self.loop._engine.scheduler
        schedule, first = scheduler.schedule, scheduler.num_steps
        moments = rng.sample(range(first, first + 40), 10)

        def preempting(**options):
            if scheduler.num_steps in moments and scheduler.running:
                scheduler.preempt(random.Random(scheduler.num_steps).choice([*scheduler.running]))
            return schedule(**options)

        scheduler.schedule = preempting


def settings_of(folder, layout, **settings):
    settings |= {"pipeline_parallel": layout[0], "tensor_parallel": layout[1], "device": "cpu"}
    return EngineSettings(model=str(folder), **SMALL | {"max_model_len": 64} | settings)


@contextmanager
def replica(folder, adapter, layout, **settings):
    settings, events = settings_of(folder, layout, **settings), queue.SimpleQueue()
    with (
        launcher_of(settings.num_ranks, layout[2]) as launcher,
        closing(start_engine(settings, events.put, launcher=launcher)) as engine,
    ):
        yield Replica(engine, events, adapter)


def progress_of(deltas, num_choices):
    progress = [ChoiceProgress([]) for _ in range(num_choices)]
    for delta in deltas:
        before = progress[delta.choice]
        progress[delta.choice] = ChoiceProgress(
            before.token_ids + delta.token_ids,
            before.text_offset + len(delta.text),
            delta.finish_reason is not None,
        )
    return progress


def move_pages(source, target, token_ids):
    hashes = block_hashes(Inputs(token_ids, adapter=source.adapter), SMALL["block_size"])
    giver, taker = source.loop.pages, target.loop.pages
    assert giver.key == taker.key
    for pages in giver.export(giver.offer(hashes, taker.reach(hashes))[1]):
        taker.accept(pages)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHOAL_TEST_DRAWS", 3))))
def test_a_drawn_combination_keeps_the_promises(tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "model"
    case, rounding, (here, there) = (
        rng.choice([*CASES]),
        rng.choice(FORMATS),
        rng.sample(LAYOUTS, 2),
    )
    adapter = tmp_path / "adapter" if rng.random() < 0.5 else None
    print(case, rounding, here, there, f"adapter={bool(adapter)}")
    model = save_deep(folder, case)
    model = save_adapter(adapter, model) if adapter else model
    stem = rng.choices(range(3, 259), k=20)
    prompts = [stem[: rng.randint(2, 20)] + rng.choices(range(3, 259), k=12) for _ in range(5)]
    requests = list(zip(prompts, rng.sample(KINDS, len(prompts)), strict=True))

    with replica(folder, adapter, here) as unrounded:
        options = rng.choice(OF_GENERATE)
        [[output]] = map(collect, unrounded.run((prompts[0], options)))
        theirs = model.generate(input_ids=torch.tensor(prompts[:1]), **LENGTH, **options)
        assert prompts[0] + output.token_ids == theirs[0].tolist()

    with replica(folder, adapter, LAYOUTS[0], prefix_caching=False, **rounding) as quiet:
        expected = [collect(*quiet.run(request)) for request in requests]

    tight = {"kv_offload": {"memory": rng.choice([0, "4MiB"])}, "max_batch_tokens": 13}
    capacity = forecast(settings_of(folder, here, **rounding | tight)).memory_plan.capacity
    tight["num_blocks"] = capacity.blocks_for(64) * 3 // 2
    with replica(folder, adapter, here, **rounding | tight) as crowded:
        crowded.preempt_soon(rng)
        urgent = [(p, o | {"priority": -index}) for index, (p, o) in enumerate(requests)]
        assert [*map(collect, crowded.run(*urgent))] == expected
        assert crowded.loop.stats().preemptions

    with (
        replica(folder, adapter, here, **rounding) as source,
        replica(folder, adapter, there, **rounding) as target,
    ):
        for index in rng.sample(range(len(requests)), 2):
            (prompt, options), choices = requests[index], expected[index]
            [deltas] = source.run((prompt, options))
            sent = deltas[: rng.randrange(len(deltas))]
            progress = progress_of(sent, len(choices))
            move_pages(source, target, prompt + progress[0].token_ids)
            [rest] = target.run((prompt, options), resume=progress)
            assert collect(sent + rest) == choices
        assert target.loop.stats().cached_tokens
