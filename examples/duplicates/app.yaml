# Finds the files under a directory that have the same content.
#
#   scalebox run --wait examples/duplicates
#   ROOT=~/photos scalebox run --wait examples/duplicates
#
# scan ──> hash, hash, hash, … ──> report
name: duplicates
modules:
  scan:
    arguments:
      code_path: ./scan
      start_task: ${ROOT:-/usr/share}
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
