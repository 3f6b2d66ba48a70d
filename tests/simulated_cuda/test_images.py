"""Images give transformers' answers, and the decodes after them run in graphs."""

import pytest

from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import checks_of, serve
from tests.vision_models import CHATS, save_vision_model
from tests.worker.vision.test_families import answers, assert_like_transformers


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("qwen3_vl", [0, 1]),
        ("qwen3_5", [0]),
        ("gemma3", [0, 1]),
        ("gemma4, per-layer inputs", [0]),
        ("mistral3, stock", [0]),
        ("smolvlm", [0]),
    ],
)
def test_a_family_with_images(tmp_path, name, gpus):
    oracle, chats = save_vision_model(tmp_path, name), CHATS[::2]
    with serve(tmp_path, gpus, max_model_len=256, max_batch_tokens=16) as llm:
        assert checks_of(llm) == {"CUDA graphs": None}
        assert_like_transformers(answers(llm, chats), oracle, chats)
        assert llm.stats().encoded_images == 2
        log = GPUS[0].log
        after_images = log[len(log) - log[::-1].index(Launch("attention_kernel")) :]
        assert after_images.count(Launch("graph")) >= 5
