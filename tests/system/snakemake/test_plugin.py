"""The test classes that Snakemake ships for executor plug-ins."""

# mypy: disable-error-code="import-untyped, misc"

from snakemake.common import tests
from snakemake_executor_plugin_scalebox import ExecutorSettings


class TestWorkflows(tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self) -> str:
        return "scalebox"

    def get_executor_settings(self) -> ExecutorSettings:
        return ExecutorSettings()
