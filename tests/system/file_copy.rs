//! The built-in module `file-copy`, which needs rsync.

use crate::support::*;

const NAMES: [&str; 3] = ["#-a *.txt", "d/$(touch x) 数据", "d/e/f,g"];

fn pipeline(sandbox: &Sandbox, source: &str, copy_keys: &str) -> Call {
    for name in NAMES {
        sandbox.write(format!("in/{name}"), name);
    }
    sandbox.app(&format!(
        "modules:
           list: {{base_image: 'builtin:dir-list', environments: ['PREFIX_URL={source}'], sink_modules: [copy]}}
           copy: {{base_image: scalebox/file-copy, sink_modules: [use], {copy_keys}}}
           use: {{run: 'echo \"$1\" >> used'}}"
    ));
    sandbox.scalebox("run --wait").stdin(".\n")
}

fn assert_copied(sandbox: &Sandbox) {
    assert_eq!(NAMES.map(|name| sandbox.read(format!("new dir/out/{name}"))), NAMES);
    assert_eq!(sorted_lines(&sandbox.read("used")), NAMES);
}

#[test]
fn listed_files_are_copied_forwarded_and_kept() {
    let sandbox = Sandbox::new();
    pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/new dir/out']").ok();
    assert_copied(&sandbox);
    assert_eq!(NAMES.map(|name| sandbox.read(format!("in/{name}"))), NAMES);
}

#[test]
fn a_source_that_is_not_kept_goes_unless_it_is_the_target() {
    let sandbox = Sandbox::new();
    let error = pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/in/d/..', KEEP_SOURCE=no]").fails(1);
    assert_contains(&error, "onto itself");
    assert_eq!(NAMES.map(|name| sandbox.read(format!("in/{name}"))), NAMES);
    pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/new dir/out', KEEP_SOURCE=no]").ok();
    assert_copied(&sandbox);
    wait_until("the sources to go", || NAMES.iter().all(|name| !sandbox.path("in").join(name).exists()));
}

#[test]
fn either_side_may_be_remote() {
    for (source, target) in [("me@far:2222", ""), ("", "me@far:2222")] {
        let sandbox = Sandbox::new();
        // As ssh does, it hands the words after the host to a shell.
        let ssh = format!(
            "echo \"$*\" >> {}\nuntil [[ $1 = *far ]]; do shift; done\nshift\nexec sh -c \"$*\"",
            sandbox.path("logins").display()
        );
        sandbox.script("shim/ssh", &ssh);
        let keys = format!("environments: ['TARGET_URL={target}${{PWD}}/new dir/out']");
        let path = format!("{}:{}", sandbox.path("shim").display(), std::env::var("PATH").unwrap());
        pipeline(&sandbox, &format!("{source}${{PWD}}/in"), &keys).env("PATH", path).ok();
        assert_copied(&sandbox);
        assert_contains(&sandbox.read("logins"), "-p2222 -l me far");
    }
}

#[test]
fn a_code_path_overrides_the_module_and_may_call_it() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", r#"TARGET_URL="$TO/out" exec /app/share/bin/run.sh "$@""#);
    pipeline(&sandbox, "${PWD}/in", "environments: ['TO=${PWD}/new dir'], arguments: {code_path: ./code}").ok();
    assert_copied(&sandbox);
}
