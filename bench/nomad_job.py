"""`nomad_job.py COUNT PROGRAM` prints the seconds from submitting to the end, on a warm agent.

It gets its fastest settings: state in memory, no logs, no isolation, and as many tasks at once as it likes.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from measure import wait_until

CONFIGURATION = """
disable_update_check = true
client {
  cpu_total_compute = 100000
  gc_max_allocs = 100000
  gc_disk_usage_threshold = 100
  options = {
    "driver.allowlist" = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"
  }
}
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
"""


def call(path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:4646/v1/{path}", data) as answer:
        return json.load(answer)


def is_ready() -> bool:
    try:
        return any(node["Status"] == "ready" for node in call("nodes"))
    except OSError:
        return False


def seconds_for(name: str, count: int, program: str) -> float:
    task = {
        "Name": "task",
        "Driver": "raw_exec",
        "Config": {"command": program},
        "Resources": {"CPU": 1, "MemoryMB": 10},
        "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group = {"Name": "group", "Count": count, "Tasks": [task], "EphemeralDisk": {"SizeMB": 10}}
    started = time.perf_counter()
    call("jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [group]}})
    wait_until("the job", lambda: call(f"job/{name}/summary")["Summary"]["group"]["Complete"] == count)
    return time.perf_counter() - started


def main() -> None:
    count, program = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        configuration = Path(scratch, "agent.hcl")
        configuration.write_text(CONFIGURATION)
        # As the namespace's root it would hand files to a user that does not exist there.
        as_user = ["unshare", "--map-user=1", "--map-group=1"]
        command = [*as_user, "nomad", "agent", "-dev", "-log-level=error", f"-config={configuration}"]
        with subprocess.Popen(command, stdout=sys.stderr) as agent:
            try:
                wait_until("the agent", is_ready)
                seconds_for("warm", 1, program)
                print(seconds_for("timed", int(count), program))
            finally:
                agent.terminate()


if __name__ == "__main__":
    main()
