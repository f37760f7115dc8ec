//! Declared outputs: what is skipped, what is removed, and what never is.

use crate::support::*;

/// Runs the app that is there, and gives the tasks that were not skipped.
#[track_caller]
fn ran(call: Call, sandbox: &Sandbox) -> Vec<String> {
    let mut tasks = sandbox.tasks(call.app_id());
    tasks.retain(|task| task["cause"] != "cached");
    routes(&tasks)
}

#[track_caller]
fn run(sandbox: &Sandbox) -> Vec<String> {
    ran(sandbox.scalebox("run --wait"), sandbox)
}

fn reasons(sandbox: &Sandbox) -> Vec<String> {
    table(&sandbox.scalebox("run --dry-run --json").rows(), "module body reason")
}

const NOTHING: [&str; 0] = [];
const COUNTS: &str = r#"
    modules:
      count: {for_each: {files: "in/{name}"}, outputs: ["n/{name}"], run: 'sh count.sh "$1" "${UNIT:--l}" > "$output"; echo x >> log'}
      all: {gather: {from: count}, outputs: [all.txt], run: 'cat "${count[@]}" | tee -a seen > "$output"'}"#;

fn with_counts() -> Sandbox {
    let sandbox = Sandbox::new();
    for (path, text) in [("in/a", "1\n"), ("in/b", "1\n2\n"), ("count.sh", r#"wc "$2" < "$1""#)] {
        sandbox.write(path, text);
    }
    sandbox.app(COUNTS);
    sandbox
}

#[test]
fn only_what_has_changed_runs_again_and_a_dry_run_says_why() {
    let sandbox = with_counts();
    let (everything, counts) = (["all:all", "count:in/a", "count:in/b"], ["count:in/a", "count:in/b"]);
    assert_eq!(reasons(&sandbox), ["count in/a new", "count in/b new", "all all new"]);
    assert!(!sandbox.path("n").exists() && sandbox.scalebox("app list --json").rows().is_empty());
    assert_eq!(run(&sandbox), everything);
    sandbox.scalebox("app delete 1").ok();
    sandbox.shell("touch in/* n/* count.sh all.txt").ok();
    assert_eq!((reasons(&sandbox), run(&sandbox)), Default::default());

    sandbox.write("in/a", "7\n");
    assert_eq!(
        reasons(&sandbox),
        ["count in/a input in/a changed", "all all unless count gives the same result again"]
    );
    assert_eq!(run(&sandbox), ["count:in/a"]);
    sandbox.write("in/c", "");
    assert_eq!(run(&sandbox), ["all:all", "count:in/c"]);
    sandbox.shell("rm in/c").ok();
    assert_eq!(
        (reasons(&sandbox), run(&sandbox)),
        (vec!["all all earlier tasks changed".into()], vec!["all:all".into()])
    );

    sandbox.shell("rm n/b; echo edited > all.txt").ok();
    assert_eq!(reasons(&sandbox), ["count in/b output n/b missing", "all all output all.txt changed"]);
    assert_eq!(
        (run(&sandbox), sandbox.read("all.txt")),
        (vec!["all:all".into(), "count:in/b".into()], "1\n2\n".into())
    );
    sandbox.shell("echo ' # a remark' >> count.sh").ok();
    assert_eq!(run(&sandbox), counts);
    sandbox.app(&COUNTS.replace("echo x", "echo y"));
    assert_eq!(reasons(&sandbox)[0], "count in/a command changed");
    assert_eq!(run(&sandbox), counts);
    assert_eq!(ran(sandbox.scalebox("run --wait").env("UNNAMED", "1"), &sandbox), NOTHING);
    assert_eq!(ran(sandbox.scalebox("run --wait").env("UNIT", "-c"), &sandbox), everything);
    assert_eq!(sandbox.read("all.txt"), "2\n4\n");
}

#[test]
fn force_rerun_and_cache_clear_run_what_is_up_to_date() {
    let sandbox = with_counts();
    run(&sandbox);
    assert_eq!(ran(sandbox.scalebox("run --wait --force all"), &sandbox), ["all:all"]);
    assert_eq!(ran(sandbox.scalebox("run --wait --force-all"), &sandbox).len(), 3);
    assert_contains(&sandbox.scalebox("run --force cuont").fails(1), "no module `cuont`");
    assert_eq!(run(&sandbox), NOTHING);
    sandbox.scalebox("task rerun --module count --app-id 4").ok();
    sandbox.scalebox("app wait 4").ok();
    assert_eq!(sandbox.read("log").lines().count(), 6);

    assert_eq!(sandbox.scalebox("cache clear ../user").ok(), "forgot 0 results\n");
    assert_eq!(sandbox.scalebox("cache clear n").ok(), "forgot 2 results\n");
    assert_eq!(run(&sandbox), ["count:in/a", "count:in/b"]);
    sandbox.scalebox("cache clear").ok();
    assert_eq!(run(&sandbox).len(), 3);
}

#[test]
fn a_skipped_task_emits_and_prints_what_it_did() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        modules:
          split:
            for_each: once
            outputs: [parts]
            run: mkdir parts; seq 30000; for n in 1 2; do echo $n > parts/$n; scalebox task add --field n=$n parts/$n; done
            sink_modules: [use]
          use: {run: 'echo "$n $(cat "$1")"'}"#;
    sandbox.app(yaml);
    assert_eq!(run(&sandbox).len(), 3);
    assert_eq!(run(&sandbox), ["use:parts/1", "use:parts/2"]);
    assert_eq!(sandbox.scalebox("app output --module split").ok().lines().count(), 30_000);
    assert_eq!(sandbox.scalebox("app output -k --module use").ok(), "1 1\n2 2\n");
    sandbox.write("parts/3", "");
    assert_eq!(run(&sandbox).len(), 3);
    assert!(!sandbox.path("parts/3").exists());
}

#[test]
fn a_result_in_doubt_is_not_reused() {
    for (output, line) in [
        ("out", "scalebox global set seen yes"),
        ("out", "echo more >> raw"),
        ("out", "echo : >> tool.sh; sh tool.sh"),
        ("../home/scratch/tmp/out", "true"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.shell("touch raw tool.sh").ok();
        sandbox.app(&format!(
            "modules: {{m: {{for_each: once, inputs: raw, outputs: {output}, run: 'touch $output; {line}'}}}}"
        ));
        run(&sandbox);
        assert_eq!(reasons(&sandbox), ["m m no result to reuse"], "{line}");
        assert_eq!(run(&sandbox), ["m:m"]);
    }
}

#[test]
fn a_run_on_a_members_file_that_was_replaced_is_not_reused() {
    let sandbox = with_counts();
    run(&sandbox);
    sandbox.shell("echo junk > n/a && scalebox task rerun --app-id 1 --module all && scalebox app wait").ok();
    assert_eq!(sandbox.read("all.txt"), "junk\n2\n");
    assert_eq!(run(&sandbox), ["all:all", "count:in/a"]);
    assert_eq!(sandbox.read("all.txt"), "1\n2\n");
}

#[test]
fn a_run_in_a_slot_that_loaded_an_earlier_script_is_not_reused() {
    let sandbox = Sandbox::new();
    sandbox.write("env.sh", "export REF=old");
    let line = r#"echo "$REF" > "$output"; echo > started; until [ -e go ]; do sleep 0.01; done"#;
    sandbox.app(&format!(
        "modules: {{m: {{for_each: {{n: 1..2}}, slots: [h0], activate: . ./env.sh, outputs: ['o/{{n}}'], run: '{line}'}}}}"
    ));
    sandbox.scalebox("run").ok();
    sandbox.wait_for_file("started");
    sandbox.shell("echo export REF=new > env.sh && touch go && scalebox app wait").ok();
    assert_eq!(sandbox.read("o/2"), "old\n");
    assert_eq!((run(&sandbox).len(), sandbox.read("o/2")), (2, "new\n".into()));
}

#[test]
fn a_script_named_through_a_variable_and_the_size_of_a_gang_are_part_of_the_key() {
    let sandbox = Sandbox::new();
    let app = |gang: u32| {
        let line = r#"{ sh ~/a.sh; sh "$PWD/b.sh"; sh $TOOLS/c.sh; } >> "$output""#;
        let sized = format!("parameters: {{gang: {gang}, slot_req: {{cpu: 0.1}}}}");
        sandbox.app(&format!("modules: {{m: {{for_each: once, outputs: out, {sized}, run: '{line}'}}}}"));
    };
    let home = sandbox.path("user");
    let run = || ran(sandbox.scalebox("run --wait").env("HOME", &home).env("TOOLS", "tools"), &sandbox);
    let scripts = ["user/a.sh", "b.sh", "tools/c.sh"];
    scripts.iter().for_each(|script| drop(sandbox.write(script, "true")));
    app(1);
    assert_eq!((run().len(), run().len()), (1, 0));
    for script in scripts {
        sandbox.write(script, ": edited");
        assert_eq!(run(), ["m:m"], "{script}");
    }
    app(2);
    assert_eq!(run(), ["m:m"]);
}

#[test]
fn an_output_is_kept_when_the_file_that_it_was_made_from_is_gone() {
    for (first, code) in [("mv raw packed; false", 1), ("mv raw packed", 0)] {
        let sandbox = Sandbox::new();
        let app = |line: &str| format!("modules: {{m: {{for_each: once, outputs: packed, run: '{line}'}}}}");
        sandbox.write("raw", "data");
        sandbox.run_app(&app(first), "", code);
        sandbox.run_app(&app("mv -f raw packed"), "", 1);
        assert_eq!(sandbox.read("packed"), "data", "{first}");
    }
}

#[test]
fn a_task_with_no_partner_in_a_join_is_named_before_the_run() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {t: {for_each: {p: [1, 2]}}, n: {for_each: {p: [1, 3]}}, pair: {from: [t, n]}}");
    let warnings = sandbox.scalebox("validate").exits(0).stderr;
    assert!(warnings.contains("`2` of module t has no partner") && warnings.contains("`3` of module n"), "{warnings}");
}

#[test]
fn the_code_directory_and_tasks_with_no_outputs_are_part_of_the_key() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", r#"date +%N > "$output""#);
    sandbox.write("version", "1");
    let yaml = r#"
        modules:
          probe: {for_each: once, run: 'touch flag; cat vers*'}
          make: {for_each: once, after: probe, outputs: [out], arguments: {code_path: ./code}}"#;
    sandbox.app(yaml);
    run(&sandbox);
    assert_eq!(run(&sandbox), ["probe:probe"]);
    for changed in ["version", "code/lib.sh"] {
        sandbox.write(changed, "2");
        assert_eq!(run(&sandbox), ["make:make", "probe:probe"]);
    }
}

#[test]
fn a_file_that_no_task_made_is_kept_unless_forced() {
    let sandbox = Sandbox::new();
    sandbox.write("raw/data", "precious");
    sandbox.shell("ln -s raw link").ok();
    let app = |keys: &str| sandbox.app(&format!("modules: {{m: {{for_each: once, {keys}, run: 'mkdir $output'}}}}"));
    for output in ["raw", "raw/data", "link/"] {
        app(&format!("outputs: [{output}]"));
        assert_contains(&sandbox.scalebox("run --dry-run").exits(1).stdout, "would fail");
        for _ in 0..2 {
            assert_contains(&sandbox.scalebox("run --wait").fails(1), "no recorded task made it");
        }
    }
    for (keys, message) in [
        ("inputs: [link/data], outputs: [raw]", "holds the input `link/data`"),
        ("outputs: [../user]", "cannot be an output"),
        ("outputs: [../work]", "cannot be an output"),
    ] {
        app(keys);
        assert_contains(&sandbox.scalebox("run --wait --force-all").fails(1), message);
    }
    app("outputs: [link/]");
    sandbox.scalebox("run --wait --force m").ok();
    assert!(!sandbox.path("link").is_symlink());
    assert_eq!(sandbox.read("raw/data"), "precious");
}

#[test]
fn a_failed_or_stopped_attempt_leaves_no_output_file() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        modules:
          m:
            for_each: {how: [exits, forgets, hangs]}
            outputs: ["{how}.a", "{how}.b"]
            run: echo half > "$output"; case $how in exits) exit 3;; hangs) ./await never;; esac
            slots: ["h0:3"]"#;
    let app = fleet.run(yaml, "");
    fleet.wait_for_file("hangs.a");
    fleet.wait_for_tasks(app, "failed", 2);
    fleet.on(app, "task cancel 3");
    assert_contains(&fleet.finish(app, 1).stderr, "its output `forgets.b` is missing");
    assert_eq!(fleet.shell("ls | grep '[.][ab]$'").run().stdout, "");

    // The path is no task's any more.
    fleet.write("exits.a", "precious");
    fleet.on(app, "task retry 1");
    fleet.finish(app, 1);
    assert_eq!(fleet.read("exits.a"), "precious");
}

#[test]
fn tasks_that_come_later_are_checked_when_they_start() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir a b; echo 1 > a/x; echo 2 > b/x; echo 3 > a/y").ok();
    let yaml =
        r#"modules: {m: {inputs: ["{}"], outputs: ["out/{/}", "seen/{}"], run: [cp, "{}", "{output}"], slots: [h0]}}"#;
    let yaml = &yaml.replace(r#"[cp, "{}", "{output}"]"#, r#"'tee "${outputs[@]}" < "$1"'"#);
    sandbox.run_app(yaml, "a/y\n", 0);
    sandbox.shell("rm a/y").ok();
    for _ in 0..2 {
        let tasks = sandbox.run_app(yaml, "a/x\na/y\nb/x\n../work/app.yaml\n", 1);
        let message = |body| sandbox.record(task(&tasks, "m", body)["id"].as_u64().unwrap())["message"].to_string();
        assert_contains(&message("a/y"), "the input `a/y` is missing");
        assert_contains(&message("b/x"), "two tasks cannot share an output");
        assert_contains(&message("../work/app.yaml"), "out of its directory");
        assert_eq!([sandbox.read("out/x"), sandbox.read("out/y")], ["1\n", "3\n"]);
    }
}

#[test]
fn a_second_app_waits_for_an_output_and_then_reuses_it() {
    let mut fleet = Fleet::new(&[]);
    let yaml =
        "modules: {m: {for_each: once, outputs: [out], run: 'echo x | tee out >> ran; ./await g\\o', slots: [h0]}}";
    let first = fleet.run(yaml, "");
    fleet.wait_for_file("ran");
    let second = fleet.run(yaml, "");
    fleet.wait_for_reason(second, "task 1 is making");
    fleet.restart_server();
    fleet.release("go");
    fleet.finish(first, 0);
    fleet.finish(second, 0);
    assert_eq!((fleet.table(second, "cause"), fleet.lines("ran").len()), (vec!["cached".into()], 1));
}

#[test]
fn a_host_that_was_cut_off_leaves_the_retrys_output_alone() {
    let mut fleet = Fleet::with_server_options("--host-timeout 2", &["n1"]);
    let yaml = r#"
        modules:
          m:
            for_each: once
            outputs: [out]
            run: echo "$HOST_NAME" > out; echo $$ > "pid-$HOST_NAME"; [ "$HOST_NAME" = n2 ] || ./await never
            slots: ["^n"]"#;
    let app = fleet.run(yaml, "");
    let pid = fleet.wait_for_file("pid-n1");
    fleet.agent_of("n1").signal(Signal::STOP);
    fleet.join("n2", "");
    fleet.wait_for_host("n1", "lost");
    fleet.finish(app, 0);
    fleet.agent_of("n1").signal(Signal::CONT);
    wait_until("the old attempt to end", || !std::path::Path::new(&format!("/proc/{pid}")).exists());
    fleet.lose("n1");
    assert_eq!(fleet.read("out"), "n2\n");
}
