"""The numbers come from the Triton kernels themselves, and followers are processes."""

import pytest

from shoal.worker import LLM
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import SMALL, assert_same_answers, no_compilation
from tests.worker.driver import random_tokens
from tests.worker.families import save_case

# The interpreter takes milliseconds for each tile.
SMALLEST = SMALL | {"max_batch_tokens": 4}
NARROW = {"num_hidden_layers": 1, "hidden_size": 30, "intermediate_size": 32, "head_dim": 4}
ONE_LAYER = {
    "llama4_text": {"no_rope_layers": [1], "num_local_experts": 2, "num_experts_per_tok": 1}
}


@pytest.mark.parametrize(("case", "kernels"), [("mistral", "triton"), ("llama4_text", "auto")])
def test_graphs_of_the_default_kernels_give_transformers_answers(
    tmp_path, monkeypatch, case, kernels
):
    """Kernels that are named skip their trials, which are slow here."""
    monkeypatch.setenv("SHOAL_KERNELS", kernels)
    model = save_case(tmp_path, case, **NARROW | ONE_LAYER.get(case, {}))
    with LLM(tmp_path, **SMALLEST) as llm, no_compilation():
        assert_same_answers(llm, model, lengths=(10, 2, 3), max_new_tokens=4)
        assert llm._engine.running.ranks.kernels_name == "triton"
    assert Launch("graph") in GPUS[0].log


def test_deterministic_answers_have_the_same_bits_on_one_rank_and_on_three(tmp_path, monkeypatch):
    """OLMo 2 has the most exchanges between ranks."""
    monkeypatch.setenv("SHOAL_KERNELS", "triton")
    model = save_case(tmp_path, "olmo2", **NARROW)
    prompts, answers = random_tokens([7, 2], model.config.vocab_size), []
    options = {"max_new_tokens": 4, "temperature": 1.0, "seed": 7, "logprobs": 5}
    for ranks in 1, 3:
        with LLM(tmp_path, **SMALLEST, deterministic=True, tensor_parallel=ranks) as llm:
            results = llm.generate_batch(prompts, ignore_eos=True, progress_bar=False, **options)
            answers.append([(result.token_ids, result.logprobs) for result in results])
            assert_same_answers(llm, model, lengths=[3], max_new_tokens=2)
    assert answers[0] == answers[1]
