# Run it with `scalebox run --wait DIR`, and read what its tasks printed with `scalebox app output`.
name: hello
parameters:
  start_task: one two three
modules:
  split:
    arguments: {code_path: ./split}
    sink_modules: [shout]
  shout:
    run: tr a-z A-Z <<< "${1#*:}"
    parameters:
      retry_rules: ["*:2"]
      task_max_seconds: 60
