"""Random graphs of stages, with splits, replicas, cancels and crashes, against plain Python.

python scripts/stress/graphs.py --first 0 --count 200
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import fork_servers
import random_graphs

from stepline.supervisor import supervisor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    supervisor.ForkServer = fork_servers.borrow  # A new one would import torch for each graph.
    for seed in range(args.first, args.first + args.count):
        began = time.monotonic()
        # Killing a worker that has kernels in flight can hang the others on its GPU.
        nodes = random_graphs.check(seed, 80, crash=seed % 3 == 0 and args.device == "cpu", device=args.device)
        shape = "; ".join(
            f"{getattr(n.model, '__name__', type(n.model).__name__)}({n.settings['reads']})" for n in nodes
        )
        print(f"{seed}: {time.monotonic() - began:.1f} s: {shape}", flush=True)


if __name__ == "__main__":
    main()
