from types import SimpleNamespace

import pytest

from shoal.worker import LLM
from tests.worker.families import save_case
from tests.worker.lora import save_adapter


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A Llama with tied tables, and PEFT's models of three adapters that lie beside it."""
    root = tmp_path_factory.mktemp("adapters")
    model = save_case(root / "model", "llama")
    ranks = {"a": 3, "b": 18, "c": 64}
    models = {n: save_adapter(root / n, model, seed=r, r=r, lora_alpha=r) for n, r in ranks.items()}
    sources = {name: str(root / name) for name in ranks}
    return SimpleNamespace(folder=root / "model", model=model, models=models, sources=sources)


@pytest.fixture(scope="package")
def llm(tiny):
    with LLM(tiny.folder, threads=2, num_blocks=64, adapters=tiny.sources) as llm:
        yield llm
