//! Apps that have left the server's memory behave as those that have not.

use crate::support::*;

/// More than the server keeps in memory.
const MANY: usize = 140;

fn push_out(sandbox: &Sandbox) {
    sandbox.shell(&format!("for _ in $(seq {MANY}); do scalebox run -- true </dev/null; done")).ok();
}

fn apps_in_memory(sandbox: &Sandbox) -> Vec<u64> {
    let store = rusqlite::Connection::open(sandbox.home().join("state.db")).unwrap();
    let mut keys = store.prepare("SELECT CAST(key AS INTEGER) FROM documents WHERE kind = 'app'").unwrap();
    keys.query_map([], |row| row.get::<_, i64>(0)).unwrap().map(|id| id.unwrap() as u64).collect()
}

/// App 1, with tasks 1 and 2, of which the second has failed. Its slots are down.
fn with_an_old_app() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .app("modules: {work: {run: 'test -e $1 && echo $1', slots: [h0], parameters: {slot_timeout_minutes: 0.001}}}");
    sandbox.scalebox("run --wait").stdin("app.yaml\nlate\n").exits(1);
    wait_until("the slot's end", || sandbox.scalebox("slot list --json").rows()[0]["status"] == "READY");
    sandbox
}

#[test]
fn lists_and_totals_keep_an_old_app_across_a_restart() {
    let sandbox = with_an_old_app();
    let before = sandbox.scalebox("app list --json").rows().remove(0);
    push_out(&sandbox);
    sandbox.scalebox("server stop").ok();
    let apps = sandbox.scalebox("app list --json").rows();
    assert_eq!((apps.len(), &apps[0]), (MANY + 1, &before));
    assert!(apps_in_memory(&sandbox).len() < MANY && !apps_in_memory(&sandbox).contains(&1));
    let totals = || {
        let status = sandbox.scalebox("status --json").json();
        [&status["apps"], &status["tasks"]["succeeded"], &status["tasks"]["failed"]].map(|n| n.as_u64().unwrap())
    };
    assert_eq!(totals(), [MANY as u64 + 1, 1, 1]);
    sandbox.scalebox("app delete 1").ok();
    assert_eq!(totals(), [MANY as u64, 0, 0]);
    sandbox.scalebox("app show 1").fails(2);
    assert_eq!(sandbox.scalebox("app list --json").rows().len(), MANY);
}

#[test]
fn an_old_app_comes_back_by_its_task_its_module_or_another_apps_task() {
    let sandbox = with_an_old_app();
    sandbox.write("late", "");
    sandbox.write("other", "");
    for command in [
        "scalebox task retry 2",
        "scalebox task add --module-id 1 app.yaml",
        "echo other | scalebox run --wait -- scalebox task add --app-id 1",
    ] {
        wait_until("the slots' end", || sandbox.scalebox("status --json").json()["slots_on"] == 0);
        push_out(&sandbox);
        assert!(!apps_in_memory(&sandbox).contains(&1));
        sandbox.shell(command).ok();
        sandbox.scalebox("app wait 1").ok();
    }
    assert_eq!(sandbox.scalebox("app output 1 -k").ok(), "app.yaml\nlate\nother\n");
}

#[test]
fn an_old_app_is_the_newest_once_all_later_ones_are_deleted() {
    let sandbox = with_an_old_app();
    push_out(&sandbox);
    sandbox.shell(&format!("for app in $(seq {} -1 2); do scalebox app delete $app; done", MANY + 1)).ok();
    assert_eq!(sandbox.scalebox("app show --json").json()["id"], 1);
}
