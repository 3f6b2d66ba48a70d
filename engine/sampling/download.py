"""A copy to the host that does not wait for work which is queued after it."""

from typing import Any

import torch
from torch import Tensor


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def wait(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return self.read()

    def read(self) -> list[Any]:
        """For a caller who has already waited for something that was queued later."""
        return self._host.tolist()
