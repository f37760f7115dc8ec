//! CPU and memory limits that the kernel keeps: in the agent's own cgroups, and in a container's.

use crate::machine::*;
use crate::support::*;
use serde_json::{Value, json};

/// `tail` holds all of a line, and the script exits 0 whatever becomes of it.
const OVERFLOWS: &str = "head -c 200000000 /dev/zero | tail > /dev/null; true";

fn run_one(sandbox: &Sandbox, module: Value, code: i32) -> Value {
    sandbox.app(&json!({"modules": {"m": module}}).to_string());
    let app = sandbox.scalebox("run --wait --timeout 60 a").exits(code).app_id();
    sandbox.tasks(app).remove(0)
}

#[test]
fn a_cgroup_keeps_a_plain_process_within_its_request_and_goes_with_its_slot() {
    let sandbox = Sandbox::new();
    sandbox.agent_pid("h0");
    assert_contains(sandbox.scalebox("host show h0 --json").json()["enforcement"].as_str().unwrap(), "cgroup");
    let run = format!("grep -o 'scalebox-[0-9a-f]*$' /proc/self/cgroup | head -1 > cgroup; {OVERFLOWS}");
    let task = run_one(&sandbox, json!({"run": run, "parameters": {"slot_req.mem_gb": 0.05}}), 1);
    assert_eq!(task["cause"], "out_of_memory");

    let spins = "TIMEFORMAT=%P; { time timeout 2 bash -c 'while :; do :; done'; } 2> percent || true";
    run_one(&sandbox, json!({"run": spins, "parameters": {"slot_req.cpu": 0.05}}), 0);
    assert!(sandbox.wait_for_file("percent").parse::<f64>().unwrap() < 10.0);

    let find = || sandbox.shell("find /sys/fs/cgroup -name $(cat cgroup) 2> /dev/null").run().stdout;
    assert_ne!(find(), "");
    sandbox.scalebox("server stop").ok();
    wait_until("the cgroup to go", || find().is_empty());
}

#[test]
fn a_task_is_out_of_memory_even_when_the_kernel_kills_its_runner() {
    let sandbox = Sandbox::new();
    // The kernel picks the largest process, and each of these is smaller than the runner.
    let run = "for _ in $(seq 400); do sleep 30 & done; wait";
    let task = run_one(&sandbox, json!({"run": run, "parameters": {"slot_req.mem_gb": 0.02}}), 1);
    assert_eq!(table(&[task], "cause code attempts"), ["out_of_memory 137 1"]);
}

#[test]
fn a_task_does_not_go_on_waiting_once_the_kernel_has_killed_a_part_of_it() {
    let run = format!("{OVERFLOWS}; sleep 600");
    let task = run_one(&Sandbox::new(), json!({"run": run, "parameters": {"slot_req.mem_gb": 0.05}}), 1);
    assert_eq!(task["cause"], "out_of_memory");
}

#[test]
fn best_effort_work_is_not_excused_for_passing_its_own_limit() {
    let parameters = json!({"slot_req.mem_gb": 0.05, "best_effort": true});
    let task = run_one(&Sandbox::new(), json!({"run": OVERFLOWS, "parameters": parameters}), 1);
    assert_eq!(table(&[task], "cause attempts"), ["out_of_memory 1"]);
}

#[test]
fn a_kill_in_a_hook_or_a_replica_is_named_and_blames_no_task() {
    let fleet = Fleet::new(&[]);
    fleet.script("code/setup.sh", OVERFLOWS);
    let app = fleet.run("modules: {m: {run: 'true', arguments: {code_path: code, slot_req.mem_gb: 0.05}}}", "a");
    assert_contains(&fleet.slot_error(app), "setup.sh failed with code 137: it ran out of memory");
    assert_eq!(fleet.table(app, "attempts"), ["0"]);

    let parameters = json!({"slot_req.mem_gb": 0.05, "replicas": 1});
    let service = json!({"run": format!("{OVERFLOWS}; sleep 600"), "parameters": parameters});
    let app = fleet.run(&json!({"modules": {"m": service}}).to_string(), "");
    wait_until("the replica to end", || fleet.on(app, "event list --json").contains("ran out of memory"));
}

#[test]
fn a_container_gets_its_devices_its_checkpoints_and_its_memory_limit() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    let image = Image::import(&sandbox, "docker");
    sandbox.scalebox("host set h0 total.gpu=2").ok();
    let run = format!("echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS > $CHECKPOINT_DIR/seen; {OVERFLOWS}");
    let module = json!({"base_image": image.name, "run": run, "parameters": {"slot_req": {"mem_gb": 0.05, "gpu": 2}}});
    assert_eq!(run_one(&sandbox, module, 1)["cause"], "out_of_memory");
    assert_eq!(sandbox.shell("cat $SCALEBOX_HOME/data/.checkpoints-*/*/seen").ok(), "0,1 1\n");
}

#[test]
fn a_pinned_slot_gets_both_threads_of_its_core() {
    let sandbox = Sandbox::new();
    // In this namespace, all CPUs are threads of one core.
    let line = "echo 0-1 > list; for file in /sys/devices/system/cpu/cpu*/topology/thread_siblings_list; do
        mount --bind list $file; done; scalebox run --wait a > /dev/null";
    sandbox.app("modules: {m: {run: 'env -u OMP_NUM_THREADS nproc', parameters: {pin: yes}}}");
    sandbox.program("unshare").arg("--mount").arg("bash").arg("-ec").arg(line).ok();
    assert_eq!(sandbox.scalebox("app output").ok(), sandbox.shell("nproc").ok());
}
