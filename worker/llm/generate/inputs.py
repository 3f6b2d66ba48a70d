"""Reads `generate()`'s padded tensors as prompts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal.engine.decoding.generation import Prompt
from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import Inputs
from shoal.engine.options.model import Options
from shoal.engine.prompt_forms import Encoded

TENSOR_ARGUMENTS = (
    "input_ids",
    "attention_mask",
    "decoder_input_ids",
    "decoder_attention_mask",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
)


@dataclass(frozen=True, slots=True)
class Padded:
    ids: Tensor  # [batch, length]
    mask: Tensor

    @classmethod
    def of(cls, name: str, ids: Any, mask: Any = None) -> "Padded":
        ids = torch.as_tensor(ids)
        if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
            raise InvalidRequest(
                f"{name} must be a non-empty [batch, length] tensor of token ids, "
                f"not {ids.dtype} of shape {list(ids.shape)}"
            )
        mask = torch.ones_like(ids) if mask is None else torch.as_tensor(mask, device=ids.device)
        if mask.shape != ids.shape:
            raise InvalidRequest(
                f"{name} has shape {list(ids.shape)}, but its attention mask {list(mask.shape)}"
            )
        return cls(ids.long(), mask.long())

    def attended(self) -> list[list[int]]:
        return [row[keep != 0].tolist() for row, keep in zip(self.ids, self.mask, strict=True)]


@dataclass(frozen=True, slots=True)
class PaddedInputs:
    decoder: Padded
    encoder: Padded | None
    negative: Padded | None

    def prompts(self, salt: str | None) -> list[Prompt]:
        shown = self.decoder.ids.tolist()
        given = self.encoder.ids.tolist() if self.encoder else shown
        sources = self.encoder.attended() if self.encoder else [[] for _ in shown]
        inputs = [Inputs(*row, salt) for row in zip(self.decoder.attended(), sources, strict=True)]
        prompts = list(map(Prompt, inputs, shown, given))
        if self.negative is None:
            return prompts
        negatives = self.negative.attended()
        return [
            replace(p, negative_ids=negatives[i % len(negatives)]) for i, p in enumerate(prompts)
        ]


def read_inputs(
    tensors: dict[str, Any], options: Options, start_ids: list[int] | None, has_encoder: bool
) -> PaddedInputs:
    """`start_ids` gives each row a `decoder_start_token_id` of its own."""
    ids, mask = tensors["input_ids"], tensors["attention_mask"]
    if ids is None:
        if options.bos_token_id is None:
            raise InvalidRequest("with no input_ids, bos_token_id has to be set")
        ids = [[options.bos_token_id]] * (1 if mask is None else len(mask))
    given = Padded.of("input_ids", ids, mask)
    pad = options.pad_token_id
    if (
        mask is None
        and pad is not None
        and pad not in (options.eos_token_id or [])
        and not has_encoder
    ):
        given = Padded(given.ids, given.ids.ne(pad).long())
    batch = len(given.ids)
    negative = None
    if (negative_ids := tensors["negative_prompt_ids"]) is not None:
        negative = Padded.of(
            "negative_prompt_ids", negative_ids, tensors["negative_prompt_attention_mask"]
        )
        if len(negative.ids) not in (1, batch):
            raise InvalidRequest(f"negative_prompt_ids needs 1 or {batch} rows")
    if has_encoder:
        return PaddedInputs(_decoder_prompts(tensors, options, start_ids, given), given, negative)
    if tensors["decoder_input_ids"] is not None:
        raise InvalidRequest("decoder_input_ids needs an encoder-decoder model")
    return PaddedInputs(given, None, negative)


def _decoder_prompts(
    tensors: dict[str, Any], options: Options, start_ids: list[int] | None, source: Padded
) -> Padded:
    batch = len(source.ids)
    if start_ids is None:
        start_ids = [Encoded.start_token(options)] * batch
    result = starts = Padded.of("decoder_start_token_id", source.ids.new_tensor(start_ids)[:, None])
    if (ids := tensors["decoder_input_ids"]) is not None:
        result = Padded.of("decoder_input_ids", ids, tensors["decoder_attention_mask"])
    if not len(result.ids) == len(starts.ids) == batch:
        raise InvalidRequest(f"decoder_input_ids and decoder_start_token_id need {batch} rows")
    if (result.ids[:, :1] != starts.ids).all():
        return Padded(
            torch.cat([starts.ids, result.ids], 1), torch.cat([starts.mask, result.mask], 1)
        )
    return result
