//! Stores that earlier releases wrote, with apps in mid-run, open whole and finish. `fixtures/make` wrote each.

use crate::support::*;

#[test]
fn a_store_of_format_1_opens_and_its_apps_finish() {
    let sandbox = Sandbox::new();
    std::fs::create_dir_all(sandbox.home()).unwrap();
    std::fs::write(sandbox.home().join("state.db"), include_bytes!("../fixtures/format-1.db")).unwrap();
    sandbox.scalebox("global set go yes").ok();
    sandbox.scalebox("app resume 3").ok();
    let output = |app| {
        sandbox.scalebox(format!("app wait --timeout 80 {app}")).ok();
        sandbox.scalebox(format!("app output -k {app}")).ok()
    };
    assert_eq!(output(1), "merged\n");
    assert_eq!(sandbox.scalebox("semaphore get left --app-id 1").ok(), "0\n");
    assert_eq!(sorted_lines(&output(2)), ["a", "b", "c", "d"]);
    assert_eq!(sandbox.scalebox("semaphore get host_vtask_size:head:h0 --app-id 2").ok(), "2\n");
    assert_eq!(output(3), "one\ntwo\nthree\n");
    wait_until("the service", || table(&sandbox.scalebox("slot list --app-id 4 --json").rows(), "status") == ["ON"]);
    assert_contains(&sandbox.scalebox("quota list").ok(), "survey");
    assert_eq!(sandbox.scalebox("status --json").json()["apps"], 5);
    sandbox.scalebox("task retry --app-id 5 --status failed").ok();
    assert_eq!(output(5), "yes\nlate\n");
    assert_eq!(sandbox.scalebox("queue pull disks").ok(), "/data/d3\n");
    assert_eq!(sandbox.scalebox("task add --app-id 1").stdin("start\n").ok(), "{\"num_tasks\":0}\n");
}
