"""`snakemake --executor scalebox`: each job of a workflow is a task of one scalebox app."""

# Snakemake's executor interface is not marked as typed.
# mypy: disable-error-code="import-untyped, misc"

import itertools
import os
import re
import shlex
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.logging import LoggerExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase, SharedFSUsage
from snakemake_interface_executor_plugins.workflow import WorkflowExecutorInterface

from ._app import App, Ended

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

# Each job runs Snakemake again around its rule, and a smaller limit would kill that process.
LEAST_MEMORY_MB = 200
SHOWN_LOG_LINES = 100
LOG_DIRECTORY = ".snakemake/scalebox_logs"
# A task that someone cancels has no result to report, so those are looked for this often.
CANCEL_CHECK_SECONDS = 3
# scalebox gives a task its own values of these, and a workflow that uses one means the user's.
USERS_VARIABLES = ("WORK_DIR", "CLUSTER", "HOST_NAME", "LOCAL_IP", "LOCAL_TMPDIR", "MODULE_NAME")
CAUSES = {"timeout": "it ran past its `runtime`", "out_of_memory": "it took more than its `mem_mb`"}


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    # Snakemake makes an option of `Optional[str]`, and cannot read `str | None`.
    cluster: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "The scalebox cluster that runs the jobs (default: local)"}
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


def request_of(job: JobExecutorInterface) -> dict[str, str]:
    """The headers that give a task the job's threads and resources."""

    def amount(name: str) -> float:
        value = job.resources.get(name) or 0
        try:
            return float(value)
        except ValueError:
            raise WorkflowError(f"rule {job.name}: the resource {name} must be a number, not {value!r}") from None

    memory_mb = amount("mem_mb")
    amounts = {
        "slot_req.cpu": max(job.threads, 1),
        "slot_req.mem_gb": memory_mb and max(memory_mb, LEAST_MEMORY_MB) / 1024,
        "slot_req.gpu": amount("gpu"),
        "task_max_seconds": amount("runtime") * 60,
    }
    return {header: f"{value:.3f}".rstrip("0").rstrip(".") for header, value in amounts.items() if value}


class Executor(RemoteExecutor):
    def __init__(self, workflow: WorkflowExecutorInterface, logger: LoggerExecutorInterface) -> None:
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("the scalebox executor does not support --immediate-submit")
        if SharedFSUsage.INPUT_OUTPUT not in workflow.storage_settings.shared_fs_usage:
            raise WorkflowError("the scalebox executor needs the working directory on every host")
        # The base class starts the thread that uses these.
        self._app: App | None = None
        self._open: dict[str, SubmittedJobInfo] = {}
        self._numbers = itertools.count(1)
        self._ending = threading.Event()
        super().__init__(workflow, logger)

    def get_job_exec_prefix(self, job: JobExecutorInterface) -> str:
        kept = [f"export {name}={shlex.quote(os.environ[name])}" for name in USERS_VARIABLES if name in os.environ]
        return " && ".join([*kept, f"cd {shlex.quote(str(self.workflow.workdir_init))}"])

    def run_job(self, job: JobExecutorInterface) -> None:
        """The app reads its tasks from a pipe, and adds all that have come in one request."""
        request = request_of(job)
        name = re.sub(r"\W", "_", job.name)[:100]
        script = os.path.relpath(os.path.join(self.tmpdir, f"{name}.{next(self._numbers)}.sh"))
        self.write_jobscript(job, script)
        app = self._app or self._start_app()
        self._open[script] = SubmittedJobInfo(job, external_jobid=f"app {app.id}, {script}", aux={"script": script})
        self.report_job_submission(self._open[script])
        app.add(script, request)

    def _start_app(self) -> App:
        cluster = self.executor_settings and self.executor_settings.cluster
        self._app = App(Path(self.tmpdir), cluster, self._on_ended, self.logger.warning, self._on_error)
        self.logger.info(f"The jobs run as scalebox app {self._app.id}; `scalebox explain` says why any waits.")
        return self._app

    def _on_ended(self, task: Ended) -> None:
        info = self._open.pop(task.body, None)
        if info is None or self._ending.is_set():
            return
        if task.status == "succeeded":
            self.report_job_success(info)
            return
        log = Path(LOG_DIRECTORY, f"task-{task.id}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(task.log)
        why = CAUSES.get(task.cause, f"code {task.code}" if task.cause == "exit" else task.cause)
        shown = "".join(f"    | {line}\n" for line in task.log.splitlines()[-SHOWN_LOG_LINES:])
        message = f"scalebox task {task.id} failed on {task.host or 'no host'}: {why}.\n{shown}"
        self.report_job_error(info, msg=message, aux_logs=[str(log)])

    def _on_error(self, message: str) -> None:
        if not self._ending.is_set():
            self.workflow.scheduler.executor_error_callback(WorkflowError(message))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        """Ends are reported as they come, by `_on_ended`."""
        if self._app and self._open and not self._ending.is_set():
            for task in self._app.cancelled_tasks():
                self._on_ended(task)
        for info in active_jobs:
            if info.aux["script"] in self._open:
                yield info

    async def sleep(self) -> None:
        """It has the thread to itself. A run with nothing to do exits under it, when no other thread can start."""
        self._ending.wait(CANCEL_CHECK_SECONDS)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        self._ending.set()
        app, self._app = self._app, None
        if app:
            app.close(cancel=bool(self._open))

    def shutdown(self) -> None:
        self.cancel_jobs([])
        super().shutdown()
