//! `init`, and the files that `generate` makes for other tools.

use crate::support::*;

#[test]
fn init_writes_an_app_that_finishes_and_overwrites_nothing() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("init 'my app'").ok();
    sandbox.scalebox("run --wait 'my app'").ok();
    assert_eq!(sandbox.scalebox("app output -k").ok(), "ONE\nTWO\nTHREE\n");
    sandbox.write("other/split/run.sh", "mine");
    assert_contains(&sandbox.scalebox("init other").fails(1), "exists already");
    assert!(sandbox.read("other/split/run.sh") == "mine" && !sandbox.path("other/app.yaml").exists());
}

#[test]
fn completions_and_manual_pages_reach_every_level_of_command() {
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.scalebox("generate completions bash").ok(), "--sink-module");
    sandbox.scalebox("generate man pages").ok();
    assert_contains(&sandbox.read("pages/scalebox-task-add.1"), r"sink\-module");
}

#[test]
fn the_published_schema_is_the_current_one() {
    let current = Sandbox::new().scalebox("generate schema").ok();
    assert!(
        current == include_str!("../../docs/app.schema.json"),
        "run `scalebox generate schema > docs/app.schema.json`"
    );
}
