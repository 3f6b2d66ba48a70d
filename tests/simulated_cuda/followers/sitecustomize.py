"""Python imports this at start-up in each follower, which inherits the leader's `sys.path`."""

from tests.simulated_cuda.device import install

install()
