"""Stages on simulated GPUs, which hand their steps on through NCCL."""

import pytest

from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import assert_same_answers, checks_of, serve
from tests.worker.driver import random_tokens
from tests.worker.lora import assert_like_peft, save_adapter
from tests.worker.pipelines import save_deep


def test_two_stages_replay_graphs_and_go_on_while_adapters_and_pages_move(tmp_path):
    model = save_deep(tmp_path / "model", "llama", 1)
    adapted = save_adapter(tmp_path / "a", model, target_modules=["v_proj", "lm_head"])
    with serve(tmp_path / "model", (0, 1), stages=2, adapters={"a": str(tmp_path / "a")}) as llm:
        assert checks_of(llm) == {"CUDA graphs": None}
        before = [len(gpu.log) for gpu in GPUS]
        assert_same_answers(llm, model)
        for gpu, start in zip(GPUS[:2], before, strict=False):
            assert Launch("broadcast") in gpu.log[start:]
        beside = llm.submit(random_tokens([20], 259)[0], max_new_tokens=8, ignore_eos=True)
        desk = llm._engine.running.loop.pages
        pages = [page for chunk in desk.export(desk.hottest(1 << 20)) for page in chunk]
        assert pages
        desk.accept(pages)
        assert_like_peft(llm, {"a": adapted, None: model}, tolerance=2e-3, prompts=[[5, 6], [7]])
        assert len(beside.result(120).token_ids) == 8


@pytest.mark.parametrize(("stages", "gpus"), [(2, (0, 1, 2, 3)), (3, (0, 1, 2))])
def test_more_ranks(tmp_path, stages, gpus):
    model = save_deep(tmp_path, "llama", 1, num_hidden_layers=stages)
    with serve(tmp_path, gpus, stages=stages) as llm:
        assert_same_answers(llm, model)
