//! `server backup`, `server restore`, and a store apart from the home.

use crate::support::*;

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
    assert_eq!(sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0)[0]["app_id"], 3);
    sandbox.scalebox("server restore").arg(said.trim().rsplit(' ').next().unwrap()).ok();
    assert_eq!(apps(), 2);
}

#[test]
fn a_bad_file_changes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {work: {run: 'true'}}", "1\n", 0);
    sandbox.shell("scalebox server backup whole && head -c 9000 whole > cut && : > empty").ok();
    for (file, part) in [("cut", "cannot restore cut"), ("empty", "not a backup"), ("app.yaml", "not a backup")] {
        assert_contains(&sandbox.scalebox(format!("server restore {file}")).fails(1), part);
    }
    assert_contains(&sandbox.scalebox("server backup").arg(sandbox.home().join("state.db")).fails(1), "in use");
    assert_eq!(sandbox.tasks(1).len(), 1);
}

#[test]
fn a_server_that_starts_by_itself_keeps_to_the_last_store() {
    let sandbox = Sandbox::new();
    let server = sandbox.start_server("--store apart.db");
    sandbox.scalebox("global set colour red").ok();
    drop(server);
    assert_eq!(sandbox.scalebox("global get colour").ok(), "red\n");
    sandbox.shell("scalebox server stop && rm apart.db").ok();
    assert_contains(&sandbox.scalebox("global get colour").fails(1), "apart.db");
    assert!(!sandbox.home().join("state.db").exists());
}
