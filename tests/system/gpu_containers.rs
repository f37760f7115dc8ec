//! What Docker and Podman are told of a slot's GPUs. A wrapper notes the options that would need a driver, and drops them.

use crate::machine::*;
use crate::support::*;
use serde_json::json;

/// Gives the device options and the task's `CUDA_VISIBLE_DEVICES`, where `docker` on the path is really `engine`.
fn run_on_two_of_four(engine: &str, own_options: &[&str]) -> Vec<String> {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    let image = Image::import(&sandbox, engine);
    sandbox.script("tools/nvidia-smi", r#"for n in 0 1 2 3; do echo "$n, GPU-${n}abc, NVIDIA A100"; done"#);
    let (real, noted) = (sandbox.shell(&format!("command -v {engine}")).ok(), sandbox.path("options"));
    let wrapper = format!(
        r#"for word; do
            case $word in --gpus* | --device*) echo -n "$word " >> {} ;; *) kept+=("$word") ;; esac
        done
        exec {} "${{kept[@]}}""#,
        noted.display(),
        real.trim()
    );
    sandbox.script("tools/docker", &wrapper);
    let with = |options: &&str| {
        let command =
            (!options.is_empty()).then(|| format!("docker run {options} {{{{ENVS}}}} {{{{VOLUMES}}}} {{{{IMAGE}}}}"));
        let (run, needs) = ("echo $CUDA_VISIBLE_DEVICES${ROCR_VISIBLE_DEVICES-}", json!({"slot_req.gpu": 2}));
        let module = json!({"base_image": image.name, "command": command, "run": run, "parameters": needs});
        sandbox.app(&json!({"modules": {"m": module}}).to_string());
        sandbox.write("options", "");
        sandbox.shell("PATH=$PWD/tools:$PATH CUDA_VISIBLE_DEVICES=1,3 scalebox run --wait --timeout 60 a").ok();
        sandbox.read("options") + sandbox.scalebox("app output").ok().trim()
    };
    own_options.iter().map(with).collect()
}

#[test]
fn docker_gets_only_the_slots_devices_unless_the_command_picks_some() {
    let seen = run_on_two_of_four("docker", &["", "--runtime runc --device=/dev/infiniband", "--gpus=all"]);
    let ours = r#"--gpus="device=GPU-1abc,GPU-3abc" 0,1"#;
    assert_eq!(seen, [ours, &format!("--device=/dev/infiniband {ours}"), "--gpus=all GPU-1abc,GPU-3abc"]);
}

#[test]
fn podman_is_known_under_the_name_docker() {
    let expected = "--device=nvidia.com/gpu=GPU-1abc --device=nvidia.com/gpu=GPU-3abc 0,1";
    assert_eq!(run_on_two_of_four("podman", &[""]), [expected]);
}

#[test]
fn apptainer_keeps_the_list_that_fences_a_job() {
    let sandbox = Sandbox::new();
    let module = json!({"base_image": busybox_tree(&sandbox), "run": "echo $CUDA_VISIBLE_DEVICES"});
    sandbox.app(&json!({"modules": {"m": module}}).to_string());
    User::Ordinary.scalebox(&sandbox, "run --wait --timeout 60 a").env("CUDA_VISIBLE_DEVICES", "3").ok();
    assert_eq!(sandbox.record(1)["stdout"], "3\n");
}
