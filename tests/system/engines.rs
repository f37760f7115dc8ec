//! Container engines as ordinary users have them: rootless, or with a daemon that comes and goes.

use crate::machine::*;
use crate::support::*;
use serde_json::json;

/// No account has this id.
const STRANGER: &str = "61234";

/// A line of bash for a user whom the machine does not list, with the binary on its path.
fn as_stranger(sandbox: &Sandbox, group: &str, line: &str) -> Call {
    // The files that name the user are replaced in a mount namespace of its own.
    let enter = format!(
        r#"cp -n {BINARY} .. && chown -Rh --from=0 {STRANGER} .. &&
        for name in passwd subuid subgid; do mount --bind $name /etc/$name; done &&
        PATH=${{PWD%/*}}:$PATH USER=ada exec setpriv --reuid {STRANGER} --regid {group} --clear-groups bash -c "$0""#
    );
    if !sandbox.path("passwd").exists() {
        sandbox.write("passwd", format!("root:x:0:0::/root:/bin/sh\nada:x:{STRANGER}:{group}::/:/bin/sh\n"));
        for name in ["subuid", "subgid"] {
            sandbox.write(name, "ada:300000:65536\n");
        }
    }
    sandbox.program("unshare").arg("--mount").arg("bash").arg("-c").arg(enter).arg(line)
}

#[test]
fn rootless_podman_runs_tasks_within_limits_that_it_cannot_keep_itself() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    sandbox.write("../user/.config/containers/storage.conf", "[storage]\ndriver = 'vfs'");
    let run = "echo $1 > /cluster_data_root/$1; [ $1 = small ] || { yes | head -c 200000000 | sort | sleep 600; }";
    let parameters = json!({"slot_req": {"mem_gb": 0.05, "cpu": 1}});
    sandbox.app(
        &json!({"modules": {"m": {"base_image": "localhost/box", "run": run, "parameters": parameters}}}).to_string(),
    );
    let line =
        "mkdir -m 700 run && export XDG_RUNTIME_DIR=$PWD/run && tar -C tree -c . | podman import - localhost/box >&2 &&
        scalebox host set h0 default_runtime=podman && printf 'small\\nlarge\\n' | scalebox run --wait --timeout 60
        scalebox task list --json > tasks; scalebox server stop; podman ps -qa > left; podman system migrate";
    let ended = as_stranger(&sandbox, STRANGER, line).exits(0);
    let tasks: Vec<_> = sandbox.read("tasks").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(table(&tasks, "status cause"), ["succeeded exit", "failed out_of_memory"], "{}", ended.stderr);
    assert_eq!(sandbox.shell("cat left; stat -c %u $SCALEBOX_HOME/data/small").ok().trim(), STRANGER);
}

#[test]
fn rootless_podman_runs_in_a_job_that_lacks_the_directory_of_its_login() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    sandbox.write("../user/.config/containers/storage.conf", "[storage]\ndriver = 'vfs'");
    sandbox.app("modules: {m: {base_image: localhost/box, run: echo $1}}");
    let line = "export TMPDIR=$PWD; tar -C tree -c . | podman import - localhost/box >&2 &&
        XDG_RUNTIME_DIR=/run/user/absent scalebox host set h0 default_runtime=podman >&2 &&
        scalebox run --wait --timeout 60 a >&2 && scalebox app output; scalebox server stop; podman system migrate";
    let ended = as_stranger(&sandbox, STRANGER, line).exits(0);
    assert_eq!(ended.stdout, "a\n", "{}", ended.stderr);
}

#[test]
fn the_agents_user_has_a_name_in_an_image_and_gets_no_directory_from_root() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    let (image, closed) = (Image::import(&sandbox, "docker"), tempfile::tempdir().unwrap());
    let group = sandbox.shell(&format!("chmod 755 {}; stat -c %g /var/run/docker.sock", closed.path().display())).ok();
    let volumes = [format!("{}/new:/new", closed.path().display())];
    let modules = json!({
        "named": {"base_image": image.name, "run": "whoami; echo walled,a > /work/sink-tasks.txt"},
        "walled": {"base_image": image.name, "run": "true", "volumes": volumes},
    });
    sandbox.app(&json!({"modules": modules}).to_string());
    let app = as_stranger(&sandbox, group.trim(), "echo a | scalebox run").app_id();
    assert_contains(&sandbox.slot_error(app), "new is missing and cannot be made: Permission denied");
    assert_eq!(sandbox.scalebox("task logs 1").ok(), "ada\n");
}

/// A Docker daemon of the test's own. In the machine's network namespace it would delete the bridge of any other.
fn start_daemon(sandbox: &Sandbox) -> Process {
    sandbox.write("daemon.json", "{}");
    let daemon = sandbox.shell(
        "exec unshare --net --mount dockerd --config-file daemon.json --data-root $PWD/d --exec-root $PWD/x \
         --pidfile $PWD/pid -H unix://$PWD/d.sock --containerd-namespace scalebox-test --storage-driver vfs --bridge none \
         --iptables=false",
    );
    let daemon = daemon.spawn();
    wait_until("the daemon to answer", || on_own_daemon(sandbox, "docker version").run().code == 0);
    daemon
}

fn on_own_daemon(sandbox: &Sandbox, line: &str) -> Call {
    sandbox.shell(line).env("DOCKER_HOST", format!("unix://{}", sandbox.path("d.sock").display()))
}

#[test]
fn a_task_outlasts_a_killed_container_and_a_restart_of_the_daemon() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    let mut daemon = start_daemon(&sandbox);
    on_own_daemon(&sandbox, "tar -C tree -c . | docker import - localhost/box").ok();
    let run = format!("echo > {}$TASK_ATTEMPT; [ $TASK_ATTEMPT = 3 ] || sleep 600", sandbox.path("try").display());
    sandbox.app(&json!({"modules": {"m": {"base_image": "localhost/box", "run": run}}}).to_string());
    let app = on_own_daemon(&sandbox, "echo a | scalebox run").app_id();
    sandbox.wait_for_file("try1");
    on_own_daemon(&sandbox, "docker kill $(docker ps -q)").ok();
    sandbox.wait_for_file("try2");
    daemon.signal(Signal::TERM);
    daemon.wait();
    assert_contains(&sandbox.slot_error(app), "the container engine does not answer");
    let _daemon = start_daemon(&sandbox);
    sandbox.wait_for_tasks(app, "succeeded", 1);
    sandbox.scalebox("server stop").ok();
    assert_eq!(on_own_daemon(&sandbox, "docker ps -qa").ok(), "");
}
