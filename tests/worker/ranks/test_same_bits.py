"""However many ranks there are, the logits have the same bits."""

import pytest
import torch

from shoal.worker import LLM
from tests.worker.driver import Driver, random_tokens
from tests.worker.families import CASES, save_case
from tests.worker.threads import ThreadRanks

# Past three ranks, several store one KV head.
NINE_HEADS = {"num_attention_heads": 9, "hidden_size": 108}


def logits(folder, ranks, **settings):
    runner = ThreadRanks(folder, ranks, **settings)
    return torch.cat(Driver(runner, random_tokens([30, 7], runner.vocab_size)).logits())


@pytest.mark.parametrize("case", CASES)
def test_every_family(tmp_path, case):
    save_case(tmp_path, case, **NINE_HEADS)
    expected = logits(tmp_path, 1, dtype="bfloat16")
    for ranks in (2, 5):
        assert torch.equal(logits(tmp_path, ranks, dtype="bfloat16"), expected), ranks


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"quantization": "int8"}], ids=str)
def test_one_to_eight_ranks(tmp_path, settings):
    save_case(tmp_path, "llama, biases", **NINE_HEADS)
    expected = logits(tmp_path, 1, **settings)
    for ranks in range(2, 9):
        assert torch.equal(logits(tmp_path, ranks, **settings), expected), ranks


def test_processes_that_share_memory_give_one_answer_and_one_fingerprint(tmp_path):
    """They run the library's own pass. OLMo 2's has the most exchanges."""
    save_case(tmp_path, "olmo2", **NINE_HEADS, intermediate_size=700)
    [prompt], seen = random_tokens([400], 259), []  # long enough that a gather takes several rounds
    for ranks in (1, 4):
        with LLM(tmp_path, tensor_parallel=ranks, threads=1, num_blocks=64) as llm:
            options = {"temperature": 1, "seed": 1, "logprobs": 2, "prompt_logprobs": 0}
            result = llm.submit(prompt, max_new_tokens=24, ignore_eos=True, **options).result()
            seen.append((result.logprobs, result.prompt_logprobs, llm.system_fingerprint))
    assert seen[0] == seen[1]
