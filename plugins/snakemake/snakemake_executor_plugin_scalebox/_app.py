"""One scalebox app, driven through the `scalebox` command."""

import json
import os
import shutil
import subprocess
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snakemake_interface_common.exceptions import WorkflowError

# Snakemake retries failures itself. Like a batch system, scalebox ends what a job leaves running.
MODULE = {"run": ["{}"], "parameters": {"quarantine": "no", "background": "kill"}}
# Its input closes with no line if Snakemake is killed. The jobs must not go on beside those of the next run.
WATCHDOG = 'read -r _ || exec "$0" app cancel "$1"'


@dataclass
class Ended:
    id: int
    body: str
    status: str
    code: int
    cause: str
    host: str | None
    log: str

    @classmethod
    def read(cls, line: str) -> "Ended":
        task = json.loads(line)
        log = task.get("stdout", "") + task.get("stderr", "")
        return cls(task["id"], task["body"], task["status"], task["code"], task["cause"], task["host"], log)


def find_binary() -> str:
    found = shutil.which("scalebox") or shutil.which("scalebox", path=sysconfig.get_path("scripts"))
    if not found:
        raise WorkflowError("the scalebox executor needs the command `scalebox`, which is not on PATH")
    return found


def start(*words: str) -> "subprocess.Popen[str]":
    """In a session of its own, so that Ctrl-C reaches only Snakemake, which then cancels the app."""
    pipe = subprocess.PIPE
    return subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", start_new_session=True)


class App:
    """The callbacks come on other threads. `on_error` means that no more tasks will be reported."""

    def __init__(
        self,
        scratch: Path,
        cluster: str | None,
        on_ended: Callable[[Ended], None],
        on_warning: Callable[[str], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._binary, self._on_warning, self._on_error = find_binary(), on_warning, on_error
        file = scratch / "app.yaml"
        file.write_text(json.dumps({"modules": {"job": MODULE}}))
        options = [f"--app-name=snakemake {os.path.basename(os.getcwd())}", *([f"--cluster={cluster}"] * bool(cluster))]
        self._feeder = start(self._binary, "--json-messages", "run", *options, str(file))
        assert self._feeder.stdout and self._feeder.stderr
        created = self._feeder.stdout.readline()
        if not created:
            raise WorkflowError("scalebox refused the app: " + " ".join(map(text_of, self._feeder.stderr)))
        self.id = str(json.loads(created)["app_id"])
        self._watchdog = start("sh", "-c", WATCHDOG, self._binary, self.id)
        self._follower = start(self._binary, "--json-messages", "app", "output", "--follow", "--json", self.id)
        for process in (self._feeder, self._follower):
            threading.Thread(target=self._listen, args=[process], daemon=True).start()
        threading.Thread(target=self._report, args=[on_ended], daemon=True).start()

    def _listen(self, process: "subprocess.Popen[str]") -> None:
        last = ""
        for last in process.stderr or ():
            if kind_of(last) in ("stalled", "warning"):
                self._on_warning(f"scalebox: {text_of(last)}")
        self._on_error(f"scalebox app {self.id} has ended before the workflow: {text_of(last)}")

    def _report(self, on_ended: Callable[[Ended], None]) -> None:
        try:
            for line in self._follower.stdout or ():
                on_ended(Ended.read(line))
        except (OSError, ValueError) as error:
            self._on_error(f"cannot report the end of a job: {error}")

    def _run(self, *words: str) -> str:
        done = subprocess.run([self._binary, *words], capture_output=True, encoding="utf-8", check=False)
        if done.returncode != 0:
            raise WorkflowError(f"`scalebox {' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout

    def add(self, body: str, headers: dict[str, str]) -> None:
        assert self._feeder.stdin
        # If the command has ended, `_listen` says why.
        with suppress(BrokenPipeError):
            print(body, json.dumps(headers), sep=",", file=self._feeder.stdin, flush=True)

    def cancelled_tasks(self) -> list[Ended]:
        listed = self._run("task", "list", "--json", "--status=cancelled", f"--app-id={self.id}")
        return [Ended.read(line) for line in listed.splitlines()]

    def close(self, cancel: bool) -> None:
        """Returns once none of the app's tasks runs."""
        try:
            self._run("app", "cancel" if cancel else "set-finished", f"--app-id={self.id}")
            self._watchdog.communicate("\n")
        except WorkflowError as error:
            self._on_warning(str(error))
            self._watchdog.kill()
            self._follower.kill()
        assert self._feeder.stdin
        with suppress(BrokenPipeError):
            self._feeder.stdin.close()
        for process in (self._feeder, self._follower, self._watchdog):
            process.wait()


def field_of(line: str, name: str) -> str | None:
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(line)[name])
    return None


def kind_of(line: str) -> str | None:
    return field_of(line, "kind")


def text_of(line: str) -> str:
    return field_of(line, "message") or line.strip()
