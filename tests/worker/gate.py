import threading


class Gate:
    """A processor that holds the engine in its first step until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, input_ids, scores):
        self.reached.set()
        self.opened.wait(60)
        return scores
