"""The joblib back end `scalebox`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib._parallel_backends import AutoBatchingMixin  # type: ignore[import-untyped]
from joblib.parallel import BatchedCalls, ParallelBackendBase  # type: ignore[import-untyped]

from scalebox._executor import Executor
from scalebox._memmaps import SharingMemmaps


class _Executor(Executor):
    _argument_pickler = SharingMemmaps


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Its options are those of `Executor`. Its workers stay from one `Parallel` call to the next."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._options = options
        self._executor: Executor | None = None
        self._workers: int | None = None

    def _open(self, n_jobs: int) -> Executor:
        workers = n_jobs if n_jobs > 0 else None
        if self._executor is None or workers != self._workers:
            # A worker that claims one CPU keeps numpy's libraries to one thread.
            options: dict[str, Any] = {"max_workers": workers, "cpu": 1, **self._options}
            self._executor, self._workers = _Executor(**options), workers
        return self._executor

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        # With 1, joblib would do the work itself, and a cluster with no node yet would never get any.
        return max((self._executor or self._open(n_jobs))._max_workers + 1 + n_jobs, 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        if n_jobs not in (0, 1):
            self._open(n_jobs)
        return self.effective_n_jobs(n_jobs)

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        # As an argument, each batch is freed as soon as it has run.
        future = (self._executor or self._open(self.parallel.n_jobs)).submit(BatchedCalls.__call__, func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    # Its name before joblib 1.5.
    apply_async = submit

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor is not None:
            self._executor.terminate_workers()
            self._executor = None
