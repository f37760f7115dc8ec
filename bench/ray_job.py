"""Prints the seconds that Ray takes for COUNT empty tasks on two warm workers."""

import importlib
import os
import sys
import time

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray = importlib.import_module("ray")
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
empty = ray.remote(lambda: None)
ray.get([empty.remote() for _ in range(200)])
started = time.perf_counter()
ray.get([empty.remote() for _ in range(int(sys.argv[1]))])
print(time.perf_counter() - started)
ray.shutdown()
