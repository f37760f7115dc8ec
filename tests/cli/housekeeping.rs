//! Sizes, `app prune` and `keep_days`.

use crate::support::*;

#[test]
fn a_prune_deletes_what_it_is_asked_to_and_says_so() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run --wait -- head -c 3000000 /dev/zero").stdin("/dev/null\n").ok();
    sandbox.scalebox("run --wait -- false").stdin("a\n").exits(1);
    sandbox.app("modules: {work: {run: 'true', parameters: {slot_req: {cpu: 100000}}}}");
    sandbox.scalebox("run a").ok();
    assert_contains(sandbox.scalebox("app list").ok().lines().nth(1).unwrap(), "succeeded  2.9 MiB");

    let pruned = |options: &str| table(&sandbox.scalebox(format!("app prune --json {options}")).rows(), "id outcome");
    assert_eq!(pruned("--older-than 30d --failed"), [""; 0]);
    assert_eq!(pruned("--older-than 0s --failed --dry-run"), ["1 succeeded", "2 failed"]);
    assert_eq!(pruned("--older-than 0s"), ["1 succeeded"]);
    assert_eq!(pruned("--older-than 0s --failed"), ["2 failed"]);
    assert_eq!(table(&sandbox.scalebox("app list --json").rows(), "id outcome"), ["3 stalled"]);
    for (options, message) in
        [("", "--older-than"), ("--older-than 30", "`30d`"), ("--older-than 1d --app-id 3", "app delete")]
    {
        let refused = sandbox.scalebox(format!("app prune {options}")).run();
        assert!(refused.code != 0 && refused.stderr.contains(message), "{}", refused.stderr);
    }
}

#[test]
fn keep_days_deletes_old_successes_and_output_says_that_it_is_not_whole() {
    let sandbox = Sandbox::new();
    let yaml = r#"{keep_days: 0.00001, modules: {work: {run: 'seq 30000; [ "$1" != bad ]'}}}"#;
    sandbox.app(yaml);
    sandbox.scalebox("run --wait").stdin("a\nbad\nb\n").exits(1);
    wait_until("the sweep", || table(&sandbox.tasks(1), "body") == ["bad"]);
    let app = sandbox.scalebox("app show --json").json();
    assert_eq!([&app["tasks"]["succeeded"], &app["expired_tasks"]], [2, 2]);
    assert!((150_000..200_000).contains(&app["size_bytes"].as_u64().unwrap()), "{app}");
    assert_eq!(sandbox.scalebox("app report --json").json()["modules"][0]["attempts"], 3);
    sandbox.scalebox("task cancel --app-id 1 --failed").ok();
    assert_contains(&sandbox.scalebox("app output").exits(1).stderr, "`keep_days` has deleted");
}
