"""`speculation: auto` on a GPU."""

from itertools import count

import pytest

from shoal.engine.decoding.drafting.governor import Governor
from shoal.worker import startup
from tests.models import save_tiny_model
from tests.simulated_cuda.device.gpu import GPUS, Wait
from tests.simulated_cuda.engines import Cost, budget, serve


@pytest.fixture(autouse=True)
def _every_step_takes_as_long(monkeypatch):
    monkeypatch.setattr(startup, "Governor", lambda *given: Governor(*given, count().__next__))


@pytest.fixture(scope="module")
def monotone(tmp_path_factory):
    """All its logits are equal, so greedy search writes token 0 for ever."""
    model = save_tiny_model(folder := tmp_path_factory.mktemp("monotone"))
    model.lm_head.weight.data.zero_()
    model.save_pretrained(folder)
    return folder


def repeat(llm):
    assert llm.submit([0] * 7, max_new_tokens=24, ignore_eos=True).result(120).token_ids == [0] * 24


def test_a_step_waits_once_and_overlaps_unless_it_has_a_draft(monotone):
    with serve(monotone, deterministic=True) as llm:
        with budget(Cost(launches=18, waits=1, stalls=0)):
            llm.submit([5, 6, 7], max_new_tokens=8, temperature=1.0, seed=1).result(120)
        GPUS[0].log.clear()
        before = llm.stats().steps
        repeat(llm)
        num_waits = sum(isinstance(entry, Wait) for entry in GPUS[0].log)
        assert num_waits <= llm.stats().steps - before < 14
        assert llm.stats().accepted_tokens > 10


def test_kernels_that_do_not_repeat_get_no_drafts(monotone):
    with serve(monotone) as llm:
        repeat(llm)
        assert not llm.stats().drafted_tokens
