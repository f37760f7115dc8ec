//! What ran, and finding tasks by their bodies and fields.

use crate::support::*;
use serde_json::json;

const PIPELINE: &str = r#"
    modules:
      align:
        for_each: {sample: [s1, s2], lane: [1]}
        run: [echo, "aligned {sample}"]
      count:
        from: align
        run: '[ "$sample" = s1 ] || { echo "no reads" >&2; exit 3; }'
"#;

#[test]
fn records_and_reports_say_what_ran_even_after_an_update() {
    let sandbox = Sandbox::new();
    sandbox.app(PIPELINE);
    let commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a";
    let commit = sandbox.shell(&format!("{commit} && git rev-parse HEAD")).ok().trim().to_owned();
    assert_contains(&sandbox.scalebox("run --wait").exits(1).stderr, "fields: lane=1 sample=s2");
    let record = sandbox.record(2);
    assert_eq!([&record["command"], &record["commit"]], ["echo 'aligned s2'", &commit]);
    assert!(sandbox.dir().ends_with(record["directory"].as_str().unwrap().rsplit('/').next().unwrap()));

    let report = sandbox.scalebox("app report --json").json();
    let failed = &report["failures"][0]["tasks"][0];
    assert_eq!([&failed["fields"], &failed["parent_task_id"]], [&json!({"lane": "1", "sample": "s2"}), &json!(2)]);
    let text = sandbox.scalebox("app report").ok();
    ["outcome failed", "sample=s2", "echo 'aligned {sample}'", &commit]
        .iter()
        .for_each(|it| assert_contains(&text, it));
    assert_contains(&sandbox.scalebox("task export").ok(), &commit);

    sandbox.app(&PIPELINE.replace("exit 3", "exit 0"));
    sandbox.scalebox("app update --app-id 1").ok();
    sandbox.scalebox("task retry --app-id 1 --field sample=s2").ok();
    sandbox.scalebox("app wait 1").ok();
    let records = sandbox.scalebox(format!("task show {} --json", failed["task_id"])).json()["records"].clone();
    for (record, (code, commit)) in [(3, commit.clone()), (0, format!("{commit}-dirty"))].into_iter().enumerate() {
        assert_contains(records[record]["command"].as_str().unwrap(), &format!("exit {code}"));
        assert_eq!([&records[record]["commit"], &records[record]["parent_task_id"]], [&json!(commit), &json!(2)]);
    }
}

#[test]
fn tasks_and_their_logs_are_found_by_body_or_field() {
    let sandbox = Sandbox::new();
    sandbox.run_app(PIPELINE, "", 1);
    let found = |filter: &str| table(&sandbox.scalebox(format!("task list --json {filter}")).rows(), "module status");
    assert_eq!(found("--field sample=s2"), ["align succeeded", "count failed"]);
    assert_eq!(found("--field 'sample=s*' --field lane=1 --failed"), ["count failed"]);
    assert_eq!(found("--field sample=s"), [""; 0]);
    assert_eq!(sandbox.scalebox("task logs --field sample=s1 --module align").ok(), "aligned s1\n");
    assert_contains(&sandbox.scalebox("task list --field sample").run().stderr, "=");

    sandbox.scalebox("run --wait -- echo").stdin("a.fq\nb.fq\n100%_\n").ok();
    assert_eq!(sandbox.scalebox("task logs --body '*.fq'").ok(), "a.fq\nb.fq\n");
    assert_eq!(sandbox.scalebox("task logs --body '100%_'").ok(), "100%_\n");
    assert_contains(&sandbox.scalebox("task logs --body a").fails(2), "no task of app 2 matches");
}

#[test]
fn a_one_line_app_is_named_after_its_command_and_its_records_have_the_whole_line() {
    let sandbox = Sandbox::new();
    sandbox.write("fit.sh", "true");
    sandbox.scalebox("run --wait -- nice bash fit.sh --token s3cret {}").stdin("a b\n").ok();
    assert_eq!(sandbox.scalebox("app show --json").json()["name"], "bash fit.sh");
    assert_eq!(sandbox.record(1)["command"], "nice bash fit.sh --token s3cret 'a b'");
    sandbox.scalebox("parallel 'cd . && bash fit.sh {}' ::: a").ok();
    assert_eq!(sandbox.scalebox("app show --json").json()["name"], "parallel bash fit.sh");
}
