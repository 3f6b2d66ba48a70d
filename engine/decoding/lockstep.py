"""Greedy search and sampling for a padded batch whose rows move in step, as in `generate()`.

Only callers that can tell get this: those whose own processors or criteria see the whole batch,
and those who ask for each step's tensors.
"""

import torch

from shoal.engine.decoding.branch import Branch, open_branch, score_branches
from shoal.engine.decoding.choice import Choice
from shoal.engine.decoding.generation import Generation
from shoal.engine.sampling.pipeline import History, Pipeline
from shoal.engine.sampling.processors import batch_processors
from shoal.engine.sampling.sampler import start_drawing
from shoal.engine.tasks import Draw, Job, Rows, Steps
from shoal.engine.validation import check_token_ids


class LockStep:
    def __init__(self, generation: Generation) -> None:
        check_token_ids(
            "pad_token_id", [generation.options.pad_token_id or 0], generation.vocab_size
        )
        self._generation = generation
        self._processors = batch_processors(generation, generation.prompts, generation.width)
        self._criteria = generation.hooks.criteria + generation.own_criteria()

    def __call__(self, job: Job) -> Steps[None]:
        generation, width = self._generation, self._generation.width
        prompts = [prompt for prompt in generation.prompts for _ in range(width)]
        choices = [Choice(job, generation, prompt, i) for i, prompt in enumerate(prompts)]
        input_ids = torch.tensor([prompt.shown_ids for prompt in prompts], device=generation.device)
        roots: list[Branch] = []
        for prompt in generation.prompts:
            roots.append((yield from open_branch(job, generation, prompt))[0])
        logits, scores = yield from score_branches(roots)
        logits, scores = logits.repeat_interleave(width, 0), scores.repeat_interleave(width, 0)
        branches = [root.fork() if copy else root for root in roots for copy in range(width)]
        stopped = [False] * len(choices)
        while True:
            for processor in self._processors:
                scores = processor(input_ids, scores)
            if generation.hooks.recording:
                generation.hooks.recording.add(scores, logits)
            token_ids = self._choose(scores, choices, input_ids.shape[1] - generation.prompt_len)
            input_ids = torch.cat([input_ids, input_ids.new_tensor(token_ids)[:, None]], dim=1)
            met = generation.criteria_met(self._criteria, input_ids)
            stopped = [before or now for before, now in zip(stopped, met, strict=True)]
            pads = generation.options.pad_token_id is not None  # or else a row runs on to the end
            for row, (choice, token_id) in enumerate(zip(choices, token_ids, strict=True)):
                branches[row].append(token_id)
                if not choice.finished:
                    choice.accept(token_id, stop=stopped[row] if pads else all(stopped))
            if all(choice.finished for choice in choices):
                return
            logits, scores = yield from score_branches(branches)
            scores = scores.clone()  # processors may work in place

    def _choose(self, scores: torch.Tensor, choices: list[Choice], position: int) -> list[int]:
        generation, pad = self._generation, self._generation.options.pad_token_id
        final, nothing_more = scores.float().contiguous(), Pipeline(History([]))
        draws = [
            Draw(Rows(final, i), nothing_more, generation.uniform(i, position), Rows(final, i))
            for i in range(len(choices))
        ]
        token_ids = []
        for choice, pick in zip(choices, start_drawing(draws, generation.ops).wait(), strict=True):
            if choice.finished and pad is not None:
                token_ids.append(pad)
            elif isinstance(pick, Exception):
                raise pick
            else:
                token_ids.append(pick.token_id)
        return token_ids
