//! Records of what ran, `on_end`, `keep_days` and `app prune` on PostgreSQL.

use crate::database::Database;
use crate::support::*;

#[test]
fn old_records_go_and_the_rest_can_be_searched() {
    let (database, sandbox) = (Database::start(), Sandbox::new());
    let _server = sandbox.start_server(&database.store());
    sandbox.app(
        r#"
        keep_days: 0.00001
        on_end: echo $APP_OUTCOME >> ends
        modules:
          make: {for_each: {sample: [s1, s2, s3]}, run: seq 30000}
          check: {from: make, run: [test, "{sample}", "!=", s2]}
        "#,
    );
    sandbox.scalebox("run --wait").exits(1);
    assert_eq!(sandbox.wait_for_file("ends"), "failed");
    wait_until("the sweep", || table(&sandbox.tasks(1), "module status") == ["make succeeded", "check failed"]);
    let failed = sandbox.scalebox("task list --json --field sample=s2 --failed").json();
    let found = sandbox.scalebox("task list --json --failed --body").arg(failed["body"].as_str().unwrap()).json();
    assert_eq!(sandbox.record(found["id"].as_u64().unwrap())["command"], "test s2 '!=' s2");
    let report = sandbox.scalebox("app report --json").json();
    assert_eq!([&report["modules"][0]["attempts"], &report["failures"][0]["tasks"][0]["parent_task_id"]], [3, 2]);
    assert_eq!(sandbox.scalebox("app prune --older-than 0s --failed --json").json()["id"], 1);
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
}
