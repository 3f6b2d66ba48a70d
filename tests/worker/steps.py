import threading


class StepWatcher:
    """Notes the plan of each step that `ranks` run, and holds them while `may_run` is clear."""

    def __init__(self, ranks, monkeypatch):
        self.plans, self.may_run, self._run = [], threading.Event(), ranks.run
        self.may_run.set()
        monkeypatch.setattr(ranks, "run", self._watched)

    @property
    def most_sequences(self):
        return max(len(plan.context_lens) for plan in self.plans)

    def _watched(self, plan, *arguments):
        self.plans.append(plan)
        self.may_run.wait(30)
        return self._run(plan, *arguments)
