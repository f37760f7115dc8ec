//! `log:`, a file with all that a task prints.

use crate::support::*;

#[test]
fn a_log_is_uncut_and_keeps_earlier_attempts_but_not_earlier_runs() {
    let sandbox = Sandbox::new();
    sandbox.write("logs/s1.log", "of an earlier run\n");
    let yaml = r#"
        modules:
          work:
            for_each: {sample: [s1, s2]}
            run: '[ "$sample$TASK_ATTEMPT" != s21 ] || { echo oops; exit 91; }; seq 100000 >&2'
            log: "logs/{sample}.log"
            parameters: {retry_rules: ["91"], output_text_size: 100}
    "#;
    sandbox.run_app(yaml, "", 0);
    let printed: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(sandbox.read("logs/s1.log") == printed);
    assert!(sandbox.read("logs/s2.log") == format!("oops\n\n[scalebox: attempt 2]\n{printed}"));
    assert!(sandbox.record(1)["log"].as_str().unwrap().ends_with("/logs/s1.log"));
}

#[test]
fn a_resident_script_has_a_log_for_each_task() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "serve.sh",
        r#"echo loading
        while read -r line; do
            [[ $line =~ \"id\":([0-9]+) ]]; echo "on ${BASH_REMATCH[1]}" >&2
            echo "{\"id\":${BASH_REMATCH[1]},\"code\":0,\"stdout\":\"done\"}" >&3
        done"#,
    );
    let module = r#"{run: [./serve.sh], slots: [h0], log: "logs/{}.log", parameters: {resident: yes}}"#;
    sandbox.run_app(&format!("modules: {{work: {module}}}"), "a\nb\n", 0);
    assert_eq!(sorted_lines(&sandbox.read("logs/a.log")), ["done", "loading", "on 1"]);
    assert_eq!(sandbox.read("logs/b.log"), "on 2\ndone");
}

#[test]
fn a_log_that_cannot_be_written_or_would_do_harm_fails_its_task() {
    let sandbox = Sandbox::new();
    sandbox.write("data.log", "data");
    for (log, body, message) in [
        ("/dev/full", "a", "cannot write the log /dev/full"),
        ("data.log/{}", "a", "cannot write the log"),
        ("logs/{}.log", "../a", "out of its directory"),
        ("{.}.log", "data.log", "would replace"),
    ] {
        let tasks = sandbox.run_app(&format!("modules: {{work: {{run: echo text, log: '{log}'}}}}"), body, 1);
        assert_contains(sandbox.record(tasks[0]["id"].as_u64().unwrap())["message"].as_str().unwrap(), message);
    }
    assert_eq!(sandbox.read("data.log"), "data");
}

#[test]
fn mistakes_in_a_log_are_found_before_anything_runs() {
    let sandbox = Sandbox::new();
    for (settings, message) in [
        ("for_each: {a: [1, 2], b: [1, 2]}, log: '{a}.log'", "have the same log"),
        ("for_each: {a: [1]}, log: '{sample}.log'", "{sample}"),
        ("log: 'logs/$1.log'", "no shell reads the path"),
        ("log: logs/", "the name of a file"),
        ("log: a.log, parameters: {replicas: 1}", "a service has none"),
    ] {
        sandbox.app(&format!("modules: {{work: {{run: 'true', {settings}}}}}"));
        assert_contains(&sandbox.scalebox("validate").fails(1), message);
    }
    for source in ["from: make", "for_each: {s: [a]}"] {
        let make = "{for_each: {s: [a]}, outputs: ['{s}.out'], run: touch a.out}";
        sandbox.app(&format!("modules: {{make: {make}, work: {{{source}, run: 'true', log: '{{s}}.out'}}}}"));
        assert_contains(&sandbox.scalebox("validate").fails(1), "would replace `a.out`");
    }
}
