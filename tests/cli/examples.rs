//! The examples give what an independent computation gives.

use crate::support::*;
use std::collections::{BTreeMap, BTreeSet};

fn run_example(sandbox: &Sandbox, name: &str) -> Call {
    sandbox.scalebox("run --wait").arg(format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR")))
}

/// Thirty files with awkward names. Many have the same size, and some the same content.
fn write_files(sandbox: &Sandbox, dir: &str) -> BTreeMap<String, String> {
    let file = |n: usize| (format!("-{n} it's,{{\"数\":$(x)}}\\"), format!("{}\n", n * n % 47).repeat(n % 2 * 900 + 1));
    let files: BTreeMap<_, _> = (0..30).map(file).collect();
    for (name, content) in &files {
        sandbox.write(format!("{dir}/{name}"), content);
    }
    files
}

#[test]
fn duplicates_finds_the_groups_of_equal_files() {
    let sandbox = Sandbox::new();
    let mut by_content = BTreeMap::<String, BTreeSet<String>>::new();
    let mut files: Vec<_> = write_files(&sandbox, "a (b)").into_iter().collect();
    for (name, content) in files.clone().into_iter().step_by(3) {
        sandbox.write(format!("a (b)/sub/{name}"), &content);
        files.push((format!("sub/{name}"), content));
    }
    for (name, content) in files {
        by_content.entry(content).or_default().insert(format!("{}/{name}", sandbox.path("a (b)").display()));
    }
    let expected: BTreeSet<_> = by_content.into_values().filter(|group| group.len() > 1).collect();

    let call = run_example(&sandbox, "duplicates").env("ROOT", "a (b)").env("RESULTS", "out");
    let app = call.env("FILES_PER_TASK", "4").app_id();
    let report = sandbox.shell("cat out/*").ok();
    assert_eq!(
        BTreeSet::from_iter(report.split("\n\n").map(|group| group.lines().map(String::from).collect())),
        expected
    );
    let tasks = sandbox.tasks(app);
    let count = |module| tasks.iter().filter(|task| task["module"] == module).count();
    assert!(count("hash") > 5 && count("report") == 1, "{tasks:?}");
}

#[test]
fn duplicates_also_finishes_with_nothing_to_hash() {
    let sandbox = Sandbox::new();
    run_example(&sandbox, "duplicates").env("ROOT", sandbox.dir()).ok();
    assert!(sandbox.scalebox("app output").ok().starts_with("0 files have a duplicate"));
}

#[test]
fn duplicates_counts_a_name_with_a_newline_once() {
    let sandbox = Sandbox::new();
    sandbox.write("odd/plain", "a");
    sandbox.write("odd/two\nlines", "a");
    run_example(&sandbox, "duplicates").env("ROOT", "odd").ok();
    assert!(sandbox.scalebox("app output").ok().starts_with("2 files have a duplicate"));
}

#[test]
fn duplicates_reports_on_every_directory_that_it_is_given() {
    let sandbox = Sandbox::new();
    write_files(&sandbox, "many");
    sandbox.write("few/a", "a");
    run_example(&sandbox, "duplicates").arg("many").env("ROOT", "few").env("FILES_PER_TASK", "1").ok();
    assert_eq!(sandbox.scalebox("app output").ok().matches("files have a duplicate").count(), 2);
}

#[test]
fn node_local_packs_each_file_on_one_host() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agent = sandbox.start_agent("n1", "");
    let files = write_files(&sandbox, "raw");
    let call = run_example(&sandbox, "node-local").env("SOURCE", "raw").env("RESULTS", sandbox.path("packed"));
    // The quota is about one kilobyte, so half of the files close the gate while they are on the host.
    let tasks = sandbox.tasks(call.env("QUOTA_GB", "0.000001").app_id());

    assert_eq!(sandbox.path("packed").read_dir().unwrap().count(), files.len());
    for (name, content) in &files {
        assert_eq!(&sandbox.program("gzip").arg("-dc").arg(format!("packed/{name}.gz")).ok(), content);
        let staged = task(&tasks, "stage", sandbox.path("raw").join(name).to_str().unwrap());
        assert_eq!([&task(&tasks, "pack", name)["host"], &task(&tasks, "gather", name)["host"]], [&staged["host"]; 2]);
    }
    wait_until("the scratch to be empty", || sandbox.shell("find ../*/scratch -type f").run().stdout.is_empty());
}
