"""An update captures the graphs again, and a sleep gives the GPUs back."""

import gc

import pytest
import torch

from tests.models import save_tiny_model
from tests.simulated_cuda import engines


def bytes_on_gpus():
    gc.collect()
    return sum(
        x.nbytes for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and x.is_cuda
    )


@pytest.mark.parametrize("gpus", [(0,), (0, 1)])
def test_new_weights_run_in_graphs_after_a_sleep(llama, tmp_path, gpus):
    trained, before = save_tiny_model(tmp_path, seed=1), bytes_on_gpus()
    with engines.serve(llama[0], gpus) as llm:
        engines.assert_same_answers(llm, llama[1], lengths=[5], max_new_tokens=3)
        awake = bytes_on_gpus()
        llm.sleep()
        assert bytes_on_gpus() - before < (awake - before) / 4  # the ranks keep their links
        llm.update_weights((name, value.cuda()) for name, value in trained.named_parameters())
        llm.wake()
        engines.assert_same_answers(llm, trained, lengths=[5], max_new_tokens=3)
        engines.assert_decodes_within(llm, engines.OVERLAPPED)
