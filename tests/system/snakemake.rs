//! The executor plug-in, under a real Snakemake. `slurm.rs` runs a workflow on a cluster.

use crate::support::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

fn with_plugin(sandbox: &Sandbox, line: &str) -> Call {
    sandbox.shell(&format!("exec {line}")).env("PYTHONPATH", format!("{REPOSITORY}/plugins/snakemake"))
}

pub fn snakemake(sandbox: &Sandbox, rules: &str, options: &str) -> Call {
    sandbox.write("Snakefile", rules);
    with_plugin(sandbox, &format!("snakemake --executor scalebox --jobs 4 {options}"))
}

#[test]
fn snakemakes_own_test_classes_pass() {
    let sandbox = Sandbox::new();
    let line = format!("pytest -q -p no:cacheprovider --basetemp tmp {REPOSITORY}/tests/system/snakemake");
    assert_contains(&with_plugin(&sandbox, &line).ok(), "2 passed");
    let apps = sandbox.scalebox("app list --json").rows();
    assert_eq!(column(&apps, "status"), ["FINISHED", "FINISHED"]);
}

#[test]
fn resources_become_the_request_and_a_failure_shows_its_log_and_is_retried() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("host set h0 total.gpu=1 total.cpu=2").ok();
    let rules = "
rule flaky:
    output: 'out'
    threads: 2
    resources: mem_mb=lambda wildcards, attempt: 512 * attempt, gpu=1, runtime='2h'
    shell: 'if [ -e tried ]; then echo $WORK_DIR > out; else touch tried; echo $((6 * 7)) is wrong >&2; exit 3; fi'
";
    let ended = snakemake(&sandbox, rules, "--retries 1").env("WORK_DIR", "/my own").exits(0);
    assert_eq!(sandbox.read("out"), "/my own\n");
    assert_contains(&ended.stderr, "| 42 is wrong");
    assert_contains(&sandbox.read(".snakemake/scalebox_logs/task-1.log"), "42 is wrong");
    let tasks = sandbox.tasks(1);
    assert_eq!(column(&tasks, "status"), ["failed", "succeeded"]);
    let request = ["slot_req.cpu", "slot_req.mem_gb", "slot_req.gpu", "task_max_seconds"];
    assert_eq!(request.map(|name| tasks[1]["headers"][name].as_str().unwrap()), ["2", "1", "1", "7200"]);
}

const SLEEPER: &str = "rule wait:\n    output: 'out'\n    shell: 'echo $$ > pid; exec sleep 600'\n";

#[test]
fn the_jobs_end_with_snakemake_and_snakemake_with_its_jobs() {
    for ending in ["kill -INT $0", "kill -KILL $0", "scalebox task cancel 1", "scalebox app cancel 1"] {
        let sandbox = Sandbox::new();
        let mut running = snakemake(&sandbox, SLEEPER, "").spawn();
        let job = sandbox.wait_for_file("pid");
        sandbox.shell(ending).arg(running.pid().to_string()).ok();
        assert_ne!(running.wait().code, 0, "{ending}");
        wait_until("the job to end", || !std::path::Path::new(&format!("/proc/{job}")).exists());
        sandbox.wait_for_tasks(1, "cancelled", 1);
    }
}
