//! A router that is written in Go, on the module in `go/`, in an app file of the original Scalebox's form.

use crate::support::*;
use std::path::Path;

const APP: &str = r#"
    cluster: local
    parameters: {main_router: router}
    modules:
      router:
        arguments: {code_path: "${PWD}/router"}
        parameters: {retry_rules: "['7']"}
      queue: {slots: [h0]}
      head:
        parameters: {vtask_role: head, vtask_size: 2, task_dist_mode: SLOT-BOUND}
      part:
        parameters: {vtask_role: core, task_dist_mode: HOST-BOUND}
        slots: ["${NODES}"]
      tail:
        parameters: {vtask_role: tail}
        slots: [h0]
      report: {run: 'true', slots: [h0]}"#;

fn build_router(sandbox: &Sandbox) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/system/go_router");
    let build = sandbox.shell(r#"go build -buildvcs=false -o "$0""#).arg(sandbox.path("router/run.sh")).dir(source);
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("go-cache");
    build.env("GOCACHE", cache).env("GOPROXY", "off").env("CGO_ENABLED", "0").ok();
}

#[test]
fn it_fans_out_and_joins_across_two_hosts_and_its_retries_count_nothing_twice() {
    let fleet = Fleet::new(&["n2", "n1"]);
    build_router(&fleet);
    fleet.write("scalebox.env", "NODES=n\n");
    fleet.app(APP);
    let app = fleet.scalebox("run").stdin("a b\n").app_id();
    fleet.finish(app, 0);

    let of = |module: &str, fields| table(&fleet.list(app, format!("task list --module {module}")), fields);
    let mut parts = of("part", "body host");
    parts.sort();
    let expected =
        ["a", "b"].map(|cube| ["n1", "n2"].map(|host| [0, 1].map(|n| format!("-{cube}/{host}.local/{n} {host}"))));
    assert_eq!(parts, expected.concat().concat());
    assert_eq!(of("router", "attempts"), ["2"; 15]);
    assert_eq!(sorted_lines(&of("tail", "body").join("\n")), ["-a", "-b"]);
    assert_eq!(column(&fleet.list(app, "vtask list"), "status"), ["succeeded"; 2]);
    let report =
        r#"parts:n1.local=5 parts:n1.local=5 parts:n2.local=4 parts:n1.local=4 8 "-two\nlines\n" "" true true"#;
    assert_eq!(of("report", "body"), [report]);

    let routed = fleet.list(app, "task list --module router");
    let record = |from: &str| {
        let task = routed.iter().find(|task| task["headers"]["from_module"].as_str().unwrap_or_default() == from);
        fleet.record(task.unwrap()["id"].as_u64().unwrap())
    };
    assert_eq!(["", "queue", "head"].map(|from| record(from)["stdout"].take()), ["0\n", "0 SLOT-BOUND true\n", "4\n"]);
    assert_eq!(record("")["timestamps"][0][1], "routing");
}
