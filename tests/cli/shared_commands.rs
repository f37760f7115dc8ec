//! The commands on shared state: what each prints, and its exit code.

use crate::support::*;

/// Runs each command in a new app, and compares its exit code and output.
fn check(steps: &[(&str, i32, &str)]) {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run -- true").ok();
    sandbox.write("counters.txt", "\u{feff}\"file:a\":1\r\n\r\n\"file:b\":-2\r\n");
    for (line, code, printed) in steps {
        let output = sandbox.shell(line).env("APP_ID", "1").exits(*code).stdout;
        assert_eq!(output, if printed.is_empty() { String::new() } else { format!("{printed}\n") }, "{line}");
    }
}

#[test]
fn semaphores() {
    check(&[
        ("scalebox semaphore create :parts/a.1 -1", 0, ""),
        ("scalebox semaphore increment :parts/a.1", 0, "0"),
        ("scalebox semaphore decrement :parts/a.1 --app-id=1", 0, "-1"),
        ("scalebox semaphore increment-n :parts/a.1 -4", 0, "-5"),
        ("scalebox semaphore add-value -- :parts/a.1 7", 0, "2"),
        ("scalebox semaphore create :parts/a.1 9", 1, ""),
        ("CONFLICT_ACTION=IGNORE scalebox semaphore create :parts/a.1 9", 0, ""),
        ("APP_ID= scalebox semaphore get :parts/a.1", 0, "2"),
        ("scalebox semaphore create --conflict-action OVERWRITE :parts/a.1 9", 0, ""),
        ("scalebox semaphore ls --json", 0, r#"{"name":":parts/a.1","value":9}"#),
        ("scalebox semaphore delete :parts/a.1", 0, ""),
        ("scalebox semaphore get :parts/a.1", 2, ""),
        ("scalebox semaphore increment new", 2, ""),
        ("SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment new", 0, "1"),
        ("scalebox semaphore create --sema-file counters.txt", 0, ""),
        (r#"scalebox semaphore create '{"semaphores":{"file:c":3}}'"#, 0, ""),
        ("scalebox semaphore increment --regex 'file:[ab]'", 0, r#"{"file:a":2,"file:b":-1}"#),
        ("scalebox semaphore ls file", 0, r#"{"file:a":2,"file:b":-1,"file:c":3}"#),
        ("scalebox semaphore get --regex 'file:('", 1, ""),
        ("scalebox semaphore increment-n --sema-file counters.txt", 0, r#"{"file:a":3,"file:b":-3}"#),
        ("scalebox semaphore increment-n --sema-file <(echo file:a:1; echo none:1)", 2, ""),
        ("scalebox semaphore increment-n --app-id 1 -- file:a -1", 0, "2"),
        ("scalebox semaphore increment-n file:a", 1, ""),
        ("scalebox semaphore create --batch-size 100 leaf 1", 0, ""),
        ("scalebox semaphore ls --leaf-only --no-head leaf", 0, "leaf  1"),
    ]);
}

#[test]
fn groups() {
    check(&[
        (r#"scalebox semaphore create '{"load:b":1,"load:a":1,"load:c":5}'"#, 0, ""),
        ("scalebox semagroup min load:", 0, r#""load:a":1"#),
        ("scalebox semagroup max load:", 0, r#""load:c":5"#),
        ("scalebox semagroup increment load:", 0, r#""load:a":2"#),
        ("scalebox semagroup decrement load:", 0, r#""load:c":4"#),
        ("scalebox semagroup diffmin '(load:)c'", 0, "3"),
        ("scalebox semagroup diff-max '(load:)a'", 0, "2"),
        ("scalebox semagroup min none:", 2, ""),
    ]);
}

#[test]
fn variables_and_globals() {
    check(&[
        ("scalebox variable set flags '-v \"中\" $(x)'", 0, ""),
        ("scalebox variable get flags", 0, "-v \"中\" $(x)"),
        ("scalebox global get flags", 2, ""),
        ("scalebox global set path/a /data", 0, ""),
        ("APP_ID= scalebox global get 'path/.+'", 0, r#"{"path/a":"/data"}"#),
        ("scalebox global ls", 0, r#"{"path/a":"/data"}"#),
        ("scalebox variable delete flags", 0, ""),
        ("scalebox variable get flags", 2, ""),
    ]);
}

#[test]
fn queues() {
    check(&[
        ("scalebox queue push disks low -1.5", 0, ""),
        ("scalebox queue push disks plain", 0, ""),
        ("scalebox queue push disks high 2", 0, ""),
        ("scalebox queue peek disks", 0, "high"),
        ("for _ in 1 2 3; do scalebox queue pull disks; done", 0, "high\nplain\nlow"),
        ("scalebox queue pull disks", 2, ""),
    ]);
}

#[test]
fn queues_with_flags() {
    check(&[
        ("scalebox queue push --queue q --body -a --priority -1", 0, ""),
        ("printf 'b\\n c\\n' | scalebox queue push --queue q", 0, ""),
        ("scalebox queue push --queue q --priority 2 --body d", 0, ""),
        ("scalebox queue push other e", 0, ""),
        ("scalebox queue ls", 0, "NAME   LENGTH\nother  1\nq      3"),
        ("scalebox queue ls --prefix q --json", 0, r#"{"name":"q","length":3}"#),
        ("scalebox queue peek --queue q --count 2", 0, "d\nb\n c"),
        ("scalebox queue pull --queue q --count 1001", 1, ""),
        ("scalebox queue pull --queue q --count 1000", 0, "d\nb\n c\n-a"),
        ("scalebox queue pull --queue q --count 2", 2, ""),
        ("scalebox queue pull", 1, ""),
        ("scalebox queue purge --queue other", 0, ""),
        ("scalebox queue ls --no-header", 0, ""),
    ]);
}

#[test]
fn a_vtask_has_names_of_its_own() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {head: {arguments: {code_path: head, vtask_role: head}}}");
    let script = r#"
        set -e
        scalebox vtask create-semaphore parts 3
        scalebox vtask add-semaphore-value parts -1
        scalebox vtask set-variable item "$1"
        scalebox vtask get-variable item
        scalebox vtask delete-semaphore parts
        scalebox vtask get-semaphore parts 2> /dev/null || echo "exit $?""#;
    sandbox.script("head/run.sh", script);
    sandbox.scalebox("run --wait").stdin("a\nb\n").ok();
    assert_eq!(sandbox.scalebox("app output -k").ok(), "2\na\nexit 2\n2\nb\nexit 2\n");
}

#[test]
fn each_attempt_counts_attempts_and_a_plain_call_counts_tasks() {
    let sandbox = Sandbox::new();
    let script = "scalebox semaphore increment tasks; scalebox semaphore increment --each-attempt attempts";
    sandbox.script("work", &format!("{script}; ((TASK_ATTEMPT == 3))"));
    let run = sandbox.scalebox("run --wait --retry 1:2 -- ./work").env("SEMAPHORE_AUTO_CREATE", "yes");
    assert_eq!(run.stdin("a\n").ok(), "1\n3\n");
}

#[test]
fn a_missing_name_is_not_taken_for_a_regex() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {m: {run: 'true'}}");
    sandbox.scalebox("run").ok();
    let scalebox = |arguments: &str| sandbox.scalebox(arguments).env("APP_ID", "1");
    for name in ["css", "ab", "left:a1.txt"] {
        sandbox
            .shell(&format!("scalebox semaphore create {name} 5 && scalebox global set {name} 5"))
            .env("APP_ID", "1")
            .ok();
    }
    for name in ["c++", "a*b", "q?", "left:a[1].txt", "css|ab"] {
        for command in ["semaphore decrement", "semaphore delete", "semaphore get", "global delete", "global get"] {
            assert_contains(&scalebox(command).arg(name).fails(2), "with --regex it would match");
        }
    }
    assert!(!scalebox("global delete 'x+y'").fails(2).contains("--regex"));
    assert_eq!(scalebox("semaphore get '.*'").ok(), "{\"ab\":5,\"css\":5,\"left:a1.txt\":5}\n");
    assert_eq!(scalebox("semaphore decrement --regex 'css|ab'").ok(), "{\"ab\":4,\"css\":4}\n");
    assert_eq!(scalebox("semaphore increment 'a*b'").env("SEMAPHORE_AUTO_CREATE", "yes").ok(), "1\n");
    scalebox("global delete --regex c.s").ok();
    assert_eq!(scalebox("global get '^.'").ok(), "{\"ab\":\"5\",\"left:a1.txt\":\"5\"}\n");
}
