"""Mixed requests against a cluster of several nodes, while its parts are broken in turn.

    sudo python -m benchmarks.soak [--faults 40] [--seed 0] [--logs FOLDER]

The exit status is 1 if an answer is lost or changed, if the cluster does not recover, or if a
feature never ran. It needs root on Linux, `ip`, `tc`, `unshare` and `valkey-server`.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.soak import sandbox


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, help="how many; by default one whole deck")
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="these faults, in this order")
    parser.add_argument("--short", action="store_true", help="the few faults that CI runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layout", default="2x1", help="the first one, such as 1x2-apart")
    parser.add_argument("--outage-s", type=float, default=3, help="how long a lost head stays away")
    parser.add_argument("--logs", type=Path, help="keep Ray's logs in this folder")
    arguments = parser.parse_args()
    sandbox.enter()
    from benchmarks.soak.run import run

    sys.exit(0 if run(arguments) else 1)


if __name__ == "__main__":
    main()
