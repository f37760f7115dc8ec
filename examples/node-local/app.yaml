# Compresses the regular files that lie directly in a directory, on the hosts' own disks.
#
#   MOST_FILES=100 scalebox run --wait examples/node-local
#   SOURCE=/shared/raw RESULTS=/shared/packed scalebox run --wait examples/node-local
#
# Each file is one vtask: it stays on one host from stage to gather, and starts again elsewhere if that host is lost.
# With several hosts, all of them must see SOURCE and RESULTS.
name: node-local
modules:
  list:
    arguments:
      code_path: ./list
      start_task: ${SOURCE:-/usr/bin}
      slot_options: slot_on_head
    environments:
      # Set it to try the pipeline on only the first few.
      MOST_FILES: ${MOST_FILES:-all}
    sink_modules: [stage]
  stage:
    arguments:
      code_path: ./stage
      # A host takes a new file only while its scratch holds less than this.
      dir_quota_gb: {"((@p:scratch_dir))": "${QUOTA_GB:-0.5}"}
    parameters:
      task_dist_mode: HOST-BOUND
      pod_id: scratch
      vtask_role: head
      # At most this many files are on one host at a time.
      vtask_size: ${FILES_PER_HOST:-3}
    sink_modules: [pack]
  pack:
    arguments:
      code_path: ./pack
    parameters:
      task_dist_mode: HOST-BOUND
      pod_id: scratch
      vtask_role: core
    sink_modules: [gather]
  gather:
    arguments:
      code_path: ./gather
      retry_rules: ["*:2"]
    parameters:
      task_dist_mode: HOST-BOUND
      pod_id: scratch
      vtask_role: tail
    environments:
      RESULTS: ${RESULTS:-${CLUSTER_DATA_DIR}/node-local}
