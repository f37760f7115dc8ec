//! The directory in which a task starts, and what a failed attempt leaves in `WORK_DIR`.

use crate::support::*;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

/// Answers each task of a resident script with the code of `work BODY`.
const SERVE: &str = r#"while read -r line; do
    [[ $line =~ \"id\":([0-9]+),\"body\":\"([^\"]*)\" ]]; id=${BASH_REMATCH[1]}
    work "${BASH_REMATCH[2]}"; echo "{\"id\":$id,\"code\":$?}" >&3
done"#;

/// An app of one slot, submitted in `job`, whose tasks run the shell function `work`.
fn start(sandbox: &Sandbox, is_resident: bool, settings: &str, work: &str) -> u64 {
    let (call, resident) = if is_resident { (SERVE, "yes") } else { ("work \"$1\"", "no") };
    sandbox.script("code/run.sh", &format!("work() {{\n{work}\n}}\n{call}"));
    let arguments = format!("code_path: ./code, quarantine: no, resident: {resident}, {settings}");
    sandbox.app(&format!("modules: {{work: {{slots: [h0], arguments: {{{arguments}}}}}}}"));
    fs::create_dir(sandbox.path("job")).unwrap();
    sandbox.scalebox("run -f ../app.yaml").dir(sandbox.path("job")).app_id()
}

/// Adds one task, and gives its last record once it has ended.
fn run_task(sandbox: &Sandbox, app: u64, body: &str) -> serde_json::Value {
    sandbox.scalebox(format!("task add --app-id {app} {body}")).ok();
    let task = wait_for("the task to end", || {
        sandbox.tasks(app).pop().filter(|task| task["status"] == "succeeded" || task["status"] == "failed")
    });
    sandbox.record(task["id"].as_u64().unwrap())
}

#[test]
fn files_left_in_a_stand_in_fail_their_task_until_the_directory_is_there() {
    for is_resident in [false, true] {
        let sandbox = Sandbox::new();
        let app = start(&sandbox, is_resident, "", r#"ls -A; : > $WORK_DIR/own; [[ $1 = quiet* ]] || echo r > $1.out"#);
        fs::remove_dir(sandbox.path("job")).unwrap();
        let record = run_task(&sandbox, app, "a");
        assert_eq!(record["cause"], "missing_directory");
        let named = format!("lacks the submitter's directory {}, so `a.out`", sandbox.path("job").display());
        assert_contains(record["message"].as_str().unwrap(), &named);
        for body in ["quiet1", "quiet2"] {
            assert_eq!(table(&[run_task(&sandbox, app, body)], "code stdout")[0].trim(), "0");
        }
        for body in ["appeared", "replaced"] {
            fs::create_dir(sandbox.path("job")).unwrap();
            assert_eq!(run_task(&sandbox, app, body)["code"], 0);
            fs::rename(sandbox.path("job"), sandbox.path(body)).unwrap();
            assert_eq!(sandbox.read(format!("{body}/{body}.out")), "r\n");
        }
    }
}

#[test]
fn a_setup_that_leaves_files_in_a_stand_in_fails_its_slot() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", "echo header > results.csv");
    sandbox.app("{parameters: {initial_status: PAUSED}, modules: {work: {arguments: {code_path: ./code}}}}");
    fs::create_dir(sandbox.path("job")).unwrap();
    let app = sandbox.scalebox("run -f ../app.yaml").dir(sandbox.path("job")).stdin("a\n").app_id();
    fs::remove_dir(sandbox.path("job")).unwrap();
    sandbox.scalebox(format!("app resume {app}")).ok();
    assert_contains(&sandbox.slot_error(app), "`results.csv` went into a stand-in");
}

#[test]
fn a_directory_may_have_any_name() {
    let sandbox = Sandbox::new();
    let dir = sandbox.path(OsStr::from_bytes(b"caf\xE9 'x'"));
    fs::create_dir(&dir).unwrap();
    sandbox.scalebox("run --wait -- touch").dir(&dir).stdin("made\n").ok();
    assert!(dir.join("made").exists());
}

const MAKE_AND_LIST: &str = r#"
    cd $WORK_DIR
    find . -type f -not -name 'bulk*' | sort | xargs
    mkdir -p cache/deep new-$1; touch $1 cache/deep/$1 new-$1/file
    [[ $1 = good* ]]"#;

#[test]
fn a_failed_attempts_files_go_and_all_earlier_ones_stay() {
    for is_resident in [false, true] {
        let sandbox = Sandbox::new();
        sandbox.script("code/setup.sh", "cd $WORK_DIR; mkdir cache; touch cache/model");
        let app = start(&sandbox, is_resident, "", MAKE_AND_LIST);
        let seen = ["bad1", "good1", "bad2", "good2"].map(|body| run_task(&sandbox, app, body)["stdout"].take());
        let after_good = "./cache/deep/good1 ./cache/model ./good1 ./new-good1/file\n";
        assert_eq!(seen, ["./cache/model\n", "./cache/model\n", after_good, after_good]);
    }
}

#[test]
fn a_crowded_work_dir_is_rolled_back_where_files_have_birth_times() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", "cd $WORK_DIR; touch bulk{1..200}");
    // The pause takes the new files past the tick of the file system's clock in which the task started.
    let app = start(&sandbox, false, "", &format!("sleep 0.05; ls $WORK_DIR | grep -c bulk >&2{MAKE_AND_LIST}"));
    let [.., last] = ["good1", "bad", "good2"].map(|body| run_task(&sandbox, app, body));
    assert_eq!(last["stderr"], "200\n");
    let seen = last["stdout"].as_str().unwrap();
    assert_eq!(seen.matches("good1").count(), 3);
    assert_eq!(seen.contains("bad"), sandbox.dir().metadata().unwrap().created().is_err());
}

#[test]
fn a_retry_after_a_timeout_starts_clean_unless_the_files_are_reserved() {
    for (reserved, seen) in [("no", ""), ("yes", "partial\n")] {
        let sandbox = Sandbox::new();
        let settings = format!("retry_rules: ['124'], task_max_seconds: 2, reserved_on_exit: {reserved}");
        let work = "ls $WORK_DIR; [ $TASK_ATTEMPT = 2 ] || { : > $WORK_DIR/partial; sleep 600; }";
        let app = start(&sandbox, false, &settings, work);
        let record = run_task(&sandbox, app, "a");
        assert_eq!((&record["code"], &record["stdout"]), (&0.into(), &seen.into()));
    }
}

#[test]
fn what_a_daemon_makes_during_a_failed_attempt_stays() {
    let sandbox = Sandbox::new();
    let daemon = "until [ -p ask ]; do sleep 0.01; done; : > data/table; exec 5> log; echo > ask; exec sleep 600";
    sandbox.script("code/setup.sh", &format!("cd $WORK_DIR; mkdir data; ({daemon}) &"));
    let app = start(&sandbox, false, "", "cd $WORK_DIR; echo * data/*; [ $1 = bad ] && mkfifo ask && cat ask; false");
    run_task(&sandbox, app, "bad");
    assert_eq!(run_task(&sandbox, app, "look")["stdout"], "data log data/table\n");
}
