//! On the submitter's machine, an app uses only the GPUs that its submitter could see.

use crate::support::*;
use serde_json::json;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The server is started by a command that sees these of four devices.
fn started_with(visible: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script("tools/nvidia-smi", r#"for n in 0 1 2 3; do echo "$n, GPU-${n}abc, NVIDIA A100"; done"#);
    sandbox.shell("PATH=$PWD/tools:$PATH scalebox status").env(VISIBLE, visible).ok();
    sandbox.agent_pid("h0");
    sandbox
}

fn asking_for(gpus: u32, run: &str) -> serde_json::Value {
    json!({"run": run, "parameters": {"slot_req": {"cpu": 0.1, "gpu": gpus}}})
}

#[test]
fn the_list_is_each_submitters_and_not_the_first_commands() {
    let sandbox = started_with("0");
    assert_eq!(sandbox.scalebox("host show h0 --json").json()["resources"]["gpu"], 1);
    for (list, count, given) in [(Some("3,1"), 2, "1,3"), (Some("GPU-2a,-1,0"), 1, "2"), (None, 4, "0,1,2,3")] {
        sandbox.app(&json!({"modules": {"m": asking_for(count, "echo $CUDA_VISIBLE_DEVICES")}}).to_string());
        let app = list.iter().fold(sandbox.scalebox("run --wait a"), |run, list| run.env(VISIBLE, list)).app_id();
        assert_eq!(sandbox.scalebox(format!("app output {app}")).ok().trim(), given);
    }
}

#[test]
fn tasks_wait_for_a_visible_device_while_others_are_free() {
    let sandbox = started_with("0,1,2,3");
    let run = "echo $CUDA_VISIBLE_DEVICES >> seen; until [ -e go ]; do sleep 0.05; done";
    sandbox.app(&json!({"modules": {"m": asking_for(1, run)}}).to_string());
    let app = sandbox.scalebox("run").env(VISIBLE, "2").stdin("a\nb\nc\n").app_id();
    sandbox.wait_for_file("seen");
    sandbox.scalebox("server stop").ok();
    sandbox.shell("PATH=$PWD/tools:$PATH scalebox status").env(VISIBLE, "").ok();
    wait_until("the reason", || sandbox.scalebox("explain").ok().contains("needs 1 gpu, has 0 free of 1"));
    sandbox.write("go", "");
    sandbox.scalebox(format!("app wait {app}")).ok();
    assert!(sandbox.read("seen").lines().all(|line| line == "2"), "{}", sandbox.read("seen"));
    let ended = sandbox.scalebox("run a").env(VISIBLE, "").exits(0);
    assert_contains(&ended.stderr, "needs 1 gpu, has 0 in all");
}

#[test]
fn a_module_that_asks_for_no_gpu_sees_none_only_beside_one_that_does() {
    let sandbox = started_with("0,1");
    let plain = json!({"run": r#"echo "<${CUDA_VISIBLE_DEVICES-all}><${ROCR_VISIBLE_DEVICES-all}>""#});
    for (modules, seen) in
        [(json!({"m": plain}), "<1><all>\n"), (json!({"m": plain, "g": asking_for(1, "true")}), "<><all>\n")]
    {
        sandbox.app(&json!({"modules": modules}).to_string());
        sandbox.scalebox("run --wait a").env(VISIBLE, "1").ok();
        assert_eq!(sandbox.scalebox("app output").ok(), seen);
    }
}
