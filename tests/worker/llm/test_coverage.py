"""Every option of the installed transformers is honoured, refused by name, or a hint."""

import inspect
import re
from pathlib import Path

import pytest
from transformers import GenerationConfig, GenerationMixin

from shoal.engine.options.foreign import EXECUTION_HINTS, REFUSED, TENSOR_OUTPUTS
from shoal.engine.options.model import Options
from shoal.worker import LLM

ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)
FIELDS = {name for name in vars(GenerationConfig()) if name[0] != "_"} - {"transformers_version"}
THEIRS = {*FIELDS, *ARGUMENTS, "tokenizer", "assistant_tokenizer", "trust_remote_code"} - {
    "self",
    "kwargs",
}


def documented(heading):
    page = (Path(__file__).parents[3] / "docs" / "options.md").read_text()
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(first_cells) or section))


def test_generate_has_transformers_signature():
    assert list(inspect.signature(LLM.generate).parameters) == ARGUMENTS


def test_the_docs_give_every_option_one_fate():
    everywhere, in_python = documented("Honoured everywhere"), documented("Honoured in Python")
    assert everywhere == Options.model_fields.keys() - {"assistant_early_exit"}
    assert in_python == (THEIRS - everywhere - REFUSED.keys() - EXECUTION_HINTS) >= TENSOR_OUTPUTS
    assert documented("Refused") == REFUSED.keys()
    assert documented("Execution hints") == EXECUTION_HINTS


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama) as llm:
        yield llm


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_option_and_the_reason(llm, single, name):
    value = 0.5 if name == "assistant_ensemble_weight" else 2
    with pytest.raises(ValueError, match=re.escape(f"{name} is not supported: {REFUSED[name]}")):
        llm.generate(**single, **{name: value})


def test_hints_change_nothing(llm, single):
    hints = {"use_cache": False, "cache_implementation": "paged", "prefill_chunk_size": 2}
    assert llm.generate(**single, **hints, synced_gpus=True).equal(llm.generate(**single))
