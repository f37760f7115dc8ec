//! `app update` changes what the file changes, and nothing else.

use crate::support::*;

/// What a further task of app 1 prints.
fn next_output(sandbox: &Sandbox, body: &str) -> String {
    sandbox.scalebox(format!("task add --app-id 1 {body}")).ok();
    sandbox.scalebox("app wait 1").ok();
    sandbox.scalebox("app output 1").ok().lines().last().unwrap().into()
}

#[test]
fn it_keeps_the_variables_directory_and_umask_of_the_run() {
    let sandbox = Sandbox::new();
    let yaml = "modules: {m: {run: 'echo $A $B ${P##*/} ${PWD##*/} $(umask) $TZ', \
                environments: ['A=${A:-none}', 'B=${B:-none}', 'P=${PWD}']}}";
    sandbox.write("app/app.yaml", yaml);
    sandbox.write("prod.env", "A=file\n");
    sandbox.shell("umask 027; B=shell TZ=UTC scalebox run --wait -e prod.env app one").ok();
    let update = |line: &str| sandbox.shell(&format!("cd /; umask 077; {line}")).arg(sandbox.dir()).ok();

    sandbox.write("prod.env", "A=edited\nB=weaker\n");
    update("scalebox app update 1");
    assert_eq!(next_output(&sandbox, "two"), "edited shell app work 0027 UTC");
    update("B=again scalebox app update 1 $0/app");
    assert_eq!(next_output(&sandbox, "three"), "edited again app work 0027 UTC");
    sandbox.write("other.env", "B=other\n");
    update("scalebox app update 1 -e $0/other.env");
    assert_eq!(next_output(&sandbox, "four"), "none other app work 0027 UTC");
}

#[test]
fn it_keeps_the_options_of_the_run() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {m: {run: 'false', slots: [h0]}}");
    sandbox.scalebox("run --max-failures 1 --app-name night7").ok();
    sandbox.scalebox("app update 1").ok();
    sandbox.scalebox("task add --app-id 1").stdin(numbers(50).replace(' ', "\n")).ok();
    assert_contains(&sandbox.scalebox("app wait").fails(1), "max_failures");
    assert_eq!(sandbox.scalebox("app show --json").json()["name"], "night7");
    sandbox.shell("scalebox app update 1 --max-failures 100 && scalebox app resume 1").ok();
    sandbox.wait_for_tasks(1, "failed", 50);
}

#[test]
fn it_takes_no_other_apps_file_unasked() {
    let sandbox = Sandbox::new();
    sandbox.write("first/app.yaml", "modules: {m: {run: echo first}}");
    sandbox.app("modules: {m: {run: echo second}}");
    sandbox.shell("scalebox run first && scalebox run -- echo").ok();
    assert_contains(&sandbox.scalebox("app update 1").fails(1), "not the app.yaml here");
    assert_contains(&sandbox.scalebox("app update 2").fails(1), "has no file");
    assert_eq!(next_output(&sandbox, "one"), "first");
    sandbox.scalebox("app update 1 .").ok();
    assert_eq!(next_output(&sandbox, "two"), "second");
}

#[test]
fn it_restarts_a_slot_only_if_its_code_has_changed() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", "echo >> setups; cp code/lib/version $WORK_DIR");
    sandbox.script("code/run.sh", "cat $WORK_DIR/version");
    sandbox.write("code/lib/version", "1\n");
    sandbox.run_app("modules: {m: {slots: [h0], arguments: {code_path: code}}}", "one", 0);
    sandbox.scalebox("app update 1").ok();
    assert_eq!((next_output(&sandbox, "two"), sandbox.read("setups")), ("1".into(), "\n".into()));
    sandbox.write("code/lib/version", "2\n");
    sandbox.scalebox("app update 1").ok();
    assert_eq!(next_output(&sandbox, "three"), "2");
}

#[test]
fn a_running_task_still_reaches_a_module_that_was_renamed() {
    let fleet = Fleet::new(&[]);
    let yaml =
        "modules: {a: {run: 'touch on; ./await go; scalebox task add $1', sink_modules: [old]}, old: {run: 'true'}}";
    let app = fleet.run(yaml, "one");
    wait_until("the task", || fleet.path("on").exists());
    fleet.app(&yaml.replace("old", "new"));
    assert_contains(&fleet.scalebox("app update 1").exits(0).stderr, "running tasks may send to it");
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(routes(&fleet.tasks(app)), ["a:one", "old:one"]);
}

#[test]
fn a_mended_schedule_begins_to_tick() {
    let sandbox = Sandbox::new();
    let yaml = "modules: {clock: {base_image: 'builtin:cron', sink_modules: [tick], environments: [SCHEDULE=61 * * * *, COUNT=1]}, tick: }";
    sandbox.run_app(yaml, "", 1);
    sandbox.app(&yaml.replace("61 * * * *", "@every 1s"));
    sandbox.shell("scalebox app update 1 && scalebox app wait").ok();
    assert_eq!(table(&sandbox.tasks(1), "module status"), ["clock succeeded", "tick succeeded"]);
}
