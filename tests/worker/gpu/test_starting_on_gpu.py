"""Start-up checks, NCCL's set-up, the one-shot sum and `shoal doctor`, on real GPUs.

Only a process's first group gets the one-shot sum, so those tests run in processes of their own.
"""

import os
import subprocess
import sys

import pytest
import torch

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.collectives.symmetric_memory import joined_by_nvlink
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks import phases
from shoal.worker.ranks.group import RankGroup
from shoal.worker.ranks.launch import ChildProcesses

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; see make test-gpu"),
]
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

ONE_SHOT = """
import os, signal, sys, torch
from transformers import AutoModelForCausalLM
from shoal.engine.errors import Unavailable
from shoal.worker import LLM

prompt, model = [5, 6, 7, 8], AutoModelForCausalLM.from_pretrained(sys.argv[1])
expected = model.generate(torch.tensor([prompt]), max_new_tokens=30)[0, 4:].tolist()
with LLM(sys.argv[1], device="cuda", dtype="float32", tensor_parallel=2, num_blocks=256) as llm:
    for own in llm.checks:
        assert {check.name: check.fault for check in own}["one-shot sum"] is None, own
    assert llm.submit(prompt, max_new_tokens=30).result(120).token_ids == expected
    stream = iter(llm.submit(prompt, max_new_tokens=2000, ignore_eos=True))
    next(stream)
    os.kill(llm._engine.running.ranks.ranks[1].pid, signal.SIGKILL)
    try:
        list(stream)
    except Unavailable:
        torch.cuda.synchronize()  # no kernel is left waiting
        print("released")
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_doctor_finds_nothing_wrong():
    report = python("-m", "shoal.cluster.cli", "doctor", "--seconds", "6")
    print(report)
    assert "Kernels: triton" in report
    assert ("ok      sum over ranks" in report) == (torch.cuda.device_count() > 1)


def test_a_float32_checkpoint_runs_in_bfloat16_and_passes_its_checks(tiny_llama):
    with LLM(tiny_llama, device="cuda", num_blocks=256) as llm:
        assert llm.dtype == torch.bfloat16
        assert {check.fault for check in llm.checks[0]} == {None}


@TWO_GPUS
def test_one_shot_sums_are_right_and_a_death_frees_the_gpu(tiny_llama):
    if not joined_by_nvlink([0, 1]):
        pytest.skip("needs NVLink")
    assert "released" in python("-c", ONE_SHOT, tiny_llama)


@TWO_GPUS
@pytest.mark.parametrize(
    ("variable", "value", "refusal"),
    [
        ("SHOAL_CUDA_GRAPHS", "0", "the ranks differ in SHOAL_CUDA_GRAPHS"),
        ("NCCL_SOCKET_IFNAME", "=absent0", "rank 1"),
    ],
)
def test_a_follower_that_is_set_up_wrongly_is_named(
    tiny_llama, monkeypatch, variable, value, refusal
):
    class SetUpWrongly(ChildProcesses):
        def start(self, specs):
            with monkeypatch.context() as patch:
                patch.setitem(os.environ, variable, value)
                super().start(specs)

    monkeypatch.setattr(phases, "CONNECTING", phases.CONNECTING._replace(limit_s=30))
    settings = EngineSettings(model=tiny_llama, device="cuda", tensor_parallel=2, num_blocks=64)
    with pytest.raises(SetupError, match=refusal):
        RankGroup(settings, Checkpoint.open(settings), launcher=SetUpWrongly())
