"""Each way to run a model gives transformers' answers, at a known cost for each step."""

import pytest
import torch

from shoal.worker.formats.int8 import Int8
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import (
    OVERLAPPED,
    assert_decodes_within,
    assert_same_answers,
    checks_of,
    notes_of,
    serve,
)
from tests.worker.families import CASES, save_case, save_family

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
        GPUS[0].log.clear()
        assert_same_answers(llm, model)
        assert Launch("attention_kernel") not in GPUS[0].log
        assert_decodes_within(llm, OVERLAPPED)


_LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 128,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "short_mscale": 1.2,
    "long_mscale": 1.4,
}
# But for the first, each would wait in transformers' own code, or changes logits after its head.
STOCK = {
    "gpt_neox": {"num_key_value_heads": 6},
    "gpt2": {},
    "cohere": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "logit_scale": 0.5},
    "phimoe": {"num_local_experts": 3, "rope_parameters": _LONG_ROPE},
}


@pytest.mark.parametrize(
    ("family", "gpus"), [("gpt_neox", [0, 1]), ("gpt2", [0]), ("cohere", [0]), ("phimoe", [0, 1])]
)
def test_stock_modules(tmp_path, family, gpus):
    model = save_family(tmp_path, family, **STOCK[family])
    with serve(tmp_path, gpus) as llm:
        assert (checks_of(llm), notes_of(llm)) == ({"CUDA graphs": None}, [])
        GPUS[0].log.clear()
        assert_same_answers(llm, model)
        assert Launch("attention_kernel") not in GPUS[0].log
        assert_decodes_within(llm, OVERLAPPED)


def test_stock_experts_with_biases_and_a_gate_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.worker.models.architecture_of", lambda config: None)
    model = save_case(tmp_path, "gpt_oss")
    with serve(tmp_path, max_batch_tokens=4) as llm:
        assert Launch("grouped_kernel") in GPUS[0].log
        assert_same_answers(llm, model, lengths=(11, 3))
        assert_decodes_within(llm, OVERLAPPED)


@pytest.mark.parametrize(("family", "gpus"), [("t5", [0]), ("bart", [0, 1])])
def test_an_encoder_decoder(tmp_path, family, gpus):
    model = save_family(tmp_path, family)
    with serve(tmp_path, gpus, max_batch_tokens=24) as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, OVERLAPPED)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "olmoe"])  # the second has stock experts
def test_int8(tmp_path, family):
    experts = {"num_experts": 3, "num_experts_per_tok": 2} if family == "olmoe" else {}
    model, int8 = save_family(tmp_path, family, **experts), Int8(torch.float32)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not name.endswith("mlp.gate.weight"):
            rows = weight.flatten(0, -2)
            rows.copy_(int8.encode(rows).decode(torch.float32))
    with serve(tmp_path, quantization="int8") as llm:
        assert_same_answers(llm, model)
        assert_decodes_within(llm, OVERLAPPED)
