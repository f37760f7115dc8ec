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
      RESULTS: &results ${RESULTS:-${CLUSTER_DATA_DIR}/duplicates}
      FILES_PER_TASK: ${FILES_PER_TASK:-200}
    sink_modules: [hash]
  hash:
    arguments:
      code_path: ./hash
      retry_rules: ["*:2"]
  report:
    # One report for each scan, once all the batches that it has emitted are hashed, even if there are none.
    gather: {from: hash, per: scan}
    environments: {RESULTS: *results, LC_ALL: C}
    # A blank line parts the groups of equal files. A newline in a name is written as \n, so that each file has one line.
    run: |
      report=$(realpath -- "$RESULTS")/$APP_ID-$TASK_ID.txt
      for batch in "${hash[@]}"; do cat -- "$batch.sums"; done | sort -z | uniq -z -w 64 --all-repeated=separate |
          cut -z -b 67- | sed -z 's/\n/\\n/g' | tr '\0' '\n' >"$report"
      [ "${#hash[@]}" = 0 ] || dirname -- "${hash[0]}" >"$WORK_DIR/removed-files.txt"
      files=$(grep -c . "$report" || [ $? = 1 ])
      echo "$files files have a duplicate; they are listed in $report"
