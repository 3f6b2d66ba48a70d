"""A GPU keeps evicted blocks on its host unasked, and the host waits for none of the copies."""

import random

import pytest

from shoal.engine.inputs import Inputs, block_hashes
from shoal.worker.ranks import tiers
from tests.simulated_cuda import engines
from tests.simulated_cuda.device.gpu import GPUS, Wait


def answer(llm, prompt):
    result = llm.submit(prompt, max_new_tokens=3, logprobs=0, ignore_eos=True).result(120)
    return [each.logprob for each in result.logprobs], result.cached_tokens


@pytest.mark.parametrize("gpus", [(0,), (0, 1)])
def test_an_evicted_prefix_returns_and_can_be_sent(llama, gpus, monkeypatch):
    monkeypatch.setitem(tiers.OPERATIONS_PER_BYTE, "cuda", 1)  # so tiny a model is quick to run
    first, *others = (random.Random(seed).choices(range(3, 259), k=25) for seed in range(3))
    with engines.serve(llama[0], gpus, num_blocks=10, max_model_len=32) as llm:
        expected, _ = answer(llm, first)
        begun = len(GPUS[0].log)
        for prompt in others:
            answer(llm, prompt)
        assert answer(llm, first) == (pytest.approx(expected, abs=1e-5), 24)
        assert llm.stats().host_tokens == 24
        waits = [entry.site for entry in GPUS[0].log[begun:] if isinstance(entry, Wait)]
        assert not [site for site in waits if "slots" in site or "copy_stream" in site]

        desk = llm._engine.running.loop.pages
        _, names = desk.offer(block_hashes(Inputs(first), 4), 0)
        salted = block_hashes(Inputs(first, salt="other"), 4)
        for pages in desk.export(names):
            renamed = zip(pages, salted, strict=True)
            desk.accept([page._replace(name=page.name._replace(hash=h)) for page, h in renamed])
        again = llm.submit(first, max_new_tokens=3, logprobs=0, cache_salt="other").result(120)
        assert again.cached_tokens == 24
        assert [each.logprob for each in again.logprobs] == pytest.approx(expected, abs=1e-5)
