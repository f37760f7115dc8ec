//! Reading what tasks printed: it is whole, or the reader says that it is not.

use crate::support::*;
use serde_json::Value;
use std::collections::BTreeMap;

fn numbers_to(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn every_reader_gives_the_long_output_of_a_run_line_whole() {
    let sandbox = Sandbox::new();
    // Quote marks and characters of three bytes cross the borders of the pieces that it is stored in.
    let expected = "=\"数,\n".repeat(400_000);
    sandbox.write("text", &expected);
    sandbox.run_app("modules: {print: {run: cat text}}", "a", 0);
    assert!(sandbox.scalebox("app output").ok() == expected);
    assert!(sandbox.scalebox("task logs 1").ok() == expected);
    assert!(sandbox.scalebox("app output --json").json()["stdout"] == expected);
    assert!(sandbox.scalebox("task show 1 --json").json()["records"][0]["stdout"] == expected);
    assert!(sandbox.scalebox("task export --json").json()["stdout"] == expected);
    let table = sandbox.scalebox("task export").ok();
    let mut rows = csv::Reader::from_reader(table.as_bytes()).into_deserialize();
    let row: BTreeMap<String, String> = rows.next().unwrap().unwrap();
    assert!(row["stdout"] == format!("'{expected}") && row["body"] == "a" && rows.next().is_none());
    assert_contains(&sandbox.scalebox("task show 1").ok(), "`scalebox task logs 1 --attempt 1 --stdout` prints it");
}

#[test]
fn output_and_bodies_that_are_not_text_can_be_read_exactly() {
    let sandbox = Sandbox::new();
    // The first is stored in several pieces, and the base64 of the second starts like a formula.
    sandbox.shell(r"head -c 2500001 /dev/urandom > caf$'\xe9'; printf '\xf8a' > long$'\xff'").ok();
    sandbox.shell("seq 100000 > plain; ls caf* long* plain > list").ok();
    sandbox.shell("scalebox run --wait -k -- cat < list | cmp - <(cat caf* long* plain)").ok();
    let decoded = |text: &Value| sandbox.program("base64").arg("-d").stdin(text.as_str().unwrap()).exits(0);
    let check_bodies = |rows: &[Value]| {
        assert_eq!(decoded(&rows[0]["body_base64"]).stdout_bytes, b"caf\xe9");
        assert_eq!(decoded(&rows[1]["body_base64"]).stdout_bytes, b"long\xff");
        assert!(rows.len() == 3 && rows[2].get("body_base64").is_none());
    };
    let check_outputs = |rows: &[Value]| {
        assert!(decoded(&rows[0]["stdout_base64"]).stdout_bytes == sandbox.shell("cat caf*").exits(0).stdout_bytes);
        assert_eq!(decoded(&rows[1]["stdout_base64"]).stdout_bytes, b"\xf8a");
        assert!(rows[2]["stdout"] == numbers_to(100_000) && rows[2].get("stdout_base64").is_none());
    };
    let csv_rows = |command: &str| -> Vec<Value> {
        let table = sandbox.scalebox(command).ok();
        let filled_cells = |row: BTreeMap<String, String>| row.into_iter().filter(|(_, cell)| !cell.is_empty());
        let rows = csv::Reader::from_reader(table.as_bytes()).into_deserialize();
        rows.map(|row| filled_cells(row.unwrap()).collect()).collect()
    };
    let by_body = |mut rows: Vec<Value>| {
        rows.sort_by_key(|row| row["body"].to_string());
        rows
    };
    let [output, export] = ["app output --json", "task export --json"].map(|command| sandbox.scalebox(command).rows());
    for rows in [output, export, csv_rows("task export")].map(by_body) {
        check_bodies(&rows);
        check_outputs(&rows);
    }
    check_bodies(&by_body(csv_rows("task export --brief")));
    check_bodies(&sandbox.scalebox("task list --json").rows());
    let shown = [1, 2, 3].map(|id| sandbox.scalebox(format!("task show {id} --json")).json());
    check_bodies(&shown);
    check_outputs(&shown.map(|task| task["records"][0].clone()));
}

#[test]
fn resident_scripts_and_atomic_batches_keep_their_output_whole() {
    let resident =
        r#"while read -r line; do seq 100000; id=${line#*:}; echo "{\"id\":${id%%,*},\"code\":0}" >&3; done"#;
    let batch = "while read -r _; do seq 100000; done < $WORK_DIR/batch-tasks.txt";
    for (module, script) in [
        ("parameters: {code_path: code, resident: yes}", resident),
        ("run: [code/run.sh], parameters: {task_batch_size: 3, batch_atomic: yes}", batch),
    ] {
        let sandbox = Sandbox::new();
        sandbox.script("code/run.sh", script);
        sandbox.run_app(&format!("modules: {{print: {{slots: [h0], {module}}}}}"), "a\nb\nc\n", 0);
        assert!(sandbox.scalebox("app output").ok() == numbers_to(100_000).repeat(3), "{module}");
    }
}

#[test]
fn every_reader_of_output_that_was_cut_exits_1() {
    for module in ["run: seq 100000, parameters: {output_text_size: 1000}", "parameters: {code_path: code}"] {
        let sandbox = Sandbox::new();
        sandbox.script("code/run.sh", "seq 100000");
        sandbox.run_app(&format!("modules: {{log: {{{module}}}, other: }}"), "a\nb\n", 0);
        let cut = format!("was cut from {} bytes", numbers_to(100_000).len());
        for reader in ["app output", "app output --json --follow", "task logs 1", "task logs 1 -f", "task export"] {
            let ended = sandbox.scalebox(reader).exits(1);
            assert_contains(&ended.stdout, "99999");
            assert_contains(&ended.stderr, &cut);
        }
        for reader in ["app output --module other", "task logs 1 --stderr", "task export --brief", "task show 1"] {
            sandbox.scalebox(reader).ok();
        }
    }
}

#[test]
fn a_printed_cut_mark_and_a_long_standard_error_are_no_cut() {
    let sandbox = Sandbox::new();
    let printed = format!("before{}after\n", scalebox_protocol::cut_mark(1_000_000));
    sandbox.write("text", &printed);
    sandbox.script("code/run.sh", &format!("cat {}; seq 100000 >&2", sandbox.path("text").display()));
    sandbox.run_app("modules: {print: {parameters: {code_path: code}}}", "a", 0);
    assert_eq!(sandbox.scalebox("app output").ok(), printed);
    assert_eq!(sandbox.scalebox("task logs 1 --stdout").ok(), printed);
}

#[test]
fn the_logs_of_a_running_task_hold_all_that_it_has_printed() {
    let fleet = Fleet::new(&[]);
    fleet.run("modules: {print: {run: 'seq 500000; ./await go'}}", "a");
    let expected = numbers_to(500_000);
    wait_until("the whole output", || fleet.scalebox("task logs 1").ok() == expected);
}

#[test]
fn the_summary_says_how_to_free_much_output_and_that_frees_it() {
    let sandbox = Sandbox::new();
    let summary = |bytes: &str| sandbox.scalebox("run --wait -- head /dev/zero -c").stdin(bytes).exits(0).stderr;
    assert!(!summary("9000000").contains("app delete"));
    assert_contains(&summary("20000000\n60000\n10000000"), "keeps 30 MB of output; `scalebox app delete 2` frees it");
    sandbox.shell("scalebox app delete 1 && scalebox app delete 2 && scalebox server stop").ok();
    let size = |name: &str| sandbox.home().join(name).metadata().map_or(0, |file| file.len());
    assert!(size("state.db") + size("state.db-wal") < 5_000_000);
}

#[test]
fn the_output_of_an_unfinished_or_failed_app_exits_1() {
    let fleet = Fleet::new(&[]);
    fleet.app("modules: {work: {run: 'echo $1; [ $1 = a ] || { ./await go; test -e mended; }'}}");
    let mut run = fleet.scalebox("run").spawn();
    let gap = |part: &str, printed: &str| {
        let ended = fleet.scalebox("app output -k").exits(1);
        assert_contains(&ended.stderr, part);
        assert_eq!(ended.stdout, printed);
    };
    run.send("a\n");
    fleet.wait_for_tasks(run.app_id(), "succeeded", 1);
    gap("still getting its input", "a\n");
    run.send("b\n");
    run.close_stdin();
    run.wait();
    gap("has 1 unfinished task", "a\n");
    fleet.release("go");
    assert_contains(&fleet.scalebox("app output --follow").fails(1), "1 task failed");
    gap("1 task failed", "a\nb\n");
    fleet.release("mended");
    fleet.on(1, "task retry --failed");
    fleet.finish(1, 0);
    assert_eq!(fleet.on(1, "app output -k"), "a\nb");
}

#[test]
fn a_task_reads_the_output_of_the_stage_before_it() {
    let sandbox = Sandbox::new();
    sandbox.run_app(
        "modules:
           first: {run: 'echo one; scalebox task add $1', sink_modules: [last]}
           last: {run: 'scalebox app output --module first > seen; scalebox app output >> seen'}",
        "a",
        0,
    );
    assert_eq!(sandbox.read("seen"), "one\none\n");
}

#[test]
fn work_that_a_cancelled_app_left_fails_the_wait_even_after_a_resume() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {work: {slots: [h0], run: ./await go}}", "a b c");
    fleet.on(app, "task cancel 3");
    fleet.on(app, "app cancel");
    assert_contains(&fleet.finish(app, 1).stderr, "has left 2 tasks undone");
    fleet.on(app, "app resume");
    assert_contains(&fleet.scalebox("app output").fails(1), "has left 2 tasks undone");
    fleet.release("go");
    fleet.on(app, "task retry 1 2");
    assert_contains(&fleet.finish(app, 0).stderr, "2 succeeded, 1 cancelled");
}

#[test]
fn a_cancel_before_the_end_of_the_input_fails_the_wait() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.scalebox("run --wait -- echo").spawn();
    run.send("a\n");
    sandbox.wait_for_tasks(run.app_id(), "succeeded", 1);
    sandbox.scalebox("app cancel 1").ok();
    let ended = run.wait();
    assert_eq!(ended.code, 1);
    assert_contains(&ended.stderr, "cancelled before the end of its input");
}

#[test]
fn a_failed_write_to_standard_output_exits_1() {
    let sandbox = Sandbox::new();
    for command in ["echo a | scalebox run --wait -- echo", "scalebox app output", "scalebox task logs 1"] {
        for redirection in ["> /dev/full", "1< /dev/null"] {
            let said = sandbox.shell(&format!("{command} {redirection}")).fails(1);
            assert_contains(&said, "cannot write to standard output");
        }
    }
}

#[test]
fn endless_output_fails_its_task_at_the_limit_but_not_a_service() {
    for settings in ["{}", "{resident: yes}"] {
        let sandbox = Sandbox::new();
        let yaml = format!("modules: {{print: {{run: 'read -r _ || true; cat /dev/zero', parameters: {settings}}}}}");
        assert_eq!(sandbox.run_app(&yaml, "a", 1)[0]["cause"], "output_limit");
        assert_contains(&sandbox.scalebox("task logs 1").fails(1), "past the limit of 256 MiB");
    }
    let fleet = Fleet::new(&[]);
    let logs = "head -c 300000000 /dev/zero; echo $? > code; ./await never";
    fleet.run(&format!("modules: {{web: {{run: '{logs}', parameters: {{replicas: 1}}}}}}"), "");
    assert_eq!(fleet.wait_for_file("code"), "0");
}
