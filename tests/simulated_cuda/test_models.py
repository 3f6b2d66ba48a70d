"""Each way to run a model gives transformers' answers, at a known cost for each step."""

import pytest
import torch

from shoal.worker.formats.int8 import Int8
from tests.simulated_cuda.engines import (
    OVERLAPPED,
    Cost,
    assert_decodes_within,
    assert_same_answers,
    serve,
)
from tests.worker.families import CASES, save_case, save_family

one_and_two_ranks = pytest.mark.parametrize("gpus", [[0], [0, 1]], ids=len)


# Between them they have every body, and so every exchange between ranks.
DIVIDED = """
llama olmo2 gpt_oss llama4_text deepseek_v3 gemma4_text qwen3_next nemotron_h granitemoehybrid lfm2
"""


@pytest.mark.parametrize(
    ("case", "ranks"), [*((case, 1) for case in CASES), *((case, 2) for case in DIVIDED.split())]
)
def test_a_fused_family(tmp_path, case, ranks):
    model = save_case(tmp_path, case)
    with serve(tmp_path, list(range(ranks))) as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, OVERLAPPED)


@one_and_two_ranks
def test_stock_modules(tmp_path, gpus):
    model = save_family(tmp_path, "gpt_neox", num_key_value_heads=6)
    with serve(tmp_path, gpus) as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, Cost(launches=92, waits=1, stalls=0))


@one_and_two_ranks
def test_a_mixture_of_experts_on_stock_modules(tmp_path, gpus):
    """Each of its two layers waits twice, to count the tokens of each expert."""
    model = save_family(tmp_path, "mixtral", num_local_experts=4, hidden_act="relu")
    with serve(tmp_path, gpus) as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, Cost(launches=161, waits=5, stalls=4))


@pytest.mark.parametrize(("family", "gpus"), [("t5", [0]), ("bart", [0, 1])])
def test_an_encoder_decoder(tmp_path, family, gpus):
    model = save_family(tmp_path, family)
    with serve(tmp_path, gpus, max_batch_tokens=32) as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, Cost(launches=78, waits=1, stalls=0))


@torch.no_grad()
def test_int8(tmp_path):
    model, int8 = save_family(tmp_path, "llama"), Int8(torch.float32)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.copy_(int8.encode(weight).decode(torch.float32))
    with serve(tmp_path, quantization="int8") as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, OVERLAPPED)
