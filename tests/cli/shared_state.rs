//! Semaphores, their groups, variables, globals and queues, as scripts use them.

use crate::support::*;

/// Runs each `COMMAND => OUTPUT` line inside a task, and again from outside. `!N` stands for exit code N.
#[track_caller]
fn check(sandbox: &Sandbox, transcript: &str) {
    let steps: Vec<_> = transcript.trim().lines().map(|line| line.trim().split_once(" =>").unwrap()).collect();
    let line = |(command, _): &(&str, _)| format!("echo \"$({command} 2>/dev/null || echo \"!$?\")\"\n");
    sandbox.script("steps.sh", &steps.iter().map(line).collect::<String>());
    sandbox.run_app("modules: {a: {run: './steps.sh >out'}}", "x", 0);
    let inside = sandbox.read("out");
    let outside = sandbox.shell("./steps.sh").env("APP_ID", sandbox.scalebox("run").app_id().to_string()).ok();
    for output in [inside, outside] {
        assert_eq!(output.lines().count(), steps.len(), "{output}");
        for ((command, expected), printed) in steps.iter().zip(output.lines()) {
            assert_eq!(printed, expected.trim(), "{command}");
        }
    }
}

#[test]
fn semaphores_count() {
    check(
        &Sandbox::new(),
        "
        scalebox semaphore create :a/b.c 1 =>
        scalebox semaphore decrement :a/b.c => 0
        scalebox semaphore decrement :a/b.c => -1
        scalebox semaphore increment :a/b.c => 0
        scalebox semaphore increment-n :a/b.c -5 => -5
        scalebox semaphore add-value :a/b.c 9000000000 => 8999999995
        scalebox semaphore get :a/b.c => 8999999995
        scalebox semaphore get :a/bxc => !2
        scalebox semaphore add-value :a/b.c 9223372036854775807 => !1
        scalebox semaphore delete :a/b.c =>
        scalebox semaphore increment :a/b.c => !2
        SEMAPHORE_AUTO_CREATE=yes scalebox semaphore decrement :a/b.c => -1
        ",
    );
}

#[test]
fn a_repeated_create_follows_conflict_action() {
    check(
        &Sandbox::new(),
        "
        scalebox semaphore create s 1 =>
        scalebox semaphore create s 2 => !1
        scalebox semaphore create --conflict-action IGNORE s 3 =>
        scalebox semaphore get s => 1
        CONFLICT_ACTION=OVERWRITE scalebox semaphore create s 4 =>
        scalebox semaphore get s => 4
        ",
    );
}

#[test]
fn many_semaphores_are_made_and_selected_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write("lines", "\"p:1\":1\r\n\"p:2\":2\r\n");
    sandbox.write("bad", "\"q:1\":1\n\"q:2\":two\n");
    check(
        &sandbox,
        r#"
        scalebox semaphore create --sema-file lines =>
        scalebox semaphore create '{"p:3":3}' =>
        scalebox semaphore create '{"semaphores":{"xp:4":4}}' =>
        scalebox semaphore create --sema-file bad => !1
        scalebox semaphore get q:1 => !2
        scalebox semaphore get 'p:.+' => {"p:1":1,"p:2":2,"p:3":3}
        scalebox semaphore increment --regex 'p:[12]' => {"p:1":2,"p:2":3}
        scalebox semaphore delete --regex 'p:(1|2)' =>
        scalebox semaphore get '.*p' => {"p:3":3,"xp:4":4}
        scalebox semaphore get --regex 'p:(' => !1
        "#,
    );
}

#[test]
fn groups_find_their_extremes() {
    check(
        &Sandbox::new(),
        r#"
        scalebox semaphore create '{"g:b":1,"g:a":1,"g:c":5,"g:d":5,"xg:e":-9}' =>
        scalebox semagroup min g: => "g:a":1
        scalebox semagroup max g: => "g:c":5
        scalebox semagroup increment g: => "g:a":2
        scalebox semagroup decrement 'g:[a-z]' => "g:c":4
        scalebox semagroup diffmin '(g:)c' => 3
        scalebox semagroup diff-max '(g:)a' => 3
        scalebox semagroup diff-min '(g:)z' => !2
        scalebox semagroup max none => !2
        "#,
    );
}

#[test]
fn variables_and_globals_hold_text() {
    for kind in ["variable", "global"] {
        let transcript = r#"
            scalebox KIND get v/1 => !2
            scalebox KIND set v/1 '"a" $(b) 数' =>
            scalebox KIND set v/2 -007 =>
            scalebox KIND get v/1 => "a" $(b) 数
            scalebox KIND get --regex '[12]$' => {"v/1":"\"a\" $(b) 数","v/2":"-007"}
            scalebox KIND delete v/1 =>
            scalebox KIND get v/1 => !2
            "#;
        check(&Sandbox::new(), &transcript.replace("KIND", kind));
    }
}

#[test]
fn a_queue_gives_the_highest_priority_first() {
    check(
        &Sandbox::new(),
        "
        scalebox queue push q first =>
        scalebox queue push q urgent 9 =>
        scalebox queue push q second =>
        scalebox queue peek q => urgent
        scalebox queue pull q => urgent
        scalebox queue pull q => first
        scalebox queue pull q => second
        scalebox queue pull q => !2
        ",
    );
}

#[test]
fn only_globals_and_queues_cross_apps() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "set.sh",
        "scalebox semaphore create s 1; scalebox variable set v 2; scalebox global set g 3; scalebox queue push q 4",
    );
    sandbox.script(
        "get.sh",
        "scalebox semaphore get s; scalebox variable get v; scalebox global get g; scalebox queue pull q",
    );
    sandbox.run_app("modules: {a: {run: ./set.sh}}", "x", 0);
    sandbox.run_app("modules: {a: {run: './get.sh >out'}}", "x", 0);
    assert_eq!(sandbox.read("out"), "3\n4\n");
}

#[test]
fn each_vtask_has_its_own_semaphores_and_variables() {
    let sandbox = Sandbox::new();
    sandbox.script("head.sh", r#"set -e; scalebox vtask create-semaphore s "$1"; scalebox vtask set-variable v "v$1"; scalebox task add "$1""#);
    sandbox.script(
        "tail.sh",
        r#"echo "$(scalebox vtask add-semaphore-value s 10) $(scalebox vtask get-variable v)" >>out"#,
    );
    let yaml = "
        modules:
          head: {run: [./head.sh, {}], parameters: {vtask_role: head}, sink_modules: [tail]}
          tail: {run: [./tail.sh], parameters: {vtask_role: tail}}
        ";
    sandbox.run_app(yaml, "1\n2\n", 0);
    assert_eq!(sorted_lines(&sandbox.read("out")), ["11 v1", "12 v2"]);
    sandbox.scalebox("semaphore get s").exits(2);
}

#[test]
fn more_values_than_one_request_may_read_are_refused_and_can_be_deleted() {
    const VALUE_BYTES: usize = 120_000;
    let (sandbox, limit) = (Sandbox::new(), scalebox_model::limits::LISTED_VALUES_BYTES);
    let fill = format!("for n in $(seq 0 {}); do scalebox global set g$n $VALUE || exit; done", limit / VALUE_BYTES);
    sandbox.shell(&fill).env("VALUE", "x".repeat(VALUE_BYTES)).ok();
    let in_task = sandbox.scalebox("run --wait --timeout 60 -- scalebox global ls").stdin("g\n");
    assert_contains(&in_task.exits(1).stderr, &format!("limit of {limit} bytes"));
    sandbox.scalebox("global delete 'g[1-9].*'").ok();
    assert_eq!(sandbox.scalebox("global ls --json").rows().len(), 1);
}

#[test]
fn more_semaphores_than_one_request_may_create_are_refused() {
    let (sandbox, limit) = (Sandbox::new(), scalebox_model::limits::SEMAPHORES_PER_REQUEST);
    sandbox.scalebox("run -- true").ok();
    sandbox.write("many", "s:1\n".repeat(limit + 1));
    let refusal = sandbox.scalebox("semaphore create --app-id 1 --sema-file many").fails(1);
    assert_contains(&refusal, &format!("limit of {limit} semaphores"));
}

#[test]
fn a_long_file_of_semaphores_meets_those_that_exist() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run -- true").ok();
    sandbox.write("many", (0..200).map(|number| format!("s{number}:1\n")).collect::<String>());
    sandbox.shell("for name in s100 s199; do scalebox semaphore create --app-id 1 $name 7; done").ok();
    let create = "semaphore create --app-id 1 --sema-file many";
    assert_contains(&sandbox.scalebox(create).fails(1), "`s100` exists, at 7");
    sandbox.scalebox(format!("{create} --conflict-action IGNORE")).ok();
    assert_eq!(sandbox.scalebox("semaphore get --regex s(100|101|199)$").ok(), "{\"s100\":7,\"s101\":1,\"s199\":7}\n");
}

#[test]
fn a_name_made_from_a_body_counts_for_itself_or_is_not_found() {
    let sandbox = Sandbox::new();
    let yaml = r#"modules: {m: {slots: [h0], run: 'scalebox semaphore increment "$1"', environments: [SEMAPHORE_AUTO_CREATE=yes]}}"#;
    sandbox.run_app(yaml, "c\ncat\nc++\nJ0437+4715\na (1).txt", 0);
    let all = serde_json::json!({"J0437+4715": 1, "a (1).txt": 1, "c": 1, "c++": 1, "cat": 1});
    assert_eq!(sandbox.scalebox("semaphore get .*").json(), all);
    sandbox.scalebox("semaphore increment --app-id 1 J04+47").fails(2);
    sandbox.scalebox("variable get done:J04+47").fails(2);
    assert_eq!(sandbox.scalebox("variable get done:.+").ok(), "{}\n");
}

#[test]
fn a_wide_delete_spares_the_engines_counters_and_a_glob_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {m: {slots: [h0], parameters: {vtask_role: head, vtask_size: 3}}}", "x", 0);
    sandbox.scalebox("semaphore create --app-id 1 own 1").ok();
    sandbox.scalebox("semaphore delete --app-id 1 x*").fails(2);
    assert_eq!(sandbox.scalebox("semaphore get own").ok(), "1\n");
    sandbox.scalebox("semaphore delete --app-id 1 .*").ok();
    assert_eq!(sandbox.scalebox("semaphore ls").ok(), "{\"vtask_size:m\":3}\n");
}
