"""One call of `generate()`: from its arguments to jobs, and from their results to its tensors."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import stopping_criteria as stock

from shoal.engine.decoding.generation import Hooks, Recording
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options, with_stop_merged
from shoal.engine.sampling.processors import merged
from shoal.worker.llm.generate.arguments import config_options, plain, take_hooks
from shoal.worker.llm.generate.healing import heal
from shoal.worker.llm.generate.images import ProcessedImages
from shoal.worker.llm.generate.inputs import TENSOR_ARGUMENTS, read_inputs
from shoal.worker.llm.generate.internals import Internals
from shoal.worker.llm.handle import Choice, Handle
from shoal.worker.llm.local_engine import LocalEngine

# The only two of transformers' global defaults that are not "off".
_DEFAULT_TOP_K = 50
_DEFAULT_NEW_TOKENS = 20
_NOT_WITH_IMAGES = ("token_healing", "output_attentions", "output_hidden_states")


class GenerateCall:
    def __init__(
        self,
        engine: LocalEngine,
        defaults: GenerationConfig,
        given: GenerationConfig | None,
        arguments: dict[str, Any],
    ) -> None:
        self._engine = engine
        checkpoint = engine.running.checkpoint
        tensors = {name: arguments.pop(name, None) for name in TENSOR_ARGUMENTS}
        arguments.pop("labels", None)  # a whole batch may be passed; transformers drops them too
        self._images = ProcessedImages(
            arguments, checkpoint.config, lambda: engine.running.ranks.tower
        )
        tokenizer = arguments.pop("tokenizer", None)
        self._tokenizer = checkpoint.tokenizer if tokenizer is None else tokenizer
        self._config, extras = _resolve(defaults, given, with_stop_merged(arguments))
        values = config_options(self._config, defaults, engine.running.ranks.vocab_size) | extras
        self._hooks = replace(take_hooks(values, engine), wants_text=False)
        self._has_encoder = bool(checkpoint.config.is_encoder_decoder)
        start_ids = (
            values.pop("decoder_start_token_id")
            if isinstance(values.get("decoder_start_token_id"), list)
            else None
        )
        self._options = self._settle(Options.parse(plain(values)))
        self._inputs = read_inputs(tensors, self._options, start_ids, self._has_encoder)
        if self._inputs.negative is not None and self._options.guidance_scale is None:
            raise InvalidRequest("negative_prompt_ids needs a guidance_scale")
        for name in _NOT_WITH_IMAGES if self._images.passes else ():
            if getattr(self._config, name, None):
                raise InvalidRequest(f"{name}: not supported with pixel_values")
        if self._options.token_healing:
            checkpoint.form.check(self._options)
            healed = heal(
                engine, self._inputs.decoder, self._tokenizer, self._fill, self._hooks.adapter
            )
            self._inputs = replace(self._inputs, decoder=healed)

    def run(self, streamer: Any, internals: Internals) -> Any:
        options, config = self._options, self._config
        if streamer is not None and self._uses_beams:
            raise InvalidRequest("a streamer cannot be used with beam search: set num_beams=1")
        prompt_ids = self._inputs.decoder.ids.repeat_interleave(options.num_choices, 0)
        handles: list[Handle] = []
        try:
            handles.extend(self._start())
            if streamer is not None:
                streamer.put(prompt_ids.cpu())
                self._stream(handles, streamer)
            choices = [choice for handle in handles for choice in handle.result().choices]
        finally:
            for handle in handles:
                handle.cancel()
        generated = _padded([choice.token_ids for choice in choices], self._fill)
        sequences = torch.cat([prompt_ids, generated.to(prompt_ids.device)], dim=1)
        if streamer is not None:
            streamer.end()
        return (
            self._output(sequences, choices, internals)
            if config.return_dict_in_generate
            else sequences
        )

    @property
    def _uses_beams(self) -> bool:
        return (self._options.num_beams or 1) > 1

    @property
    def _fill(self) -> int:
        """What follows a row that ended early. Beam search takes a pad id of 0 for none."""
        pad, eos_ids = self._config.pad_token_id, self._options.eos_token_id
        if eos_ids and (pad is None or (self._uses_beams and not pad)):
            return eos_ids[0]
        return -1 if self._uses_beams and not eos_ids else int(pad or 0)

    def _settle(self, options: Options) -> Options:
        """Apply what `generate()` does differently from our other fronts."""
        config, hooks = self._config, self._hooks
        if options.logprobs is not None or options.prompt_logprobs is not None:
            raise InvalidRequest(
                "generate() cannot return logprobs; use output_logits, or submit()"
            )
        wants_internals = config.output_attentions or config.output_hidden_states
        if hooks.adapter and wants_internals and config.return_dict_in_generate:
            raise InvalidRequest(
                "output_attentions and output_hidden_states cannot be used with an adapter"
            )
        if options.do_sample and options.temperature == 0:
            raise InvalidRequest("temperature must be positive with do_sample=True")
        changes: dict[str, Any] = {"stop_strings": None}
        if options.max_new_tokens is None and options.max_length is None:
            changes["max_new_tokens"] = _DEFAULT_NEW_TOKENS
        if not options.has_seed and options.samples:  # so that `torch.manual_seed` governs it
            changes["seed"] = int(torch.randint(2**62, (), device="cpu"))
        built_in = []
        if options.stop_strings:
            if self._tokenizer is None:
                raise InvalidRequest("stop_strings needs a tokenizer; pass one as tokenizer=")
            built_in.append(stock.StopStringCriteria(self._tokenizer, options.stop_strings))
        criteria = merged(built_in, hooks.criteria)
        for criterion in criteria:  # each of these takes the place of the built-in rule
            if type(criterion) is stock.MaxLengthCriteria:
                changes |= {"max_new_tokens": None, "max_length": criterion.max_length}
            elif type(criterion) is stock.MaxTimeCriteria:
                changes["max_time"] = None
            elif type(criterion) is stock.EosTokenCriteria:
                changes["ignore_eos"] = True
        if options.eos_token_id is None and not any(hasattr(c, "eos_token_id") for c in criteria):
            changes["pad_token_id"] = None if criteria else options.pad_token_id
        elif options.pad_token_id is None and options.eos_token_id:
            changes["pad_token_id"] = options.eos_token_id[0]
        recording = None
        asks = (
            config.output_scores,
            config.output_logits,
            config.output_attentions,
            config.output_hidden_states,
        )
        if config.return_dict_in_generate and (any(asks) or (options.num_beams or 1) > 1):
            recording = Recording([] if asks[0] else None, [] if asks[1] else None)
        self._hooks = replace(hooks, criteria=criteria, recording=recording)
        return options.model_copy(update=changes)

    def _start(self) -> Iterator[Handle]:
        """Each row is a request of its own, unless the caller could tell."""
        options = self._options
        prompts = self._images.placed_in(self._inputs.prompts(options.cache_salt))
        if self._hooks.sees_batch:
            yield self._engine.start([], options, self._hooks, prompts)
            return
        for row, prompt in enumerate(prompts):
            hooks: Hooks = replace(self._hooks, first_choice=row * options.num_choices)
            yield self._engine.start([], options, hooks, [prompt])

    def _stream(self, handles: list[Handle], streamer: Any) -> None:
        """Feed the streamer a token per row per step, on the caller's thread."""
        width = self._options.num_choices * len(self._inputs.decoder.ids) // len(handles)
        rows = [_tokens(handle, choice) for handle in handles for choice in range(width)]
        for step in itertools.zip_longest(*rows, fillvalue=self._fill):
            streamer.put(torch.tensor(step))

    def _output(self, sequences: Tensor, choices: list[Choice], internals: Internals) -> Any:
        from transformers.generation import utils as outputs  # slow to import

        config, recording, device = (
            self._config,
            self._hooks.recording or Recording(),
            sequences.device,
        )
        fields: dict[str, Any] = {"sequences": sequences}
        for name, steps in (("scores", recording.scores), ("logits", recording.logits)):
            if steps is not None:  # a copy, as the engine's are inference-mode tensors
                fields[name] = tuple(step.to(device, copy=True) for step in steps)
        tokens, parents = recording.beam_tokens, recording.beam_parents
        if self._uses_beams:
            indices = [recording.beam_indices[choice.index] for choice in choices]
            fields["beam_indices"] = _padded(indices, -1).to(device, torch.int32)
            if config.output_scores:
                fields["sequences_scores"] = torch.tensor([c.score for c in choices], device=device)
        else:
            tokens = sequences[:, self._inputs.decoder.ids.shape[1] : -1].T.tolist()
        if config.output_attentions or config.output_hidden_states:
            width = max(self._options.num_beams or 1, self._options.num_choices)
            fields |= internals.replay(self._inputs, width, tokens, parents, config)
        kind = (
            f"{'Beam' * self._uses_beams}{'EncoderDecoder' if self._has_encoder else 'DecoderOnly'}"
        )
        return getattr(outputs, f"Generate{kind}Output")(**fields)


def _resolve(
    defaults: GenerationConfig, given: GenerationConfig | None, arguments: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The call's config, validated by transformers, and the arguments that are no part of one."""
    config = GenerationConfig() if given is None else copy.deepcopy(given)
    for name, value in vars(defaults).items():
        if getattr(config, name, None) is None:
            setattr(config, name, value)
    if config.top_k is None:
        config.top_k = _DEFAULT_TOP_K
    try:
        extras = config.update(**arguments)
    except (ValueError, TypeError) as error:
        raise InvalidRequest(str(error)) from None
    return config, extras


def _tokens(handle: Handle, choice: int) -> Iterator[int]:
    for delta in handle:
        if delta.choice == choice:
            yield from delta.token_ids
            if delta.finish_reason:
                return


def _padded(rows: list[list[int]], fill: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [fill] * (width - len(row)) for row in rows], dtype=torch.long)
