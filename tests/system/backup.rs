//! A backup taken under load, from either store into either store.

use crate::database::Database;
use crate::support::*;

const TASKS: usize = 200;
const APP: &str = r#"
    modules:
      count:
        slots: ["h0:2"]
        run: |
          set -e
          [ $1 -lt 195 ] || ./await finish
          SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment counted
          scalebox task add --sink-module sink $1
      sink: {run: 'echo $1'}
    "#;

fn restores_into_both_stores(source_options: &str, database: &Database) {
    let source = Fleet::with_server_options(source_options, &[]);
    let (app, token) = (source.run(APP, &numbers(TASKS)), source.scalebox("server join-token").ok());
    source.wait_for_tasks(app, "succeeded", 30);
    source.scalebox("server backup state.backup").ok();
    source.release("finish");
    source.finish(app, 0);
    source.scalebox("server stop").ok();

    for options in ["", &database.store()] {
        let target = Fleet::with_server_options(options, &[]);
        target.run("modules: {other: {run: 'echo $$ > pid; ./await never'}}", "1");
        let replaced_task = target.wait_for_file("pid").parse().unwrap();
        let said = target.scalebox("server restore").arg(source.path("state.backup")).exits(0).stderr;
        assert_contains(&said, "before-restore");
        target.finish(app, 0);
        assert_eq!(column(&target.tasks(app), "status"), ["succeeded"; 2 * TASKS]);
        assert_eq!(target.on(app, "semaphore get counted"), TASKS.to_string());
        assert_eq!(target.scalebox("app list --json").rows().len(), 1);
        wait_until("the replaced app's task to end", || !is_alive(replaced_task));
        let fingerprint = |token: &str| token.split('/').nth(2).map(String::from);
        assert_eq!(fingerprint(&target.scalebox("server join-token").ok()), fingerprint(&token));
    }
}

#[test]
fn a_backup_of_sqlite_restores_into_both_stores() {
    restores_into_both_stores("", &Database::start());
}

#[test]
fn a_backup_of_postgresql_restores_into_both_stores() {
    let database = Database::start();
    restores_into_both_stores(&database.store(), &database);
}
