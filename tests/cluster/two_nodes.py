"""A private Ray of two nodes. It prints its address, removes a node at the first line of input, and ends with it."""

import os
import sys

from ray.cluster_utils import Cluster

from stepline.cluster import local

QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_timeout_ms": 30000}

with local.options() as options:
    os.environ["RAY_TMPDIR"] = options["_temp_dir"]
    cluster = Cluster()
    os.environ["TEST_NODE"] = "fast"
    cluster.add_node(include_dashboard=False, _system_config=QUICK_TO_NOTICE)
    os.environ["TEST_NODE"] = "slow"
    slow = cluster.add_node()
    print(f"address {cluster.address}", flush=True)
    if sys.stdin.readline():
        cluster.remove_node(slow, allow_graceful=False)
        print("removed", flush=True)
        sys.stdin.read()
    cluster.shutdown()
