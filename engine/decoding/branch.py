"""One line of decoding. Under classifier-free guidance it is two sequences that move together."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.engine.decoding.choice import PromptLogprobs
from shoal.engine.decoding.generation import Generation, Prompt
from shoal.engine.decoding.tasks import Draw, DrawEach, Hold, Job, Rows, Score, Steps
from shoal.engine.sampling.history import History
from shoal.engine.sampling.logprobs import PendingLogprobs
from shoal.engine.sampling.ops import log_softmax
from shoal.engine.sampling.pipeline import Pipeline
from shoal.engine.scheduling.sequence import Sequence

# A prompt is scored in pieces, so that its logits never exist all at once.
_PROMPT_ROWS = 128


@dataclass(frozen=True, slots=True)
class Branch:
    job: Job
    sequences: list[Sequence]  # the prompt's, then the negative prompt's
    guidance_scale: float = 1.0

    def fork(self) -> "Branch":
        return Branch(self.job, [self.job.fork(s) for s in self.sequences], self.guidance_scale)

    def append(self, token_id: int) -> None:
        for sequence in self.sequences:
            sequence.append(token_id)

    def skip_over(self, token_ids: list[int]) -> None:
        """Add tokens that are already decided. Only the last one's logits are wanted."""
        for sequence in self.sequences:
            sequence.token_ids += token_ids
            sequence.score_from = len(sequence.token_ids) - 1

    def close(self) -> None:
        for sequence in self.sequences:
            self.job.remove(sequence)

    def guided(self, rows: list[Rows]) -> Rows:
        """The scores to choose from, given the rows of each sequence."""
        if len(rows) == 1:
            return rows[0]
        conditional, unconditional = (log_softmax(part.tensor()) for part in rows)
        mixed = self.guidance_scale * (conditional - unconditional) + unconditional
        return Rows(mixed, 0, len(mixed))


def open_branch(
    job: Job, generation: Generation, prompt: Prompt
) -> Steps[tuple[Branch, PromptLogprobs]]:
    """Start a branch whose last token is yet to be scored, scoring the others if that is asked."""
    num_top, prompt_logprobs = generation.options.prompt_logprobs, None
    if num_top is None or (generation.resume and all(c.token_ids for c in generation.resume)):
        sequence = job.add(prompt.inputs)
    else:
        sequence = job.add(replace(prompt.inputs, token_ids=prompt.token_ids[:1]))
        prompt_logprobs = yield from _score_prompt(sequence, prompt.token_ids, num_top)
    scale = generation.options.guidance_scale
    if scale is None or prompt.negative_ids is None:
        return Branch(job, [sequence]), prompt_logprobs
    negative = job.add(replace(prompt.inputs, token_ids=prompt.negative_ids, images=()))
    return Branch(job, [sequence, negative], scale), prompt_logprobs


def score_branches(branches: list[Branch]) -> Steps[tuple[Tensor, Tensor]]:
    """Return the next token's logits and its guided scores, each with one row per branch."""
    rows: list[Rows] = yield Score([s for branch in branches for s in branch.sequences])
    size = len(branches[0].sequences)
    logits = torch.cat([part.tensor() for part in rows[::size]])
    if size == 1:
        return logits, logits
    guided = [branch.guided(rows[i * size : (i + 1) * size]) for i, branch in enumerate(branches)]
    return logits, torch.cat([part.tensor() for part in guided])


def _score_prompt(sequence: Sequence, token_ids: list[int], num_top: int) -> Steps[PromptLogprobs]:
    pieces = []
    for start in range(1, len(token_ids), _PROMPT_ROWS):
        targets = token_ids[start : start + _PROMPT_ROWS]
        sequence.token_ids += targets[:-1]
        (rows,) = yield Score([sequence])
        pieces.append(PendingLogprobs(rows.tensor(), targets, num_top))
        if start + len(targets) == len(token_ids):
            # Once any token has been read from this step, they are on the host too.
            yield DrawEach(
                [Draw(rows.row(0), Pipeline(History([])), None, rows.row(0))], Hold.NEVER
            )
        sequence.append(targets[-1])
    return [None, *(logprob for piece in pieces for logprob in piece.read())]
