"""Pipelines whose followers are threads, on the real transports."""

from contextlib import contextmanager
from functools import partial

import pytest

from shoal.worker import LLM
from shoal.worker.llm import local_engine
from shoal.worker.ranks.spec import Placement
from tests.models import TINY
from tests.simulated_cuda.threads import follower_threads
from tests.worker.families import CASES, save_case

SMALL = {"block_size": 4, "max_batch_tokens": 32, "threads": 1, "max_model_len": 128}
_BY_LAYER = ("layer_types", "no_rope_layers", "hybrid_override_pattern")


def save_deep(folder, case, times=2, **overrides):
    """The case's layers several times over, so that as many stages have attention."""
    own = TINY | CASES[case]
    deeper = {key: own[key] * times for key in (*_BY_LAYER, "num_hidden_layers") if key in own}
    return save_case(folder, case, **deeper | overrides)


@contextmanager
def launcher_of(count, per_node=None):
    """With `per_node`, the ranks take themselves to be on separate nodes."""
    with follower_threads([0] * count) as launcher:
        if per_node:
            launcher.place = lambda size: [Placement(node=str(r // per_node)) for r in range(size)]
        yield launcher


@contextmanager
def divided(folder, stages=1, ranks=1, per_node=None, **settings):
    """An `LLM` with `ranks` in each stage."""
    layout = {"pipeline_parallel": stages, "tensor_parallel": ranks, "device": "cpu"}
    with launcher_of(stages * ranks, per_node) as launcher:
        with pytest.MonkeyPatch.context() as patch:
            start = partial(local_engine.start_engine, launcher=launcher)
            patch.setattr(local_engine, "start_engine", start)
            llm = LLM(folder, **layout | SMALL | settings)
        with llm:
            yield llm
