from contextlib import ExitStack


class Renewable:
    """Something costly that tests share. After a test that uses it up, the next gets a new one."""

    def __init__(self, make_context):
        self._make_context, self._stack, self._current = make_context, ExitStack(), None

    def get(self):
        if self._current is None:
            self._current = self._stack.enter_context(self._make_context())
        return self._current

    def close(self):
        self._current = None
        self._stack.close()
