//! Bad flags and bad input: a message with the place and the cause, and nothing created.

use crate::support::*;

const APP: &str = "modules: {work: {run: 'true'}}";

#[test]
fn a_bad_flag_is_named_and_starts_no_server() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    for (arguments, cause) in [
        ("run --wiat", "--wait"),
        ("run --slots many -- true", "--slots"),
        ("run --slots 0 -- true", "--slots"),
        ("run --slots 2", "CMD"),
        ("run --retry soon -- true", "--retry"),
        ("run --max-failures 120% -- true", "--max-failures"),
        ("run --wait --timeout=-1", "--timeout"),
        ("run --timeout 5", "--wait"),
        ("run sha256sum {}", "after `--`"),
        ("run . -- true", "not both"),
        ("run missing.yaml", "missing.yaml"),
        ("run -e missing.env", "missing.env"),
        ("run --task-file missing.txt", "missing.txt"),
        ("task add --app-id 1 -h level body", "NAME=VALUE"),
        ("task add --app-id 1 --headers '{level' body", "--headers"),
        ("task add --app-id 1 --conflict-action retry body", "IGNORE, OVERWRITE"),
        ("task add body", "--app-id"),
        ("task list --status done", "succeeded"),
        ("task retry", "--failed"),
        ("task get-header", "NAME"),
        ("task show", "which task"),
        ("app pause", "--app-id"),
        ("app set-status --app-id 1 ASLEEP", "PAUSED"),
        ("semaphore create --app-id 1 parts", "first value"),
        ("semaphore create --app-id 1 parts four", "four"),
        ("semaphore increment-n --app-id 1 parts 1.5", "1.5"),
        ("queue push disks d3 inf", "finite"),
        ("vtask get", "--vtask-id"),
        ("event misc-add tag INFO 0 text '{broken'", "not JSON"),
        ("host set h0 a=1 b", "NAME=VALUE"),
        ("server start --listen 7070", "0.0.0.0:7070"),
        ("server start --host-timeout 0", "--host-timeout"),
        ("agent", "SCALEBOX_JOIN"),
        ("agent --name a.b", "not a valid name"),
        ("agent --resource cpu=-1", "negative"),
        ("token create --role root", "read-only"),
    ] {
        assert_contains(&sandbox.scalebox(arguments).fails(1), cause);
    }
    assert!(!sandbox.home().exists());
}

#[test]
fn a_bad_variable_is_named() {
    let sandbox = Sandbox::new();
    for (arguments, name) in [
        ("task list", "APP_ID"),
        ("task add --app-id 1 body", "CONFLICT_ACTION"),
        ("task add --app-id 1 body", "DIRECT_WRITE_IN_AGENT"),
        ("semaphore increment --app-id 1 parts", "SEMAPHORE_AUTO_CREATE"),
    ] {
        assert_contains(&sandbox.scalebox(arguments).env(name, "perhaps").fails(1), &format!("{name}=perhaps"));
    }
}

#[test]
fn a_bad_join_token_is_not_echoed() {
    let stderr = Sandbox::new().scalebox("agent").env("SCALEBOX_JOIN", "hunter2").fails(1);
    assert_contains(&stderr, "not a join token");
    assert!(!stderr.contains("hunter2"));
}

#[test]
fn a_bad_line_in_short_input_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    let stderr = sandbox.scalebox("run").stdin_file("a\n\nb,{\"to_host\":n0}\nc\n").fails(1);
    assert_contains(&stderr, "standard input, line 3: the headers are not a JSON object");
    assert!(!sandbox.home().exists());
}

#[test]
fn a_bad_line_at_the_end_of_a_long_file_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("list.txt", "a-body-of-some-length\n".repeat(100_000) + "a\0b\n");
    assert_contains(&sandbox.scalebox("run --task-file list.txt -- true").fails(1), "list.txt, line 100001");
    assert!(!sandbox.home().exists());
}

#[test]
fn an_endless_line_is_refused_with_the_limit() {
    let stderr = Sandbox::new().scalebox("run --task-file /dev/zero -- true").fails(1);
    assert_contains(&stderr, &format!("limit of {}", scalebox_model::limits::TASK_LINE_BYTES));
}

#[test]
fn commands_that_need_no_server_start_none() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", "true");
    assert_contains(&sandbox.scalebox("run --print-yaml --slot-regex n0:2").ok(), "code_path: ./code");
    sandbox.app("modules: {work: {run: 'true', environments: ['DATA=${CLUSTER_DATA_DIR}']}}");
    assert_contains(&sandbox.scalebox("validate").ok(), "is valid");
    assert_contains(&sandbox.scalebox("server stop").exits(0).stderr, "no server");
    assert_contains(&sandbox.scalebox("task add --help").ok(), "Example:");
    assert!(!sandbox.home().exists());
}

#[test]
fn a_near_miss_in_a_quota_or_a_hosts_parameter_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("host set h0 total.licence=4").ok();
    wait_until("the head", || sandbox.scalebox("status --json").json()["hosts_up"] == 1);
    for (command, meant) in [
        ("quota set s mem=1", "mem_gb"),
        ("quota set s cpus=1", "cpu"),
        ("quota set s cpu=1 gup=1", "gpu"),
        ("quota set s license=1", "licence"),
        ("host set h0 totl.cpu=8", "total.cpu"),
        ("host set h0 total_cpu=8", "total.cpu"),
        ("host set h0 mem_gb=8", "total.mem_gb"),
        ("host set h0 default_runtim=podman", "default_runtime"),
        ("host set h0 cpu=8", "total.cpu"),
        ("host set h0 labels.zone=c", "label.zone"),
        ("host set h0 total.CPU=3", "total.cpu"),
    ] {
        assert_contains(&sandbox.scalebox(command).fails(1), &format!("did you mean `{meant}`?"));
    }
    sandbox.scalebox("quota show s").fails(2);
    for command in [
        "quota set s mem= cpus= cpu=0 licence=2 tpu=1",
        "host set h0 cpu= total.cpu=3 label.cpu=x colour=red total.tpu=1 user.id=7 local.dir=/x sort=a",
    ] {
        assert_eq!(sandbox.scalebox(command).exits(0).stderr, "");
    }
    assert_contains(&sandbox.scalebox("quota list").ok(), "cpu=0 licence=2");
}
