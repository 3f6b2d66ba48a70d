"""Starts engines on the simulated GPUs, and says what their steps cost."""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from shoal.worker import LLM
from shoal.worker.devices import buckets
from shoal.worker.llm import local_engine
from shoal.worker.ranks.group import RankGroup
from tests.simulated_cuda.device.gpu import GPUS, Launch, Wait
from tests.simulated_cuda.quick_kernels import use_quick_kernels
from tests.simulated_cuda.threads import follower_threads
from tests.worker.driver import random_tokens

# Start-up runs every bucket three times, so there are few of them.
SMALL = {
    "device": "cuda",
    "dtype": "float32",
    "threads": 1,
    "block_size": 4,
    "num_blocks": 128,
    "max_batch_tokens": 8,
    "max_model_len": 96,
}


@contextmanager
def serve(folder, gpus=(0,), stages=1, **settings):
    """An `LLM` with a rank on each of `gpus`, and quick kernels. Only start-up may compile."""
    for gpu in GPUS:
        gpu.binaries.clear()
    with follower_threads(gpus) as launcher, pytest.MonkeyPatch.context() as patch:
        use_quick_kernels(patch)
        most = min(buckets.MOST_TOKENS, max(settings.get("max_batch_tokens", 0), 16))
        patch.setattr(buckets, "MOST_TOKENS", most)  # an assistant would have every bucket
        start = partial(local_engine.start_engine, launcher=launcher)
        patch.setattr(local_engine, "start_engine", start)
        layout = {"tensor_parallel": len(gpus) // stages, "pipeline_parallel": stages}
        with LLM(folder, **layout | SMALL | settings) as llm, no_compilation():
            yield llm


@contextmanager
def no_compilation():
    """Compiling a kernel stops every stream for about a second."""
    before = [len(gpu.binaries) for gpu in GPUS]
    yield
    late = [name for gpu, count in zip(GPUS, before, strict=True) for name in gpu.binaries[count:]]
    assert not late, f"compiled after start-up: {late}"


class Cost(NamedTuple):
    """What the host does from the start of one step to the start of the next."""

    launches: int  # kernels, copies and collectives; a whole graph is one
    waits: int
    stalls: int  # those of the waits that leave the GPU with nothing to do


# A greedy decode: its upload, the tokens of the step before, a graph, the choice and its download.
OVERLAPPED = Cost(launches=16, waits=1, stalls=0)


@contextmanager
def budget(most, gpu=0):
    """For one request: no step but its first and last may cost rank 0 more than `most`."""
    log, starts, run = GPUS[gpu].log, [], RankGroup.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RankGroup, "run", lambda *args: starts.append(len(log)) or run(*args))
        yield
    assert len(starts) > 2, "too few steps to judge"
    for start, end in pairwise(starts[1:]):
        launches = [entry.name for entry in log[start:end] if isinstance(entry, Launch)]
        waits = [entry for entry in log[start:end] if isinstance(entry, Wait)]
        cost = Cost(len(launches), len(waits), sum(wait.stalls for wait in waits))
        within = all(spent <= allowed for spent, allowed in zip(cost, most, strict=True))
        assert within, f"a step is over its budget of {most}: {cost}\n{waits}\n{launches}"


def assert_same_answers(llm, model, lengths=(19, 3, 11), max_new_tokens=6):
    """Greedy tokens and their log-probabilities, for prompts that run side by side."""
    prompts = random_tokens(lengths, model.config.get_text_config().vocab_size)
    options = {"max_new_tokens": max_new_tokens}
    results = llm.generate_batch(prompts, logprobs=0, progress_bar=False, **options)
    for prompt, result in zip(prompts, results, strict=True):
        output = model.generate(
            torch.tensor([prompt]), return_dict_in_generate=True, output_logits=True, **options
        )
        tokens = output.sequences[0, -len(output.logits) :]
        assert result.token_ids == tokens.tolist(), "other tokens than transformers'"
        expected = torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None]).flatten()
        logprobs = [entry.logprob for entry in result.logprobs]
        assert logprobs == pytest.approx(expected.tolist(), abs=2e-3), "other log-probabilities"


def checks_of(llm):
    """Each of rank 0's checks of graphs, and its fault if it had one."""
    made = llm._engine.running.ranks.leader.checks.made
    return {check.name: check.fault for check in made if "graphs" in check.name}


def notes_of(llm):
    return [note for note in llm._engine.running.ranks.leader.blueprint.notes if "graphs" in note]


def assert_decodes_within(llm, most, gpu=0):
    with budget(most, gpu):
        llm.submit([5, 6, 7], max_new_tokens=5, ignore_eos=True).result(120)
