"""A folder for gigabytes of random weights, whose users may well crash or be killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A child removes it once their pipe closes, which it does however this process ends."""
    with tempfile.TemporaryDirectory(prefix="shoal-weights-") as folder:
        command = ["/bin/sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as child:
            try:
                yield folder
            finally:
                child.kill()
