//! What agents find, and what a slot gets of it: devices, threads, cores and memory.

use crate::placement::{fleet_of, module};
use crate::support::*;
use serde_json::json;

/// Defines `take MIB`, which makes the shell hold that much.
pub const TAKE: &str = "take() { for ((i = 0; i < $1; i++)); do printf -v \"held$i\" '%1048576s' x; done; }; ";

/// Joins `n1`, with these variables.
fn join_with(fleet: &mut Fleet, options: &str, variables: &[(&str, &str)]) {
    let path = format!("{}:{}", fleet.path("tools").display(), std::env::var("PATH").unwrap());
    let call = fleet.agent("n1", options).env("PATH", path);
    let agent = variables.iter().fold(call, |call, (name, value)| call.env(name, value)).spawn();
    fleet.agents.insert("n1".into(), agent);
    fleet.agent_pid("n1");
}

fn with_four_gpus(visible: &str) -> Fleet {
    let mut fleet = fleet_of(&[]);
    let tool = r#"[ "$*" = "--query-gpu=index,uuid,name --format=csv,noheader" ] || exit 2
                  for n in 0 1 2 3; do echo "$n, GPU-${n}abc, NVIDIA A100-SXM4-80GB"; done"#;
    fleet.script("tools/nvidia-smi", tool);
    join_with(&mut fleet, "--resource cpu=8", &[("CUDA_VISIBLE_DEVICES", visible), ("ROCR_VISIBLE_DEVICES", visible)]);
    fleet
}

const SHOWS_DEVICES: &str =
    "echo $CUDA_VISIBLE_DEVICES${ROCR_VISIBLE_DEVICES+/rocr}${HIP_VISIBLE_DEVICES+/hip} >> seen; ./await go";

#[test]
fn an_agent_hands_out_only_its_visible_devices_and_none_twice() {
    let fleet = with_four_gpus("2,3");
    let host = fleet.scalebox("host show n1 --json").json();
    assert_eq!((&host["resources"]["gpu"], &host["labels"]["gpu_model"]), (&json!(2), &json!("A100")));
    assert_eq!(host["labels"]["arch"], std::env::consts::ARCH);
    assert!(host["resources"]["mem_gb"].as_f64() > Some(0.0));
    let app = fleet.run(&module(SHOWS_DEVICES, "slot_req.gpu: 1, require: {gpu_model: [A100, H100]}"), "a b c");
    fleet.wait_for_lines("seen", 2);
    fleet.wait_for_reason(app, "needs 1 gpu, has 0 free of 2");
    assert_eq!(sorted_lines(&fleet.read("seen")), ["2", "3"]);
    fleet.on(app, "app delete");
    let both = format!("{}\n    environments: ['LIST=((@gpu))']", module("echo $LIST > both", "slot_req.gpu: 2"));
    fleet.run(&both, "a");
    assert_eq!(fleet.wait_for_file("both"), "2,3");
}

#[test]
fn shares_of_a_device_add_up_to_no_more_than_one() {
    let fleet = with_four_gpus("GPU-1abc,GPU-3abc");
    let app = fleet.run(&module(SHOWS_DEVICES, "slot_req.gpu: 0.4"), &numbers(5));
    fleet.wait_for_lines("seen", 4);
    fleet.wait_for_reason(app, "needs 0.4 gpu, has 0.2 free of 2");
    let (first, second) = ("GPU-1abc", "GPU-3abc");
    assert_eq!(sorted_lines(&fleet.read("seen")), [first, first, second, second]);
}

#[test]
fn cuda_is_told_to_number_devices_as_nvidia_smi_does() {
    let fleet = with_four_gpus("3");
    fleet.app(&module("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER > seen", "slot_req.gpu: 1"));
    fleet.scalebox("run a").env("CUDA_DEVICE_ORDER", "FASTEST_FIRST").env("CUDA_VISIBLE_DEVICES", "0").app_id();
    assert_eq!(fleet.wait_for_file("seen"), "3 PCI_BUS_ID");
}

#[test]
fn an_agent_refuses_options_that_placement_would_ignore() {
    let fleet = Fleet::new(&[]);
    assert_contains(&fleet.agent("n1", "--resource gpu=1.5").fails(1), "not a whole number of devices");
    assert_contains(&fleet.agent("n1", "--label host=x").fails(1), "--name");
}

#[test]
fn amd_devices_are_found_too() {
    let mut fleet = fleet_of(&[]);
    let card = json!({"Card Series": "AMD Instinct MI210", "Card Vendor": "Advanced Micro Devices, Inc. [AMD/ATI]"});
    fleet.script("tools/nvidia-smi", "exit 9");
    fleet.script("tools/rocm-smi", &format!("echo '{}'", json!({"card0": card, "card1": card})));
    join_with(&mut fleet, "", &[("ROCR_VISIBLE_DEVICES", "1")]);
    let host = fleet.scalebox("host show n1 --json").json();
    assert_eq!((&host["devices"], &host["labels"]["gpu_model"]), (&json!(["1"]), &json!("MI210")));
    let lists = "echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES ${CUDA_DEVICE_ORDER-} > seen";
    fleet.run(&module(lists, "slot_req.gpu: 1"), "a");
    assert_eq!(fleet.wait_for_file("seen"), "1 0 0");
}

#[test]
fn thread_limits_match_the_request_unless_they_are_set() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4")]);
    let run = "echo $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS > threads";
    fleet.run(&format!("{}\n    environments: [MKL_NUM_THREADS=7]", module(run, "slot_req.cpu: 3")), "a");
    assert_eq!(fleet.wait_for_file("threads"), "3 7 3");
}

#[test]
fn pinned_slots_have_cores_of_their_own() {
    let fleet = Fleet::new(&[]);
    let slots = std::thread::available_parallelism().unwrap().get().min(2);
    let run = "grep Cpus_allowed_list /proc/self/status | cut -f2 >> cores; ./await go";
    fleet.run(&module(run, "pin: yes"), &numbers(slots));
    let mut cores: Vec<u32> = fleet.wait_for_lines("cores", slots).iter().map(|core| core.parse().unwrap()).collect();
    cores.dedup();
    assert_eq!(cores.len(), slots);
}

/// On a host with no cgroups.
fn measured(options: &str) -> Fleet {
    let mut fleet = fleet_of(&[]);
    join_with(&mut fleet, options, &[("SCALEBOX_CGROUPS", "no")]);
    assert_eq!(fleet.scalebox("host show n1 --json").json()["enforcement"], "measurement");
    fleet
}

#[test]
fn a_task_past_its_memory_is_killed_for_that_cause_and_oom_growth_gives_it_more() {
    let fleet = measured("");
    let app = fleet.run(&module(&format!("{TAKE} take 30; ./await never; :"), "slot_req.mem_gb: 0.02"), "a");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "cause code attempts"), ["out_of_memory 137 1"]);

    let run = format!("{TAKE} take 30; [ $TASK_ATTEMPT -gt 1 ] || ./await never; :");
    let app = fleet.run(&module(&run, "slot_req.mem_gb: 0.02, oom_growth: 4"), "a");
    fleet.finish(app, 0);
    assert_contains(&fleet.on(app, "event list --json"), "ran out of its 0.02 mem_gb, and now asks for 0.08");
    let advice = fleet.list(app, "app show")[0]["requests"][0].take();
    let [peak, suggested] = ["peak", "suggested"].map(|field| advice[field]["mem_gb"].as_f64().unwrap());
    assert!(0.029 < peak && peak < suggested && suggested < 0.08, "{advice}");
}

#[test]
fn memory_grows_no_further_than_the_hosts_that_take_work() {
    let fleet = measured("--resource mem_gb=0.02");
    let app =
        fleet.run(&module(&format!("{TAKE} take 30; ./await never; :"), "slot_req.mem_gb: 0.01, oom_growth: 4"), "a");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "cause attempts"), ["out_of_memory 2"]);
}

#[test]
fn the_peak_of_a_task_counts_all_its_processes() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(&module(&format!("{TAKE} for _ in 1 2 3; do (take 20; ./await go; :) & done; wait"), ""), "a");
    let peak = || fleet.list(app, "app show")[0]["requests"][0]["peak"]["mem_gb"].as_f64();
    wait_until("a peak of 60 MiB", || peak() > Some(0.058));
}

#[test]
fn a_task_past_its_cpu_is_slowed_and_not_killed() {
    let fleet = measured("");
    let app = fleet
        .run(&module("until [ $(nice) = 19 ]; do for _ in {1..5000}; do :; done; done", "slot_req.cpu: 0.001"), "a");
    fleet.finish(app, 0);
}

#[test]
fn best_effort_work_runs_in_the_gap_and_is_evicted_when_a_service_grows_into_it() {
    let fleet = measured("--resource cpu=2 --resource mem_gb=0.1");
    let serves = format!("{TAKE} echo up >> service; ./await grow; take 85; echo grown >> service; ./await never; :");
    let service = fleet.run(&module(&serves, "replicas: 1, slot_req.mem_gb: 0.1"), "");
    fleet.wait_for_file("service");
    let guaranteed = fleet.run(&module("true", "slot_req.mem_gb: 0.02"), "a");
    let run = "trap 'echo evicted >> batch' TERM; echo started >> batch; ./await go";
    let batch = fleet.run(&module(run, "best_effort: yes, slot_req.mem_gb: 0.02"), "a");
    fleet.wait_for_file("batch");
    fleet.wait_for_reason(guaranteed, "needs 0.02 mem_gb, has 0 free of 0.1");

    fleet.release("grow");
    assert_eq!(fleet.wait_for_lines("batch", 2), ["started", "evicted"]);
    assert_eq!(fleet.wait_for_lines("service", 2), ["up", "grown"]);
    assert_eq!(column(&fleet.list(service, "slot list"), "status"), ["ON"]);
    fleet.release("go");
    fleet.on(service, "app cancel");
    fleet.finish(batch, 0);
    assert_eq!(fleet.table(batch, "status attempts"), ["succeeded 2"]);
}
