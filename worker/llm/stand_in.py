"""What scripts and libraries that were written for a transformers model ask of an `LLM`."""

from typing import Any, Self

import torch

from shoal.engine.errors import SetupError


class ModelStandIn:
    input_modalities = output_modalities = ("text",)
    device: torch.device
    dtype: torch.dtype

    def can_generate(self) -> bool:
        return True

    def compute_transition_scores(
        self,
        sequences: torch.Tensor,
        scores: tuple[torch.Tensor, ...],
        beam_indices: torch.Tensor | None = None,
        normalize_logits: bool = False,
    ) -> torch.Tensor:
        from transformers import GenerationMixin  # slow to import

        compute: Any = GenerationMixin.compute_transition_scores  # it reads only `self.config`
        result: torch.Tensor = compute(self, sequences, scores, beam_indices, normalize_logits)
        return result

    def eval(self) -> Self:
        """It is never in any other mode."""
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """It takes only the device and dtype that it has."""
        probe = torch.empty(0, device=self.device, dtype=self.dtype)
        if probe.to(*args, **kwargs) is not probe:
            raise SetupError(
                f"this LLM is {self.dtype} on {self.device} and cannot move; "
                "give device= and dtype= when loading it"
            )
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | str | torch.device | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def half(self) -> Self:
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        return self.to(torch.bfloat16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def _prepare_generation_config(self, generation_config: Any, **kwargs: Any) -> Any:
        from shoal.worker.models.stock.internals import prepare_generation_config

        return prepare_generation_config(self, generation_config, kwargs)
