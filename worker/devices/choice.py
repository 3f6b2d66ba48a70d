"""The device that the settings name."""

from shoal.worker.devices.availability import require_cuda
from shoal.worker.devices.cpu import Device
from shoal.worker.devices.cuda import CudaDevice


def open_device(kind: str, index: int) -> Device:
    if kind == "cpu":
        return Device()
    require_cuda()
    return CudaDevice(index)
