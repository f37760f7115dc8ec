//! Apps that a task starts.

use crate::support::*;
use std::path::Path;

#[test]
fn tasks_that_hold_every_cpu_run_apps_of_their_own_on_their_hosts() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agent = sandbox.start_agent("n1", "--resource cpu=1");
    sandbox.scalebox("host set h0 total.cpu=1").ok();
    sandbox.write("inner.yaml", "modules: {a: {sink_modules: [b]}, b: {run: 'echo $1 $HOST_NAME', slots: [h0]}}");
    sandbox.script(
        "outer",
        r#"
        set -e
        touch "up$1"; until [ -e up1 ] && [ -e up2 ]; do sleep 0.05; done
        scalebox parallel --cpu 1 'echo {} $HOST_NAME' ::: parallel
        scalebox run --wait -- sh -c 'echo "$1" $HOST_NAME' sh {} ::: command
        app=$(echo file | scalebox run inner.yaml | tr -dc 0-9)
        scalebox app output --follow "$app"
        "#,
    );
    let printed = sandbox.scalebox("run --wait -- ./outer ::: 1 2").ok();
    let expected = ["command h0", "command n1", "file h0", "file n1", "parallel h0", "parallel n1"];
    assert_eq!(sorted_lines(&printed), expected);
    assert_eq!(column(&sandbox.scalebox("app list --json").rows()[1..], "status"), ["FINISHED"; 6]);
}

#[test]
fn nested_jobs_share_out_the_cpus_and_gpus_of_their_task() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("host set h0 total.cpu=6 total.gpu=2").ok();
    sandbox.script(
        "outer",
        r#"
        set -eo pipefail
        seq 6 | scalebox parallel -k -X echo
        scalebox parallel 'echo {} $OMP_NUM_THREADS' ::: "threads: $OMP_NUM_THREADS"
        scalebox parallel --gpu 1 'touch up{}; until [ -e up1 -a -e up2 ]; do sleep 0.05; done; echo $CUDA_VISIBLE_DEVICES' ::: 1 2 | sort
        "#,
    );
    assert_eq!(
        sandbox.scalebox("run --wait --cpu 3 --gpu 2 -- ./outer ::: x").ok(),
        "1 2\n3 4\n5 6\nthreads: 3 1\n0\n1\n"
    );
    let lacking = sandbox.scalebox("run --wait -- ./outer ::: x").fails(1);
    assert_contains(&lacking, "that task's claim, which has no gpu");
}

#[test]
fn a_nested_app_outlasts_the_server_and_ends_with_its_attempt() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "outer",
        "scalebox parallel -j1 'echo $$ > {}; until [ -e {}.go ]; do sleep 0.05; done' ::: a b & wait",
    );
    let app = sandbox.scalebox("run -- ./outer ::: x").app_id();
    sandbox.wait_for_file("a");
    let server = sandbox.server_pid();
    send_signal(server, Signal::KILL);
    wait_until("a new server", || sandbox.server_pid() != server);
    sandbox.write("a.go", "");
    let job = sandbox.wait_for_file("b");
    sandbox.scalebox(format!("app cancel {app}")).ok();
    wait_until("the job to end", || !Path::new(&format!("/proc/{job}")).exists());
    assert_eq!(column(&sandbox.scalebox("app list --json").rows(), "status"), ["CANCELLED"; 2]);
    assert_contains(&sandbox.scalebox("app resume 2").fails(1), "belongs to an attempt of task 1");
}

#[test]
fn a_task_that_does_not_wait_for_its_app_fails() {
    let sandbox = Sandbox::new();
    sandbox.script("outer", "scalebox run -- sleep ::: 600");
    assert_contains(&sandbox.scalebox("run --wait -- ./outer ::: x").fails(1), "it ended before app 2");
    sandbox.wait_for_tasks(2, "cancelled", 1);
}
