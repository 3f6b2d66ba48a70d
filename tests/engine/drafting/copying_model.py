"""A fake model that mostly copies, on a machine whose clock counts what its steps would cost."""

from string import ascii_letters

from shoal.engine.cache.kinds import Window
from tests.engine.fake_engine import TOKENIZER, FakeEngine, FakeRunner

# After one of these the model writes another, and favours the next. Otherwise it writes none.
FILE = TOKENIZER(ascii_letters[:24], add_special_tokens=False).input_ids
COPYING = [*FILE, FILE[0]]
FREE = [5, 6, 7]
WINDOWED = (Window(4),)  # the quickest cache to fake


class CopyingRunner(FakeRunner):
    """Its logits still hash the KV, so a wrong roll-back shows in the log-probabilities."""

    def __init__(self, free_tokens=16, boost=30.0, groups=WINDOWED, **sizes):
        """A step takes as long as `free_tokens` would, until it has more than that."""
        super().__init__(groups=groups, **sizes)
        self.free_tokens, self.boost = free_tokens, boost
        self.now, self.plans = 0.0, []

    def run(self, plan, last_sampled=None):
        logits = super().run(plan, last_sampled)
        for row, token in zip(
            logits.numpy(), plan.token_ids[plan.scored_rows].tolist(), strict=True
        ):
            token = token if token >= 0 else int(last_sampled[-1 - token])
            row[FILE] += 30.0 if token in FILE else -30.0
            if token in FILE:
                row[FILE[(FILE.index(token) + 1) % len(FILE)]] += self.boost
        self.now += max(1.0, len(plan.token_ids) / self.free_tokens)
        self.plans.append(plan)
        return logits


def plain_engine(**settings):
    return FakeEngine(CopyingRunner(**settings))


def drafting_engine(**settings):
    runner = CopyingRunner(**settings)
    return FakeEngine(runner, clock=lambda: runner.now)
