from functools import partial

import torch

from shoal.worker.doctor import examination, limits
from shoal.worker.doctor.rates import TrialLoad
from shoal.worker.llm import local_engine
from tests.simulated_cuda.quick_kernels import use_quick_kernels
from tests.simulated_cuda.threads import follower_threads

H100 = {"total_memory": 80 << 30, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}


def test_the_doctor_checks_and_times_two_gpus(monkeypatch):
    for name, value in H100.items():
        monkeypatch.setattr(torch.cuda.get_device_properties(), name, value, raising=False)
    monkeypatch.setitem(examination.SHAPES, "cuda", (300, 64, 96, 1, 4, 2))
    monkeypatch.setitem(examination.LOADS, "cuda", TrialLoad(4, 2, 2, 8, 1))
    monkeypatch.setattr(limits, "GPU_PRODUCT", 8)
    use_quick_kernels(monkeypatch)
    lines = []
    with follower_threads([0, 1]) as launcher:
        start = partial(local_engine.start_engine, launcher=launcher)
        monkeypatch.setattr(local_engine, "start_engine", start)
        settings = {"tensor_parallel": 2, "dtype": "float32", "max_batch_tokens": 8, "threads": 1}
        examination.Examination(lines.append).run(settings, seconds=0.01)
    report = "\n".join(lines)
    assert report.endswith("All checks passed"), report
    for name in "sum over ranks", "one-shot sum", "attention", "CUDA graphs", "answers":
        assert f"ok      {name}" in report
    assert "GPU 3: simulated, compute capability 9.0, 80" in report
    assert "Speed, against 6,705 GB/s" in report
