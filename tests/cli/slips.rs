//! Ordinary slips are refused before anything runs, or are read as they were meant.

use crate::support::*;

#[test]
fn gnu_parallels_syntax_is_never_taken_for_a_files_name() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "first");
    sandbox.write("in/b.txt", "second");
    sandbox.scalebox("run --wait -- mv {} {.}.md").stdin("a.txt\n").ok();
    sandbox.run_app("modules: {move: {run: [mv, '{}', 'moved-{/}']}}", "in/b.txt", 0);
    assert_eq!([sandbox.read("a.md"), sandbox.read("moved-b.txt")], ["first", "second"]);
    assert_eq!(sandbox.scalebox("run --wait -- cat ::: a.md").ok(), "first");
    assert_eq!(sandbox.scalebox("run --wait -- grep -cE '^[a-z]{5}$'").stdin("a.md").ok(), "1\n");
}

#[test]
fn braces_in_a_shell_line_are_refused_unless_a_tool_replaces_them() {
    let sandbox = Sandbox::new();
    sandbox.write("in/a", "text");
    sandbox.app("modules:\n  pack:\n    run: gzip < \"$1\" > {}.gz\n");
    assert_contains(&sandbox.scalebox("run --wait").stdin("in/a").fails(1), "`{}` is not the body");
    assert!(!sandbox.path("{}.gz").exists());
    sandbox.run_app("modules:\n  copy:\n    run: find \"$1\" -type f -exec cp {} {}.bak \\;\n", "in/a", 0);
    assert_eq!(sandbox.read("in/a.bak"), "text");
}

#[test]
fn a_mistyped_guard_creates_no_app() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: touch ran, parameters: {task_max_second: 1}}}");
    assert_contains(&sandbox.scalebox("run --wait x").fails(1), "did you mean `task_max_seconds`?");
    assert!(!sandbox.has_server());
    assert_contains(&sandbox.scalebox("agent --resource mem=4").fails(1), "did you mean `mem_gb`?");
}

#[test]
fn a_misnamed_script_is_refused_and_runs_once_it_is_named() {
    let sandbox = Sandbox::new();
    sandbox.script("code/main.sh", "echo did $1");
    sandbox.script("code/setup.sh", "true");
    sandbox.app("modules: {work: {arguments: {code_path: code}}}");
    assert_contains(&sandbox.scalebox("run --wait x").fails(1), "has main.sh but no run.sh");
    sandbox.run_app("modules: {work: {arguments: {code_path: code}, environments: [ACTION_RUN=main.sh]}}", "x", 0);
    assert_eq!(sandbox.scalebox("app output").ok(), "did x\n");
}

#[test]
fn an_env_file_gives_what_a_shell_would() {
    let sandbox = Sandbox::new();
    sandbox.write("x.env", "A='it'\\''s'\nB='it'\"'\"'s'\nC=~/in\nD=\"$C/a b\"\nE='pa$$word'\n");
    sandbox.app("modules: {work: {run: 'echo \"$V\"', environments: ['V=${A}|${B}|${C}|${D}|${E}']}}");
    sandbox.scalebox("run --wait -e x.env a").ok();
    let by_shell = sandbox.shell(r#". ./x.env; echo "$A|$B|$C|$D|$E""#).ok();
    assert!(by_shell.starts_with("it's|it's|/"), "{by_shell}");
    assert_eq!(sandbox.scalebox("app output").ok(), by_shell);

    sandbox.write("y.env", "\nDAY=$(date +%F)\n");
    assert_contains(&sandbox.scalebox("run --wait -e y.env -- printenv").stdin("DAY").fails(1), "y.env:2");
    sandbox.write("z.env", "OUT=$NO_SUCH_NAME/out\n");
    assert_contains(&sandbox.scalebox("run --wait -e z.env -- printenv").stdin("OUT").fails(1), "z.env:1");
}

#[test]
fn a_comment_in_a_semaphore_file_makes_no_semaphore() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {work: {run: 'true'}}", "", 0);
    sandbox.write("counts", "left:5 # see ticket:2\n");
    sandbox.scalebox("semaphore create --app-id 1 --sema-file counts").ok();
    assert_eq!(sandbox.scalebox("semaphore ls").json(), serde_json::json!({"left": 5}));
}

#[test]
fn a_mistyped_app_does_not_start_the_app_here() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'true'}}");
    sandbox.write("staging/app.yaml", "modules: {other: {run: 'true'}}");
    sandbox.write("nightly.yaml", "modules: {other: {run: 'true'}}");
    for (word, advice) in [
        ("./stagin/", "the app `./staging`"),
        ("stagin", "the app `staging`"),
        ("nightly", "the app `nightly.yaml`"),
        ("nightly.yam", "the app `nightly.yaml`"),
        ("apps/other", "looks like the path"),
    ] {
        assert_contains(&sandbox.scalebox("run").arg(word).fails(1), advice);
    }
    assert!(!sandbox.has_server());
    for (command, body) in [
        ("scalebox run -- ./stagin/", "./stagin/"),
        ("scalebox run -- stagin </dev/null", "stagin"),
        ("scalebox run . -- stagin", "stagin"),
        ("scalebox run . apps/other", "apps/other"),
        ("echo ./stagin/ | scalebox run", "./stagin/"),
        ("scalebox run s3://bucket/key", "s3://bucket/key"),
        ("scalebox run night-7", "night-7"),
    ] {
        assert_eq!(routes(&sandbox.tasks(sandbox.shell(command).app_id())), [format!("work:{body}")], "{command}");
    }
    let piped = sandbox.scalebox("run -- ./no-such-tool").stdin("a").app_id();
    assert_eq!(routes(&sandbox.tasks(piped)), ["main:a"]);
}

#[test]
fn the_cluster_option_replaces_the_files_and_outlasts_an_update() {
    let sandbox = Sandbox::new();
    sandbox.write("lab.yaml", "clusters: {lab: {parameters: {data_root: lab-data}, hosts: {h0: {}}}}");
    sandbox.scalebox("cluster create lab.yaml").ok();
    sandbox
        .app("cluster: far\nmodules: {work: {run: 'echo $CLUSTER $DATA', environments: ['DATA=${CLUSTER_DATA_DIR}']}}");
    sandbox.scalebox("run --wait --cluster lab a").ok();
    sandbox.shell("scalebox app update 1 && scalebox task add --app-id 1 b && scalebox app wait 1").ok();
    assert_eq!(sandbox.scalebox("app output").ok(), format!("lab {}\n", sandbox.path("lab-data").display()).repeat(2));

    assert_contains(&sandbox.scalebox("run --slot-regex h0:2").fails(1), "are for an app with no file");
    assert_contains(&sandbox.scalebox("run lab.yaml a").fails(1), "has no `modules`");
    sandbox.app("modules: {work: {run: 'true', cluster: far}}");
    assert_contains(&sandbox.scalebox("run --cluster lab").fails(1), "every module names its own");
}

#[test]
fn an_update_does_not_pass_over_a_new_data_root() {
    let sandbox = Sandbox::new();
    let app = |root| {
        format!("clusters: {{local: {{parameters: {{data_root: {root}}}}}}}\nmodules: {{work: {{run: 'true'}}}}")
    };
    sandbox.run_app(&app("old"), "a", 0);
    sandbox.scalebox("app update 1").ok();
    sandbox.app(&app("new"));
    assert_contains(&sandbox.scalebox("app update 1").fails(1), "scalebox cluster create");
    sandbox.shell("scalebox cluster create app.yaml && scalebox app update 1").ok();
}
