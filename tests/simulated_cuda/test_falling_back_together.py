from shoal.worker.devices.cuda import CudaDevice
from shoal.worker.kernels.triton import TritonKernels
from tests.simulated_cuda import engines
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import assert_same_answers, serve
from tests.simulated_cuda.quick_kernels import use_quick_kernels


def test_rank_0_captures_again_without_a_kernel_that_failed_on_rank_1(llama, monkeypatch):
    kernels_at_capture, executor = [], CudaDevice.executor

    def capture(device, rank):
        if rank.collective.rank == 0:
            kernels_at_capture.append(rank.kernels.name)
        return executor(device, rank)

    def plant(patch):
        use_quick_kernels(patch)
        real = TritonKernels.add_rms_norm

        def add_rms_norm(kernels, *arguments):
            return real(kernels, *arguments) * (1.1 if kernels.device.index else 1)

        patch.setattr(TritonKernels, "add_rms_norm", add_rms_norm)

    monkeypatch.setattr(CudaDevice, "executor", capture)
    monkeypatch.setattr(engines, "use_quick_kernels", plant)
    with serve(llama[0], [0, 1]) as llm:
        assert kernels_at_capture == ["triton", "triton (without norms)"]
        assert llm.kernels == "triton (without norms)"
        assert [[c.name for c in own if c.fault] for own in llm.checks] == [[], ["norms"]]
        GPUS[0].log.clear()
        assert_same_answers(llm, llama[1])
        assert Launch("graph") in GPUS[0].log
