"""Programs that run in the background of a test, on loopback."""

import subprocess
from contextlib import contextmanager

from tests.helm.chart import program


@contextmanager
def daemon(name, folder, flags):
    """Yields a function that raises, with the program's log, if it has exited."""
    log = folder / f"{name}.log"
    command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)

    def check():
        assert process.poll() is None, log.read_text()[-3000:]

    try:
        yield check
    finally:
        process.kill()
        process.wait()
