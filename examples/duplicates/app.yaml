# Finds the files under a directory that have the same content, leaving out empty ones.
#
#   scalebox run --wait examples/duplicates && scalebox app output
#   ROOT=~/photos scalebox run --wait examples/duplicates && scalebox app output
#
# scan ──> hash, hash, hash, … ──> report
name: duplicates
modules:
  scan:
    arguments:
      code_path: ./scan
      start_task: ${ROOT:-/usr/share/doc}
    environments:
      RESULTS: ${RESULTS:-${CLUSTER_DATA_DIR}/duplicates}
      FILES_PER_TASK: ${FILES_PER_TASK:-200}
    sink_modules: [hash, report]
  hash:
    arguments:
      code_path: ./hash
      retry_rules: ["*:2"]
    sink_modules: [report]
  report:
    arguments:
      code_path: ./report
