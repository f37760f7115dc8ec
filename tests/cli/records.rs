//! What attempts leave behind: live output, exports, reports, and the space that they take.

use crate::support::*;
use serde_json::Value;

const MARKUP: &str = "</td><script>alert(\"数据\")</script>";

/// Prints, waits for the file `go`, prints again, and fails its first attempt.
const TALKER: &str = r#"
    modules:
      talk:
        run: echo "first $TASK_ATTEMPT"; echo warning >&2; until [ -e go ]; do sleep 0.02; done; echo last; [ $TASK_ATTEMPT = 2 ]
        slots: [HOST]
        parameters: {retry_rules: ["1"]}
"#;

fn follow_a_talker(sandbox: &Sandbox, host: &str) {
    sandbox.app(&TALKER.replace("HOST", host));
    sandbox.scalebox("run").stdin("x\n").ok();
    let mut follower = sandbox.scalebox("task logs 1 --follow --stdout").spawn();
    wait_until("the first line", || follower.stdout() == "first 1\n");
    wait_until("both streams", || sandbox.scalebox("task logs 1").ok() == "first 1\nwarning\n");
    sandbox.write("go", "");
    let ended = follower.wait();
    assert_eq!((ended.code, ended.stdout.as_str()), (0, "first 1\nlast\nfirst 2\nlast\n"));
    assert_eq!(sandbox.scalebox("task logs 1 -f").ok(), "first 2\nlast\nwarning\n");
}

#[test]
fn a_follower_sees_output_as_it_comes_and_through_a_retry() {
    follow_a_talker(&Sandbox::new(), "h0");
}

#[test]
fn a_task_on_another_host_can_be_followed() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agent = sandbox.start_agent("n1", "");
    follow_a_talker(&sandbox, "n1");
}

#[test]
fn a_follower_of_a_long_output_gets_every_line_once() {
    let sandbox = Sandbox::new();
    let script = "seq 30000; until [ -e go ]; do sleep 0.02; done; seq 30001 90000";
    sandbox.scalebox("run -- sh -c").arg(script).stdin("x\n").ok();
    let mut follower = sandbox.scalebox("task logs 1 --follow").spawn();
    wait_until("the first part", || follower.stdout().ends_with("\n30000\n"));
    sandbox.write("go", "");
    assert!(follower.wait().stdout.lines().eq((1..=90_000).map(|number| number.to_string())));
}

#[test]
fn an_export_has_every_attempt_and_no_cell_that_a_spreadsheet_would_run() {
    let sandbox = Sandbox::new();
    let bodies = ["=1+1", "@SUM(A1)", "-2+3", " +cmd|' /C calc'!A0", "a,\"b\" 数据"];
    sandbox.scalebox("run --wait --retry 3 -- sh -c").arg(r#"echo "$0"; exit 3"#).stdin(bodies.join("\n")).exits(1);

    let csv = sandbox.scalebox("task export").ok();
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect();
    assert_eq!(rows.len(), 2 * bodies.len());
    for row in &rows {
        let body = bodies[row["task_id"].parse::<usize>().unwrap() - 1];
        let safe = if body.starts_with('a') { body.into() } else { format!("'{body}") };
        assert_eq!([&row["body"], row["stdout"].trim_end(), &row["code"]], [&safe, &safe, "3"]);
    }
    let lines = sandbox.scalebox("task export --format jsonl").rows();
    assert_eq!(lines.len(), rows.len());
    assert!(lines.iter().all(|line| line["body"] == bodies[line["task_id"].as_u64().unwrap() as usize - 1]));
    assert!(!sandbox.scalebox("task export --brief").ok().contains("stdout"));
}

fn run_a_pipeline(sandbox: &Sandbox) {
    sandbox.script(
        "slow/run.sh",
        r#"
        sleep 0.3; echo "$(date +%FT%T.%6N%z),$LABEL" > "$WORK_DIR/timestamps.txt"
        echo "in,1000" > "$WORK_DIR/input-files.txt"
        [ "$1" -le 2 ] || { echo "no file /data/$1 $LABEL" >&2; exit 7; }
        "#,
    );
    sandbox.app(
        r#"
        name: ${LABEL}
        modules:
          quick: {run: 'echo "slow,$1" > $WORK_DIR/sink-tasks.txt', slots: ["h0:4"]}
          slow: {arguments: {code_path: slow, quarantine: no}, slots: [h0], environments: {LABEL: '${LABEL}'}}
        "#,
    );
    sandbox.scalebox("run --wait").env("LABEL", MARKUP).stdin("1\n2\n3\n4\n").exits(1);
}

#[test]
fn a_report_names_the_bottleneck_the_phases_and_the_failures() {
    let sandbox = Sandbox::new();
    run_a_pipeline(&sandbox);
    let report = sandbox.scalebox("app report --json").json();
    let slow = &report["modules"][1];
    assert_eq!((&report["bottleneck"], &slow["sources"][0]), (&"slow".into(), &"quick".into()));
    assert_eq!([&slow["attempts"], &slow["failed_attempts"], &slow["input_bytes"]], [4, 2, 4000]);
    assert_eq!(slow["phases"][0]["name"], MARKUP);
    assert!(slow["phases"][0]["mean_seconds"].as_f64().unwrap() >= 0.3);
    assert!(slow["mean_wait_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(report["failures"].as_array().unwrap().len(), 1);
    assert_eq!([&report["failures"][0]["attempts"], &report["failures"][0]["code"]], [2, 7]);
    assert_contains(&sandbox.scalebox("app report").ok(), "Bottleneck: slow");
}

#[test]
fn a_first_stage_that_is_held_back_is_not_the_bottleneck() {
    let sandbox = Sandbox::new();
    sandbox.app(
        r#"
        modules:
          head: {run: 'echo "slow,$1" > $WORK_DIR/sink-tasks.txt', slots: [h0], parameters: {vtask_role: head, vtask_size: 1}}
          slow: {run: 'sleep 1; [ $1 = 1 ] || { touch held; sleep 600; }', slots: [h0], parameters: {vtask_role: tail}}
        "#,
    );
    sandbox.scalebox("run").stdin((1..=5_000).map(|number| format!("{number}\n")).collect::<String>()).ok();
    wait_until("the second item", || sandbox.path("held").exists());
    let report = sandbox.scalebox("app report --json").json();
    assert_eq!((&report["bottleneck"], &report["tasks_to_come"]), (&"slow".into(), &4_998.into()));
    assert!(report["seconds_left"].as_f64().unwrap() >= 4_999.0);
}

#[test]
fn a_report_says_why_an_app_is_stalled() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {train: {parameters: {slot_req: {licence: 4}}}}");
    sandbox.scalebox("run x").ok();
    wait_until("the stall", || sandbox.scalebox("app report").ok().contains("Stalled: 1 task of train: no fit"));
}

#[test]
fn the_page_and_the_trace_keep_users_text_as_text() {
    let sandbox = Sandbox::new();
    run_a_pipeline(&sandbox);
    sandbox.scalebox("app report --html report.html --trace trace.json").ok();
    let page = sandbox.read("report.html");
    assert_contains(&page, "&lt;/td&gt;&lt;script&gt;alert(&quot;数据&quot;)");
    assert!(["<script", "src=", "href=", "http:", "https:"].iter().all(|part| !page.contains(part)));

    let trace: Value = serde_json::from_str(&sandbox.read("trace.json")).unwrap();
    let named =
        |name: &str| trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name).count();
    assert_eq!(["quick", "slow", MARKUP, "process_name"].map(named), [4, 4, 4, 1]);
    assert_contains(&sandbox.scalebox("app report --html no/such/dir").fails(1), "cannot write no/such/dir");
}

#[test]
fn a_report_counts_each_attempt_once_across_saved_sums_and_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {pass: {slots: [h0]}}");
    let lines = |numbers: std::ops::Range<u32>| numbers.map(|number| format!("{number}\n")).collect::<String>();
    sandbox.scalebox("run --wait").stdin(lines(0..1_500)).ok();
    sandbox.scalebox("server stop").ok();
    sandbox.scalebox("task add --app-id 1").stdin(lines(1_500..2_700)).ok();
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.scalebox("app report --json").json()["modules"][0]["attempts"], 2_700);
    assert_eq!(sandbox.scalebox("task export --brief").ok().lines().count(), 2_701);
}

#[test]
fn deleting_an_app_gives_its_disk_space_back() {
    let sandbox = Sandbox::new();
    let stored = || {
        let sizes =
            ["state.db", "state.db-wal"].map(|name| std::fs::metadata(sandbox.home().join(name)).unwrap().len());
        sizes.iter().sum::<u64>()
    };
    sandbox.scalebox("run --wait -- head /dev/zero -c").stdin("4000000\n".repeat(5)).ok();
    sandbox.scalebox("run --wait -- echo").stdin("kept\n").ok();
    assert!(stored() > 20_000_000);
    sandbox.scalebox("app delete 1").ok();
    wait_until("the store to shrink", || stored() < 2_000_000);
    assert_eq!(sandbox.scalebox("app output 2").ok(), "kept\n");
}

#[test]
fn only_the_ends_of_a_huge_text_file_are_read() {
    let sandbox = Sandbox::new();
    let run = "cd $WORK_DIR; echo first > auxout.txt; truncate -s 500G auxout.txt; echo last >> auxout.txt";
    let tasks = sandbox.run_app(&format!("modules: {{work: {{run: '{run}'}}}}"), "a", 0);
    let shown = sandbox.scalebox(format!("task show --json {}", tasks[0]["id"])).json();
    let text = shown["records"][0]["custom_text"].as_str().unwrap();
    assert!(text.starts_with("first\n") && text.ends_with("last\n") && text.len() <= 65_535);
}
