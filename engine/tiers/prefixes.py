"""The cached prefixes from which a request could start, on whichever replica runs it."""

from collections.abc import Iterator
from dataclasses import replace

from shoal.engine.inputs import BlockHash, Inputs, extend_hashes
from shoal.engine.messages import Request
from shoal.engine.prompt_forms import PromptForm


def skipped_outputs(request: Request) -> list[list[int]]:
    """For each sequence, the tokens of an earlier attempt that it takes as part of its prompt."""
    options = request.options
    if options.is_stepwise or (options.num_beams or 1) > 1:
        return [[]]
    return [choice.token_ids for choice in request.resume or () if not choice.finished] or [[]]


def prefixes_of(request: Request, form: PromptForm, block_size: int) -> Iterator[list[BlockHash]]:
    """The hashes of each sequence's blocks, short of the last token, which must be computed."""
    options, has_output = request.options, all(c.token_ids for c in request.resume or ())
    if options.prompt_logprobs is not None and not (request.resume and has_output):
        return  # every position is scored, so none can be skipped
    prompt = form.inputs(request.prompt_ids, options)
    prompts = [replace(prompt, adapter=request.adapter, images=request.images)]
    if options.guidance_scale not in (None, 1):
        negative = options.negative_prompt_ids or prompt.token_ids[-1:]
        prompts.append(replace(prompt, token_ids=negative, adapter=request.adapter))
    for inputs in prompts:
        shared = _extended([], inputs, block_size)
        for output in skipped_outputs(request):
            whole = replace(inputs, token_ids=inputs.token_ids + output)
            yield _extended(shared[:], whole, block_size)


def _extended(known: list[BlockHash], inputs: Inputs, block_size: int) -> list[BlockHash]:
    extend_hashes(known, inputs, block_size, (len(inputs.token_ids) - 1) // block_size)
    return known
