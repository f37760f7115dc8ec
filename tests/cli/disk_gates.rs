//! Admission by disk space.

use crate::support::*;

const MB: u64 = 1 << 20;

fn gb(megabytes: u64) -> f64 {
    megabytes as f64 / 1024.0
}

fn start(sandbox: &Sandbox, slots: u32, settings: &str, script: &str, tasks: u32) -> u64 {
    sandbox.script("code/run.sh", script);
    let settings = settings.replace("DIR", &sandbox.path("out").to_string_lossy());
    sandbox.app(&format!("modules: {{work: {{slots: ['h0:{slots}'], arguments: {{code_path: ./code, {settings}}}}}}}"));
    sandbox.scalebox("run").stdin((1..=tasks).map(|number| format!("{number}\n")).collect::<String>()).app_id()
}

fn wait_for_gate(sandbox: &Sandbox, words: &str) {
    wait_until(words, || sandbox.scalebox("explain").ok().contains(words));
}

#[test]
fn reservations_let_only_as_many_tasks_run_as_fit() {
    let sandbox = Sandbox::new();
    let settings = format!("dir_quota_gb: 'DIR~{}', task_disk_gb: {}", gb(100), gb(40));
    let script = "echo + >> log\nuntil [ -e go ]; do sleep 0.01; done\necho - >> log";
    let app = start(&sandbox, 4, &settings, script, 8);
    wait_until("two tasks to run", || sandbox.read("log") == "+\n+\n");
    wait_for_gate(&sandbox, "dir_quota_gb");
    sandbox.write("go", "");
    sandbox.wait_for_tasks(app, "succeeded", 8);
    let log = sandbox.read("log");
    let running = log.lines().scan(0, |count, line| {
        *count += if line == "+" { 1 } else { -1 };
        Some(*count)
    });
    assert_eq!(running.max(), Some(2));
}

#[test]
fn someone_elses_file_closes_the_gate_and_its_removal_opens_it() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, 1, &format!("dir_quota_gb: 'DIR~{}'", gb(100)), "mkdir -p out", 1);
    sandbox.wait_for_tasks(app, "succeeded", 1);
    for round in 2..4 {
        let file = sandbox.write(format!("out/deep/er{round}/theirs"), "");
        std::fs::File::create(&file).unwrap().set_len(100 * MB).unwrap();
        sandbox.scalebox(format!("task add --app-id {app} {round}")).ok();
        wait_for_gate(&sandbox, "dir_quota_gb");
        assert_eq!(sandbox.tasks(app).last().unwrap()["attempts"], 0);
        std::fs::remove_file(file).unwrap();
        sandbox.wait_for_tasks(app, "succeeded", round);
    }
}

#[test]
fn a_tasks_output_counts_before_the_next_one_starts() {
    let sandbox = Sandbox::new();
    let script = "mkdir -p out/$1 && truncate -s 100M out/$1/data";
    let app = start(&sandbox, 1, "dir_quota_gb: 'DIR~((@seq+1))'", script, 40);
    wait_for_gate(&sandbox, "dir_quota_gb");
    sandbox.wait_for_tasks(app, "succeeded", 11);
    assert_eq!(std::fs::read_dir(sandbox.path("out")).unwrap().count(), 11);
}

#[test]
fn removed_files_make_room_for_the_next_task() {
    let sandbox = Sandbox::new();
    let script = "mkdir -p out; ls out >> seen; truncate -s 10M out/$1; echo out/$1 > $WORK_DIR/removed-files.txt";
    let app = start(&sandbox, 1, &format!("dir_quota_gb: 'DIR~{}'", gb(5)), script, 5);
    sandbox.wait_for_tasks(app, "succeeded", 5);
    assert_eq!(sandbox.read("seen"), "");
}

#[test]
fn too_little_free_space_holds_tasks_and_fails_none() {
    let sandbox = Sandbox::new();
    let held = start(&sandbox, 1, "free_space_gb: 'DIR~100000000'", "true", 1);
    wait_for_gate(&sandbox, "free_space_gb");
    let free = start(&sandbox, 1, "free_space_gb: 'DIR~0.0001'", "true", 1);
    sandbox.wait_for_tasks(free, "succeeded", 1);
    assert_eq!(sandbox.tasks(held)[0]["status"], "ready");
}
