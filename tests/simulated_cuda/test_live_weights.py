"""An update captures the graphs again, and a sleep gives the GPUs back."""

import pytest
import torch

from tests.models import save_tiny_model
from tests.simulated_cuda import engines


@pytest.mark.parametrize("gpus", [(0,), (0, 1)])
def test_new_weights_run_in_graphs_after_a_sleep(llama, tmp_path, gpus):
    trained = save_tiny_model(tmp_path, seed=1)
    with engines.serve(llama[0], gpus) as llm:
        engines.assert_same_answers(llm, llama[1], lengths=[5], max_new_tokens=3)
        awake = [torch.cuda.memory_reserved(gpu) for gpu in gpus]
        llm.sleep()
        for gpu, held in zip(gpus, awake, strict=True):
            assert torch.cuda.memory_reserved(gpu) < held / 100
        llm.update_weights((name, value.cuda()) for name, value in trained.named_parameters())
        llm.wake()
        engines.assert_same_answers(llm, trained, lengths=[5], max_new_tokens=3)
        engines.assert_decodes_within(llm, engines.OVERLAPPED)
