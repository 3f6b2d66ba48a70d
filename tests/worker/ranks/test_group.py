"""Ranks as real processes."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import fields

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import RankLost
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.commands import RunStep, decode_command, encode_command
from shoal.worker.ranks.group import RankGroup
from shoal.worker.ranks.launch import ChildProcesses
from shoal.worker.ranks.spec import Placement
from shoal.worker.startup import start_engine
from tests.worker.driver import Driver, assert_matches
from tests.worker.families import save_family

UNGUARDED_SCRIPT = """
import sys
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup

settings = EngineSettings(model=sys.argv[1], device="cpu", tensor_parallel=2, threads=1)
ranks = RankGroup(settings, Checkpoint.open(settings))
print(ranks.ranks[1].pid, "transformers.modeling_utils" in sys.modules, flush=True)
input()
"""


class TwoNodes(ChildProcesses):
    def place(self, size):
        return [Placement(node=f"node-{rank}") for rank in range(size)]


def start(folder, ranks=1, *, launcher=None, progress=None, **options):
    options = {"device": "cpu", "threads": 1, "tensor_parallel": ranks} | options
    settings = EngineSettings(model=str(folder), **options)
    checkpoint = Checkpoint.open(settings)
    return closing(RankGroup(settings, checkpoint, launcher=launcher, progress=progress))


def has_ended(pid, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def test_three_ranks_match_transformers_and_a_death_is_reported(tiny_llama):
    lines = []
    with start(tiny_llama, 3, progress=lines.append) as group:
        assert [rank.kv_heads for rank in group.ranks] == [1, 1, 1]
        assert sum("memory budget" in line for line in lines) == 3
        os.kill(group.ranks[1].pid, signal.SIGINT)
        assert_matches(group, AutoModelForCausalLM.from_pretrained(tiny_llama))
        group.check()

        os.kill(group.ranks[2].pid, signal.SIGKILL)
        assert has_ended(group.ranks[2].pid)
        with pytest.raises(RankLost):
            Driver(group, [[5, 6]]).logits()
        with pytest.raises(RankLost, match="rank"):
            group.check()
    assert has_ended(group.ranks[1].pid)


def test_a_stock_model_across_nodes_and_a_close_that_wakes_a_stuck_step(tmp_path):
    model = save_family(tmp_path, "mixtral", num_local_experts=3, hidden_act="relu")
    with ThreadPoolExecutor(1) as thread, start(tmp_path, 2, launcher=TwoNodes()) as group:
        assert [(rank.node, rank.kv_heads) for rank in group.ranks] == [
            ("node-0", 2),
            ("node-1", 1),
        ]
        assert_matches(group, model)
        os.kill(group.ranks[1].pid, signal.SIGSTOP)
        step = thread.submit(Driver(group, [[5, 6]]).logits)
        with pytest.raises(TimeoutError):
            step.result(0.3)
        group.close()
        assert isinstance(step.exception(30), RankLost)
    assert has_ended(group.ranks[1].pid)


def test_followers_of_an_unguarded_script_end_when_it_is_killed(tiny_llama, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, tiny_llama], text=True, **pipes) as leader:
        pid, imported_modeling_code = leader.stdout.readline().split()
        leader.kill()
    assert has_ended(int(pid))
    assert imported_modeling_code == "False"


def test_a_plan_that_cannot_fit_fails_before_weights_load_and_leaves_nothing(
    tiny_llama, monkeypatch
):
    monkeypatch.setattr("shoal.worker.loading.weights.Weights.read", None)
    before = psutil.Process().children()
    with pytest.raises(SetupError, match="not enough memory"):
        start(tiny_llama, 2, num_blocks=10**10)
    assert set(psutil.Process().children()) <= set(before)


def test_too_few_gpus(tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SetupError, match="need a GPU each"):
        start(tiny_llama, torch.cuda.device_count() + 1, device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_cuda_that_fails_says_why(tiny_llama):
    with pytest.raises(SetupError, match=r"CUDA failed \(torch .* says: \w+"):
        start(tiny_llama, device="cuda")


def test_an_assistant_keeps_to_the_threads_of_rank_0(tiny_llama, monkeypatch):
    monkeypatch.setattr("shoal.worker.devices.host.host_cores", lambda: 8)
    settings = EngineSettings(model=tiny_llama, num_blocks=8, assistant_models={"a": tiny_llama})
    engine = start_engine(settings, lambda _: None, replicas_on_host=4)
    engine.close()
    assert engine.ranks.threads == engine.loop.factory._assistants["a"]._engine._runner.threads == 2


def test_the_pool_is_untouched_until_it_is_used(tiny_llama):
    before = psutil.Process().memory_info().rss
    with start(tiny_llama, kv_memory="1GiB"):
        assert psutil.Process().memory_info().rss - before < 100 << 20


def test_a_plan_survives_the_wire(tiny_llama):
    with start(tiny_llama) as group:
        driver = Driver(group, [[5, 6, 7], [8, 9]], sources=[[3], [4, 4]])
    for copies in ([], [(1, 2), (3, 4)]):
        plan = driver.plan({0: range(1, 3), 1: range(2)}, copies)
        received = decode_command(encode_command(RunStep.of(plan))).plan()
        for field in fields(plan):
            ours, theirs = getattr(plan, field.name), getattr(received, field.name)
            np.testing.assert_array_equal(ours, theirs, strict=True)
