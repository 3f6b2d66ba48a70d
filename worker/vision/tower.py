"""A loaded vision tower, and the features that it has made. Only rank 0 has one."""

import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

import safetensors.numpy
import torch
from torch import Tensor

from shoal.engine.errors import InvalidRequest, Overloaded, ShoalError
from shoal.engine.images import files
from shoal.engine.images.placed import PlacedImage
from shoal.engine.plan import Capacity, Ints
from shoal.worker.devices.openmp import torch_on_one_thread
from shoal.worker.models.stock.attention import attending
from shoal.worker.vision.families.interface import ImageFamily, TowerPass
from shoal.worker.vision.operations import CpuTowerOperations, TowerOperations, spend
from shoal.worker.vision.slicing import SlicedWork, Spend

_SLICES_IN_A_STEP = 4  # so that a slice and a step of decodes take less than a full step


class VisionTower:
    """A `Tower`. `token_cost` is the decoder's multiplications for a token, on this rank."""

    def __init__(
        self,
        model: Any,
        family: ImageFamily,
        operations: TowerOperations,
        feature_shape: tuple[int, int],
        token_cost: int,
    ) -> None:
        self._model, self.family, self._operations = model, family, operations
        self._feature_shape, self._token_cost = feature_shape, token_cost
        self._device, self._dtype = operations.kernels.device, operations.kernels.activation_dtype
        self._reading = threading.Lock()
        self.features, self._budget = torch.empty(0), 0  # until `attach`

    def attach(self, capacity: Capacity) -> None:
        self._budget = self._token_cost * capacity.max_batch_tokens // _SLICES_IN_A_STEP
        shape = (capacity.feature_slots, *self._feature_shape)
        if self.features.shape != shape:
            # A host's page costs nothing until it is written, and a GPU rehearses on these.
            blank = torch.empty if self._device.type == "cpu" else torch.zeros
            with torch.inference_mode(False):  # any thread may write it later, in any mode
                self.features = blank(shape, dtype=self._dtype, device=self._device)

    def start(self, image: PlacedImage, slots: Ints) -> SlicedWork:
        read, encode = partial(self._read, image), partial(self._encode, slots)
        return SlicedWork(self._reading, read, encode, self._budget)

    def _read(self, image: PlacedImage) -> list[TowerPass]:
        try:
            if image.is_processed:
                passes = self.family.passes(safetensors.numpy.load(image.data))
            else:
                passes = self.family.passes(self.family.process(files.decode(image.data)))
        except Exception as error:
            raise InvalidRequest(f"an image cannot be read: {error!s:.200}") from error
        if (count := sum(each.num_tokens for each in passes)) != image.num_tokens:
            raise InvalidRequest(
                f"the image processor makes {count} tokens of an image that has "
                f"{image.num_tokens} in the prompt"
            )
        return passes

    def _encode(self, slots: Ints, passes: list[TowerPass], spending: Spend) -> None:
        spend.set(spending)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own current device
        # torch's rounding can depend on how it divides an operation among its threads.
        alone = isinstance(self._operations, CpuTowerOperations)
        threads = torch_on_one_thread() if alone else nullcontext()
        try:
            with torch.inference_mode(), threads, attending(self._operations.attend):
                for each in passes:
                    own, slots = slots[: each.num_tokens], slots[each.num_tokens :]
                    rows = torch.tensor(own).long().to(self._device)
                    self.features.index_copy_(0, rows, self._features_of(each))
        except torch.AcceleratorError:
            raise
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise Overloaded("there is no memory to encode an image of this size") from error
        except Exception as error:
            raise ShoalError(f"an image could not be encoded: {error!r:.300}") from error

    def _features_of(self, tower_pass: TowerPass) -> Tensor:
        """[tokens, 1 + deep layers, hidden]"""
        tensors = {
            name: torch.tensor(array).to(self._device) for name, array in tower_pass.arrays.items()
        }
        output = self._model.get_image_features(**tensors, return_dict=True)
        parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        joined = [part if isinstance(part, Tensor) else torch.cat([*part]) for part in parts]
        rows = [part.reshape(tower_pass.num_tokens, -1) for part in joined]
        return torch.stack(rows, 1).to(self._dtype)
