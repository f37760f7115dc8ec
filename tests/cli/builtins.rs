//! The built-in modules that need no other program.

use crate::support::*;

fn listed(sandbox: &Sandbox, line: &str) -> Vec<String> {
    let tasks = sandbox.tasks(sandbox.scalebox("run --wait").stdin(line).app_id());
    assert!(tasks[1..].iter().all(|task| task["headers"]["source_url"] == sandbox.path("in").to_str().unwrap()));
    column(&tasks[1..], "body").into_iter().map(String::from).collect()
}

#[test]
fn dir_list_emits_the_entries_that_its_options_select() {
    let sandbox = Sandbox::new();
    for file in ["in/top.txt", "in/d/a,{b}.txt", "in/d/line\nbreak.dat", "in/d/sub/c.txt"] {
        sandbox.write(file, "");
    }
    sandbox.app(
        "modules:
           list: {base_image: hub.example/scalebox/dir-list:1, environments: ['PREFIX_URL=${PWD}/in'], sink_modules: [use]}
           use: {run: 'true'}",
    );
    assert_eq!(listed(&sandbox, "d"), ["d/a,{b}.txt", "d/line\nbreak.dat", "d/sub/c.txt"]);
    assert_eq!(listed(&sandbox, r#".,{"regex_filter":"[cp]\\.txt$"}"#), ["d/sub/c.txt", "top.txt"]);
    assert_eq!(listed(&sandbox, r#".,{"entry_type":"directory"}"#), ["d", "d/sub"]);
    assert_contains(&sandbox.scalebox("run --wait").stdin("absent").fails(1), "cannot list");
    assert_contains(&sandbox.scalebox("run --wait").stdin("../in").fails(1), "leads out");
}

#[test]
fn dir_list_enters_links_to_directories_and_skips_loops() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir -p in/d far && touch in/d/a far/b && ln -s ../../far in/d/link && ln -s ../in far/back").ok();
    sandbox.app(
        "modules:
           list: {base_image: scalebox.net/platform/dir-list, environments: ['PREFIX_URL=${PWD}/in'], sink_modules: [use]}
           use: {run: 'true'}",
    );
    assert_eq!(listed(&sandbox, "."), ["d/a", "d/link/b"]);
    assert_contains(sandbox.record(1)["stderr"].as_str().unwrap(), "in/d/link/back");
    assert_eq!(listed(&sandbox, r#".,{"entry_type":"directory"}"#), ["d", "d/link"]);
}

#[test]
fn cron_emits_rising_times() {
    let sandbox = Sandbox::new();
    sandbox.app(
        "modules:
           clock: {base_image: 'builtin:cron', environments: [COUNT=3], sink_modules: [tick]}
           tick: {run: 'date -d \"$1\"'}",
    );
    let tasks = sandbox.tasks(sandbox.scalebox("run --wait").stdin("@every 50ms").app_id());
    let times = column(&tasks[1..], "body");
    assert!(times.len() == 3 && times.is_sorted(), "{times:?}");
    assert_contains(&sandbox.scalebox("run --wait").stdin("61 * * * *").fails(1), "`61` is not a number from 0 to 59");
}

#[test]
fn wait_queue_starts_one_vtask_for_each_task_within_the_permits() {
    let sandbox = Sandbox::new();
    sandbox.app(
        r#"modules:
           queue: {base_image: 'builtin:wait-queue'}
           head:
             run: 'echo "+$1 $(. functions.sh; get_header "$2" note)" >> log; echo "$1" > $WORK_DIR/sink-tasks.txt'
             parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
             sink_modules: [tail]
           tail: {run: 'echo "-$1" >> log', parameters: {vtask_role: tail}}"#,
    );
    sandbox.scalebox("run --wait").stdin("a,{\"note\":\"kept\"}\nb\nc\n").ok();
    assert_eq!(sandbox.read("log"), "+a kept\n-a\n+b \n-b\n+c \n-c\n");
    assert_eq!(column(&sandbox.scalebox("vtask list --json").rows(), "status"), ["succeeded"; 3]);
}

#[test]
fn cron_needs_no_start_task_and_no_cpu_and_stops_with_its_app() {
    let sandbox = Sandbox::new();
    sandbox.agent_pid("h0");
    sandbox.scalebox("host set h0 total.cpu=1").ok();
    sandbox.app(
        "modules:
           clock: {base_image: 'builtin:cron', environments: [SCHEDULE=@every 100ms], sink_modules: [tick]}
           tick: {run: scalebox app set-finished enough}",
    );
    let app = sandbox.scalebox("run --wait --timeout 60").app_id();
    let tasks = sandbox.tasks(app);
    assert_eq!(column(&tasks[..2], "status"), ["ready", "succeeded"]);
}

#[test]
fn cron_says_that_it_has_no_schedule_and_follows_each_update() {
    let sandbox = Sandbox::new();
    let write = |variables: &str| {
        sandbox.app(&format!(
            "modules:
               tick: {{run: 'echo $1 >> ticks'}}
               clock: {{base_image: 'builtin:cron', environments: [{variables}], sink_modules: [tick]}}"
        ))
    };
    write("");
    assert_contains(&sandbox.scalebox("run").exits(0).stderr, "module clock has no schedule");
    write("SCHEDULE=@every 24h");
    sandbox.scalebox("app update --app-id 1").ok();
    sandbox.wait_for_tasks(1, "running", 1);
    write("SCHEDULE=@every 50ms, COUNT=2");
    sandbox.scalebox("app update --app-id 1").ok();
    sandbox.scalebox("app wait --timeout 60 1").ok();
    assert_eq!(column(&sandbox.tasks(1), "module"), ["clock", "tick", "tick"]);
}
