"""Greedy search and sampling for a padded batch whose rows move in step, as in `generate()`.

Only callers that can tell get this: those whose own processors or criteria see the whole batch,
and those who ask for each step's tensors.
"""

import torch

from shoal.engine.decoding.branch import Branch, open_branch, score_branches
from shoal.engine.decoding.choice import ChoiceWriter
from shoal.engine.decoding.generation import Generation
from shoal.engine.decoding.tasks import Draw, Job, Pick, Rows, Steps
from shoal.engine.options.validation import check_token_ids
from shoal.engine.sampling.history import History
from shoal.engine.sampling.pipeline import Pipeline
from shoal.engine.sampling.processors import batch_processors
from shoal.engine.sampling.sampler import start_drawing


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
        shown = torch.tensor([p.shown_ids for p in generation.prompts], device=generation.device)
        input_ids = shown.repeat_interleave(width, 0)
        roots: list[Branch] = []
        choices: list[ChoiceWriter] = []
        for prompt in generation.prompts:
            root, prompt_logprobs = yield from open_branch(job, generation, prompt)
            roots.append(root)
            for _ in range(width):
                choices.append(ChoiceWriter(job, generation, prompt, len(choices), prompt_logprobs))
        logits, scores = yield from score_branches(roots)
        logits, scores = logits.repeat_interleave(width, 0), scores.repeat_interleave(width, 0)
        branches = [root.fork() if copy else root for root in roots for copy in range(width)]
        stopped = [False] * len(choices)
        # With no token to end or pad a row, transformers runs it on until all of them stop.
        end_apart = generation.options.pad_token_id is not None or bool(generation.eos_ids)
        while True:
            for processor in self._processors:
                scores = processor(input_ids, scores)
            if generation.hooks.recording:
                generation.hooks.recording.add(scores, logits)
            picks = self._choose(scores, logits, choices, input_ids.shape[1] - shown.shape[1])
            token_ids = [pick.token_id for pick in picks]
            input_ids = torch.cat([input_ids, input_ids.new_tensor(token_ids)[:, None]], dim=1)
            met = generation.criteria_met(self._criteria, input_ids)
            stopped = [before or now for before, now in zip(stopped, met, strict=True)]
            for row, (choice, pick) in enumerate(zip(choices, picks, strict=True)):
                branches[row].append(pick.token_id)
                if not choice.finished:
                    stop = stopped[row] if end_apart else all(stopped)
                    choice.accept(pick.token_id, pick.logprob, stop)
            if all(choice.finished for choice in choices):
                return
            logits, scores = yield from score_branches(branches)
            scores = scores.clone()  # processors may work in place

    def _choose(
        self, scores: torch.Tensor, logits: torch.Tensor, choices: list[ChoiceWriter], position: int
    ) -> list[Pick]:
        generation, options = self._generation, self._generation.options
        final, pad = scores.float().contiguous(), options.pad_token_id
        reporting = Pipeline(
            History([]),
            logprobs=options.logprobs,
            processed_logprobs=bool(options.processed_logprobs),
        )
        draws = [
            Draw(Rows(final, i), reporting, generation.uniform(i, position), Rows(logits, i))
            for i in range(len(choices))
        ]
        picks = []
        for choice, pick in zip(choices, start_drawing(draws, generation.ops).wait(), strict=True):
            if choice.finished and pad is not None:
                picks.append(Pick(pad))
            elif isinstance(pick, Exception):
                raise pick
            else:
                picks.append(pick)
        return picks
