import pytest
from transformers import AutoModelForCausalLM

from shoal.worker import LLM


@pytest.fixture(scope="module")
def llm(tiny_llama):
    """Two ranks, a small pool and a small step, so that every test meets chunks and preemption."""
    settings = {"block_size": 4, "num_blocks": 16, "max_batch_tokens": 7, "threads": 1}
    with LLM(tiny_llama, dtype="float32", tensor_parallel=2, **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def model(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager").eval()


@pytest.fixture
def single(llm):
    return dict(llm.tokenizer("one two one two one", return_tensors="pt"))


@pytest.fixture
def padded(llm):
    prompts = ["one two one two one", "three", "a b a b a"]
    return dict(llm.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left"))
