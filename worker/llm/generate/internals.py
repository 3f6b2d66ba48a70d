"""Hidden states and attention weights, which paged kernels never hold.

They come from running the chosen tokens once more through transformers' own model. It is loaded
whole, in this process, the first time that somebody asks.
"""

import inspect
import threading
from collections import defaultdict
from typing import Any

import torch
import transformers

from shoal.engine.errors import InvalidRequest
from shoal.worker.llm.generate.inputs import PaddedInputs
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.config import quantization_of
from shoal.worker.models.text_decoders import WRAPPERS


class Internals:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint, self._device, self._dtype = checkpoint, device, dtype
        self._lock = threading.Lock()
        self._model: Any = None

    @torch.no_grad()
    def replay(
        self,
        inputs: PaddedInputs,
        width: int,
        tokens: list[list[int]],
        parents: list[list[int]],
        config: transformers.GenerationConfig,
    ) -> dict[str, Any]:
        """The output class's fields. Each step after the first feeds one row of `tokens`, after
        beams have changed places as `parents` says."""
        wanted = {
            "output_attentions": bool(config.output_attentions),
            "output_hidden_states": bool(config.output_hidden_states),
        }

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device).repeat_interleave(width, 0)

        with self._lock:
            model, fields, source = self._load(), {}, {}
            if inputs.encoder is not None:
                ids, mask = (
                    inputs.encoder.ids.to(self._device),
                    inputs.encoder.mask.to(self._device),
                )
                encoded = model.get_encoder()(input_ids=ids, attention_mask=mask, **wanted)
                fields = {
                    f"encoder_{name}": encoded.get(name) for name in ("attentions", "hidden_states")
                }
                source = {
                    "encoder_outputs": (widened(encoded[0]),),
                    "attention_mask": widened(mask),
                }
            accepted = inspect.signature(model.forward).parameters
            cache_name = "cache" if "cache" in accepted else "past_key_values"  # by version
            prefix = "decoder_" if source else ""
            ids, mask = widened(inputs.decoder.ids), widened(inputs.decoder.mask)
            cache, steps = None, defaultdict(list)
            for step in range(len(tokens) + 1):
                given = {
                    f"{prefix}input_ids": ids,
                    f"{prefix}attention_mask": mask,
                    cache_name: cache,
                }
                if not source and "position_ids" in accepted:
                    given["position_ids"] = ((mask.cumsum(1) - 1) * mask)[:, -ids.shape[1] :]
                output = model(**given, **source, **wanted, use_cache=True)
                for name in (f"{prefix}attentions", f"{prefix}hidden_states", "cross_attentions"):
                    if output.get(name):
                        steps[name].append(output[name])
                if step < len(tokens):
                    cache = output[cache_name]
                    if parents:
                        cache.reorder_cache(ids.new_tensor(parents[step]))
                    ids = ids.new_tensor(tokens[step])[:, None]
                    mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
        return fields | {name: tuple(values) for name, values in steps.items()}

    def _load(self) -> Any:
        if self._model is None:
            checkpoint = self._checkpoint
            if checkpoint.config.model_type in WRAPPERS or quantization_of(checkpoint.config):
                raise InvalidRequest(
                    "output_attentions and output_hidden_states cannot be used with a checkpoint "
                    "that is quantized, or also takes images or sound"
                )
            seq2seq = checkpoint.config.is_encoder_decoder
            auto: Any = (
                transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
            )
            with checkpoint.as_overridden() as folder:
                model = auto.from_pretrained(
                    folder,
                    dtype=self._dtype,
                    attn_implementation="eager",
                    trust_remote_code=checkpoint.trust_remote_code,
                )
            checkpoint.check_unchanged()
            self._model = model.to(self._device)
        return self._model
