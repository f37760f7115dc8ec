"""A fresh scalebox home, whose server and agents end with it."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

from measure import WORKERS, Bench, numbered_lines, run, seconds_of, wait_until

Json = dict[str, Any]


class Installation:
    def __init__(self, bench: Bench) -> None:
        self.binary = bench.binary
        self.dir = Path(tempfile.mkdtemp(dir=bench.scratch))
        self.home = self.dir / "home"
        self.env = {**os.environ, "SCALEBOX_HOME": str(self.home)}
        self.children: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in reversed(self.children):
            child.terminate()
            child.wait()
        self.call("server", "stop")
        shutil.rmtree(self.dir)

    def call(self, *arguments: str, stdin: str = "") -> str:
        return run([self.binary, *arguments], stdin, self.env, self.dir)

    def rows(self, *arguments: str) -> list[Json]:
        return [json.loads(line) for line in self.call(*arguments, "--json").splitlines()]

    def script(self, name: str, lines: str) -> Json:
        """A module that runs these lines of bash. `stamp NAME` in them appends the time to that file."""
        path = self.dir / name / "run.sh"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'#!/bin/bash\nstamp() {{ echo "$EPOCHREALTIME" >> "{self.dir}/$1"; }}\n{lines}\n')
        path.chmod(0o755)
        return {"arguments": {"code_path": str(path.parent)}}

    def stamps(self, name: str) -> list[float]:
        path = self.dir / name
        return [float(line.replace(",", ".")) for line in path.read_text().split()] if path.exists() else []

    def start_app(self, modules: Json, stdin: str = "", wait: bool = False) -> str:
        (self.dir / "app.yaml").write_text(json.dumps({"modules": modules}))
        return str(json.loads(self.call("run", *(["--wait"] if wait else []), stdin=stdin))["app_id"])

    def succeeded(self, app: str) -> int:
        return int(self.rows("app", "show", app)[0]["tasks"]["succeeded"])

    def filter_rate(self, count: int, command: str) -> float:
        """Tasks a second, from submitting to the last one's end, as a user of `run -- CMD` sees it."""
        arguments = ["run", "--wait", "--slots", str(WORKERS), "--", command]
        return count / seconds_of(lambda: self.call(*arguments, stdin=numbered_lines(count)))

    def pids(self) -> list[int]:
        """Of the server, and of its own host's agent once that is up."""
        wait_until("h0", lambda: self.rows("host", "show", "h0")[0]["status"] == "up")
        return [self.rows("status")[0]["server"]["pid"], self.rows("host", "show", "h0")[0]["agent_pid"]]

    def start_server(self, *options: str, variables: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        server = self._spawn(["server", "start", *options], self.env | (variables or {}))
        wait_until("the server", lambda: self._is_listening(server))
        return server

    def start_agent(self, name: str, *options: str) -> subprocess.Popen[bytes]:
        token = self.call("server", "join-token").strip()
        env = {**self.env, "SCALEBOX_HOME": str(self.dir / f"agent-{name}"), "SCALEBOX_JOIN": token}
        agent = self._spawn(["agent", "--name", name, *options], env)
        wait_until(name, lambda: any(host["agent_pid"] == agent.pid for host in self.rows("host", "list")))
        return agent

    def _spawn(self, arguments: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        with (self.dir / "log").open("ab") as log:
            child = subprocess.Popen([self.binary, *arguments], env=env, cwd=self.dir, stdout=log, stderr=log)
        self.children.append(child)
        return child

    def _is_listening(self, server: subprocess.Popen[bytes]) -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"the server ended: {(self.dir / 'log').read_text()}")
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.home / "server.sock")) == 0
