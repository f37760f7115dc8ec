//! `server backup`, `server restore`, a store apart from the home, and a damaged one.

use crate::support::*;
use std::os::unix::fs::FileExt;

#[test]
fn a_restore_goes_back_to_the_backup_and_can_itself_be_undone() {
    let sandbox = Sandbox::new();
    let apps = || sandbox.scalebox("app list --json").rows().len();
    sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0);
    sandbox.scalebox("server backup one.backup").ok();
    assert_eq!(sandbox.shell("stat -c %a one.backup").ok(), "600\n");
    sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0);
    let said = sandbox.scalebox("server restore one.backup").exits(0).stderr;
    assert_eq!(apps(), 1);
    assert_eq!(table(&sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0), "app_id id"), ["3 3"]);
    sandbox.scalebox("server restore").arg(said.trim().rsplit(' ').next().unwrap()).ok();
    assert_eq!(apps(), 2);
}

#[test]
fn a_bad_file_changes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0);
    sandbox.shell("scalebox server backup whole && head -c 9000 whole > cut && : > empty").ok();
    assert_contains(&sandbox.scalebox("server restore").arg(sandbox.home().join("state.db")).fails(1), "-wal file");
    for (file, part) in [("cut", "cannot restore cut"), ("empty", "not a backup"), ("app.yaml", "not a backup")] {
        assert_contains(&sandbox.scalebox(format!("server restore {file}")).fails(1), part);
    }
    sandbox.shell("scalebox server stop && rm -f $SCALEBOX_HOME/state.db-*").ok();
    assert_contains(&sandbox.scalebox("server backup").arg(sandbox.home().join("state.db")).fails(1), "in use");
    assert_eq!(sandbox.tasks(1).len(), 1);
}

#[test]
fn a_server_that_is_given_no_store_keeps_to_the_last_one() {
    let sandbox = Sandbox::new();
    let server = sandbox.start_server("--store apart.db");
    sandbox.scalebox("global set colour red").ok();
    drop(server);
    let server = sandbox.start_server("");
    assert_eq!(sandbox.scalebox("global get colour").ok(), "red\n");
    drop(server);
    assert_eq!(sandbox.scalebox("global get colour").ok(), "red\n");
    sandbox.shell("scalebox server stop && rm apart.db").ok();
    assert_contains(&sandbox.scalebox("global get colour").fails(1), "apart.db");
    assert!(!sandbox.home().join("state.db").exists());
}

#[test]
fn a_revoked_token_stays_revoked_after_a_restore() {
    let fleet = Fleet::new(&[]);
    let agent = fleet.agent("n1", "");
    fleet.shell("scalebox server backup b && scalebox token revoke 1 && scalebox server restore b").ok();
    assert_contains(&agent.fails(1), "token 1 has been revoked");
}

#[test]
fn what_is_not_its_own_to_use_is_refused_as_a_store_and_left_alone() {
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    let start = |store: &str| sandbox.scalebox("server start --store").arg(store).fails(1);
    for store in ["host=db password=hunter2", "postgres:/me:hunter2@db/state", "mysql://me:hunter2@db", "me@db/state"] {
        let error = start(store);
        assert!(error.contains("postgres:// URL") && !error.contains("hunter2"), "{error}");
    }
    assert_eq!(sandbox.dir().read_dir().unwrap().count(), 0);

    rusqlite::Connection::open(sandbox.path("notes.db")).unwrap().execute_batch("CREATE TABLE notes (text)").unwrap();
    let before = std::fs::read(sandbox.path("notes.db")).unwrap();
    assert_contains(&start("notes.db"), "no state of a scalebox server");
    assert!(std::fs::read(sandbox.path("notes.db")).unwrap() == before);

    let holder = other.server_pid();
    std::os::unix::fs::symlink(other.home().join("state.db"), sandbox.path("link.db")).unwrap();
    assert_contains(&start("link.db"), &format!("process {holder}"));
}

#[test]
fn a_damaged_store_takes_no_more_changes_and_its_advice_brings_the_backup_back() {
    let sandbox = Sandbox::new();
    sandbox.app("parameters: {initial_status: PAUSED}\nmodules: {work: {run: 'true'}}");
    sandbox.shell("seq 3 | scalebox run && scalebox server backup b && scalebox server stop").ok();
    let store = sandbox.home().join("state.db");
    let sql = "SELECT (rootpage - 1) * page_size FROM sqlite_schema, pragma_page_size WHERE name = 'tasks'";
    let offset: u32 = rusqlite::Connection::open(&store).unwrap().query_row(sql, [], |row| row.get(0)).unwrap();
    let file = std::fs::File::options().write(true).open(&store).unwrap();
    file.write_all_at(&[0xff; 100], offset.into()).unwrap();

    assert_contains(&sandbox.scalebox("task list").fails(1), "damaged");
    sandbox.scalebox("app resume --app-id 1").run();
    wait_until("the damage to show", || sandbox.scalebox("explain").ok().contains("restore a backup"));
    assert_contains(&sandbox.scalebox("global set colour red").fails(1), "damaged");
    sandbox.scalebox("server stop").ok();
    file.write_all_at(&[0xff; 100], 0).unwrap();
    assert_contains(&sandbox.scalebox("status").fails(1), "restore a backup");

    sandbox.shell("mv $SCALEBOX_HOME/state.db* . && scalebox server restore b && scalebox app resume --app-id 1").ok();
    sandbox.scalebox("app wait --timeout 60").ok();
}

/// Twenty tasks that are only in the log, and the files as a power loss would leave them.
fn crashed_store() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.app("parameters: {initial_status: PAUSED}\nmodules: {work: {run: 'true'}}");
    sandbox.shell("scalebox run && scalebox server backup b && scalebox server stop").ok();
    sandbox.shell("for n in $(seq 20); do scalebox task add --app-id 1 $n; done").ok();
    // The index is copied first, so that it is not ahead of the log.
    sandbox.shell("mkdir copy && cp $SCALEBOX_HOME/state.db{-shm,-wal,} copy && scalebox server stop").ok();
    sandbox.shell("cp copy/* $SCALEBOX_HOME").ok();
    sandbox
}

#[test]
fn damage_in_the_log_is_named_and_both_ways_on_work() {
    let sandbox = crashed_store();
    let zeros = "dd if=/dev/zero of=$SCALEBOX_HOME/state.db-wal bs=4096 count=2 seek=40 conv=notrunc";
    let damage = || sandbox.shell(&format!("cp copy/* $SCALEBOX_HOME && rm $SCALEBOX_HOME/*-shm && {zeros}")).ok();
    let sums = || sandbox.shell("cksum $SCALEBOX_HOME/state.db{,-*}").ok();
    damage();
    let before = sums();
    let said = sandbox.scalebox("task list --app-id 1").fails(1);
    assert_contains(&said, "state.db-wal is damaged");
    assert_contains(&sandbox.scalebox("server restore b").fails(1), "aside");
    assert_eq!(sums(), before);

    sandbox.shell(said.split_once("run: ").unwrap().1).ok();
    assert!((1..20).contains(&sandbox.tasks(1).len()));
    sandbox.scalebox("server stop").ok();

    damage();
    sandbox.shell("mv $SCALEBOX_HOME/state.db* . && scalebox server restore b").ok();
    assert_eq!(sandbox.tasks(1).len(), 0);
}

#[test]
fn a_log_that_is_missing_or_cut_short_is_named_and_a_whole_one_is_read() {
    let sandbox = crashed_store();
    for (damage, words) in [("rm", "is missing"), ("truncate -s 100000", "cut short"), ("truncate -s 0", "cut short")] {
        sandbox.shell(&format!("cp copy/* $SCALEBOX_HOME && {damage} $SCALEBOX_HOME/state.db-wal")).ok();
        assert_contains(&sandbox.scalebox("status").fails(1), words);
    }
    sandbox.shell("cp copy/* $SCALEBOX_HOME").ok();
    assert_eq!(sandbox.tasks(1).len(), 20);
}

#[test]
fn a_server_that_stops_leaves_all_its_state_in_the_one_file() {
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0);
    sandbox.scalebox("server stop").ok();
    std::fs::copy(sandbox.home().join("state.db"), other.path("copy.db")).unwrap();
    let _server = other.start_server("--store copy.db");
    assert_eq!(other.tasks(1)[0]["status"], "succeeded");
}

#[test]
fn a_restore_repeats_no_task_that_must_never_run_twice() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        parameters: {initial_status: PAUSED}
        modules:
          check: {run: 'scalebox task add "$1"', sink_modules: [pay]}
          pay: {run: 'echo "$1" >> ledger', parameters: {rerun: never}}
        "#;
    let app = fleet.run(yaml, "pay,waiting check,emitted");
    fleet.scalebox("server backup state.backup").ok();
    fleet.on(app, "app resume");
    fleet.finish(app, 0);
    fleet.scalebox("server restore state.backup").ok();
    fleet.on(app, "app resume");
    fleet.finish(app, 1);
    assert_eq!(sorted_lines(&fleet.read("ledger")), ["emitted", "waiting"]);
    assert_eq!(fleet.table(app, "module body code"), ["pay waiting 123", "check emitted 0", "pay emitted 123"]);
    assert_contains(&fleet.on(app, "event list"), "`rerun: never`");
    fleet.on(app, "task cancel --failed");
    fleet.finish(app, 0);
}
