//! Slots in Docker, Podman, Apptainer and the stock image.

use crate::machine::*;
use crate::support::*;
use serde_json::{Value, json};
use std::os::unix::fs::MetadataExt;

const STOCK: &str = "hub.example/scalebox/agent:latest";
const AWKWARD: &str = "-n a  'b' \"c\" $(touch x) `touch x` {}, {d} 数据";
/// Some test machines can run neither crun nor a raised limit.
pub const PODMAN: &str = "podman --runtime runc run --network host --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 \
    {{ENVS}} {{VOLUMES}} {{IMAGE}}";

const PROBE: &str = r#"#!/bin/sh
set -e
. functions.sh
test -r /usr/local/bin/functions.sh -a -r /usr/local/lib/scalebox/functions.sh
if touch /app/bin/new 2> /dev/null || touch /input/new 2> /dev/null; then exit 1; fi
far=$(get_host_path "$FAR")
printf '%s\n' "$0" "$WORK_DIR" "$1" "$TEXT" "$(get_header "$2" note)" "$(cat /input/data)" > "$far/seen"
echo shared > "$(get_host_path result)"
echo scratch > "$LOCAL_TMPDIR/mine"
scalebox global set from "$MODULE_NAME"
printf '%s\n' "$far/doomed" /input/data > /work/removed-files.txt
echo after,next > /work/sink-tasks.txt
"#;

/// Runs one task that uses every part of the contract, with these keys in its module.
fn check_contract(sandbox: &Sandbox, user: User, mut module: Value) {
    let far = far_dir();
    std::fs::write(far.path().join("doomed"), "").unwrap();
    sandbox.write("a (b), c/code/run.sh", PROBE);
    sandbox.write("a (b), c/in/data", "volume");
    module["arguments"] = json!({"code_path": "./a (b), c/code"});
    module["environments"] = json!({"TEXT": AWKWARD, "FAR": far.path()});
    module["volumes"] = json!(["./a (b), c/in:/input:ro"]);
    sandbox.app(&json!({"modules": {"boxed": module, "after": {"run": "true"}}}).to_string());
    let line = format!("{AWKWARD},{}\n", json!({"note": AWKWARD}));
    let app = user.scalebox(sandbox, "run --wait --timeout 60").stdin(line).app_id();

    let seen = std::fs::read_to_string(far.path().join("seen")).unwrap();
    assert_eq!(seen, format!("/app/bin/run.sh\n/work\n{AWKWARD}\n{AWKWARD}\n{AWKWARD}\nvolume\n"));
    for file in [far.path().join("seen"), sandbox.home().join("data/result"), sandbox.home().join("scratch/tmp/mine")] {
        assert_eq!(file.metadata().unwrap().uid(), user.id());
    }
    assert_eq!(column(&sandbox.tasks(app), "module"), ["boxed", "after"]);
    assert_eq!(sandbox.scalebox("global get from").ok(), "boxed\n");
    wait_until("the listed file to go", || !far.path().join("doomed").exists());
    assert_eq!(sandbox.read("a (b), c/in/data"), "volume");
}

fn in_busybox(engine: &str, test: impl FnOnce(&Sandbox, &Image)) {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    test(&sandbox, &Image::import(&sandbox, engine));
}

fn app(sandbox: &Sandbox, module: Value) {
    sandbox.app(&json!({"modules": {"boxed": module}}).to_string());
}

#[test]
fn a_shell_line_is_judged_alike_in_an_image_with_no_bash() {
    let line = r#"ls -A $WORK_DIR
        case=$1; touch $WORK_DIR/made-by-$1
        test $case != fails
        (sleep 0.5; echo late; test $case != child) &"#;
    for user in [User::Root, User::Ordinary] {
        in_busybox("docker", |sandbox, image| {
            let parameters = json!({"quarantine": "no", "grace_seconds": 600});
            app(sandbox, json!({"base_image": image.name, "run": line, "slots": ["h0"], "parameters": parameters}));
            user.scalebox(sandbox, "run --wait --timeout 60").stdin("fails\nchild\ngood\n").exits(1);
            assert_eq!(table(&sandbox.tasks(1), "cause code"), ["exit 1", "background 1", "exit 0"]);
            assert_eq!(sandbox.record(1)["message"], "line 3: `test $case != fails` exited with code 1");
            assert_eq!(sandbox.record(3)["stdout"], "late\n");
        });
    }
}

#[test]
fn a_container_is_activated_keeps_its_log_on_the_host_and_has_its_digest_recorded() {
    in_busybox("docker", |sandbox, image| {
        let log = sandbox.root().join("elsewhere/{}.log");
        app(sandbox, json!({"base_image": image.name, "run": "echo $TOOL", "activate": "export TOOL=bwa", "log": log}));
        sandbox.scalebox("run --wait --timeout 60 a").ok();
        assert_eq!(sandbox.read(sandbox.root().join("elsewhere/a.log")), "bwa\n");
        let id = sandbox.program("docker").arg("inspect").arg("--format={{.Id}}").arg(&image.name).ok();
        let digest = sandbox.record(1)["image_digest"].take();
        assert_eq!(digest, id.trim());
        assert_eq!(sandbox.scalebox("app report --json").json()["ran"][0]["image_digests"][0], digest);
    });
}

#[test]
fn a_container_stands_in_for_a_directory_that_its_host_lacks() {
    in_busybox("docker", |sandbox, image| {
        let module = json!({"base_image": image.name, "run": "echo result > $1.out"});
        sandbox.app(&json!({"parameters": {"initial_status": "PAUSED"}, "modules": {"boxed": module}}).to_string());
        let far = far_dir();
        sandbox.scalebox("run -f").arg(sandbox.path("app.yaml")).dir(far.path()).stdin("a\n").ok();
        drop(far);
        sandbox.scalebox("app resume 1").ok();
        assert_contains(&sandbox.scalebox("app wait --timeout 60 1").fails(1), "`a.out` went into a stand-in");
    });
}

#[test]
fn a_misnamed_script_is_an_error_unless_the_image_has_a_run_script() {
    let sandbox = Sandbox::new();
    let tree = busybox_tree(&sandbox);
    sandbox.write("code/setup.sh", "#!/bin/sh\n");
    sandbox.write("code/main.sh", "#!/bin/sh\necho did $1\n");
    let module = |image: &Image| json!({"base_image": image.name, "arguments": {"code_path": "code"}});
    let image = Image::import(&sandbox, "docker");
    app(&sandbox, module(&image));
    sandbox.scalebox("run a").ok();
    assert_contains(&sandbox.slot_error(1), "has main.sh but no run.sh");
    sandbox.scalebox("server stop").ok();
    drop(image);

    sandbox.write(tree.join("app/share/bin/run.sh"), "#!/bin/sh\nsh /app/bin/main.sh $1\n");
    let image = Image::import(&sandbox, "docker");
    app(&sandbox, module(&image));
    sandbox.scalebox("run --wait --timeout 60 b").ok();
    assert_eq!(sandbox.scalebox("app output 2").ok(), "did b\n");
}

#[test]
fn docker_keeps_the_contract_in_an_image_with_no_c_library() {
    for user in [User::Root, User::Ordinary] {
        in_busybox("docker", |sandbox, image| {
            check_contract(sandbox, user, json!({"base_image": image.name}));
            sandbox.scalebox("server stop").ok();
            assert_eq!(image.containers(), 0);
        });
    }
}

#[test]
fn the_detached_docker_command_keeps_the_contract_beside_another_c_library() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    add_bash(&sandbox);
    let image = Image::import(&sandbox, "docker");
    let command = "docker run -d --rm --network host --tmpfs=/work -e CARD=((@seq)) {{ENVS}} {{VOLUMES}} {{IMAGE}}";
    check_contract(&sandbox, User::Ordinary, json!({"base_image": image.name, "command": command}));
}

#[test]
fn a_debian_image_keeps_the_contract_and_runs_bash_modules() {
    let sandbox = Sandbox::new();
    let image = Image::import_tree(&sandbox, "docker", DEBIAN_TREE);
    let script = r#"#!/bin/bash
        source functions.sh
        parse_json "$2" headers
        test -e /etc/debian_version && echo "${headers[note]} $(scalebox::task_header "$2" note)""#;
    for user in [User::Root, User::Ordinary] {
        let sandbox = Sandbox::new();
        check_contract(&sandbox, user, json!({"base_image": image.name}));
        sandbox.write("code/run.sh", script);
        app(&sandbox, json!({"base_image": image.name, "arguments": {"code_path": "./code"}}));
        let app = user.scalebox(&sandbox, "run --wait --timeout 60 -H note=数据 a").app_id();
        assert_eq!(sandbox.scalebox(format!("task logs {}", sandbox.tasks(app)[0]["id"])).ok(), "数据 数据\n");
    }
}

#[test]
fn a_resident_script_serves_from_a_container_and_is_started_again_after_a_crash() {
    let script = r#"#!/bin/sh
        . functions.sh
        echo >> /work/starts
        while read -r line; do
            id=$(get_json_value "$line" id) body=$(get_json_value "$line" body)
            [ "$body" = crash ] && exit 7
            scalebox task add --task-id "$id" "$body-$(wc -l < /work/starts)"
            echo "{\"id\":$id,\"code\":0}" >&3
        done"#;
    in_busybox("docker", |sandbox, image| {
        sandbox.write("code/run.sh", script);
        for name in [&image.name, STOCK] {
            let arguments = json!({"code_path": "./code", "resident": "yes"});
            let boxed = json!({"base_image": name, "slots": ["h0"], "arguments": arguments, "sink_modules": ["after"]});
            sandbox.app(&json!({"modules": {"boxed": boxed, "after": {"run": "true"}}}).to_string());
            let app = User::Ordinary.scalebox(sandbox, "run --wait --timeout 60").stdin("a\nb\ncrash\nc\n");
            let tasks = table(&sandbox.tasks(app.exits(1).app_id()), "body code");
            assert_eq!(tasks, ["a 0", "b 0", "crash 7", "c 0", "a-1 0", "b-1 0", "c-2 0"]);
        }
    });
}

#[test]
fn cron_sends_each_line_of_its_file_to_its_module() {
    let sandbox = Sandbox::new();
    sandbox.write("cron.txt", "# two sinks\r\n@every 100ms,often\r\n@every 150ms,seldom\r\n");
    sandbox.app(
        "modules:
           cron: {base_image: hub.example/scalebox/cron, volumes: ['./cron.txt:/cron.txt:ro'], environments: [COUNT=2]}
           often: {run: 'true'}
           seldom: {run: 'true'}",
    );
    let app = User::Ordinary.scalebox(&sandbox, "run --wait --timeout 60").app_id();
    assert_eq!(column(&sandbox.tasks(app), "module"), ["cron", "often", "seldom"]);
}

#[test]
fn scalebox_and_send_message_need_no_shell_in_the_image() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/nothing", "");
    let image = Image::import(&sandbox, "docker");
    let modules = json!({
        "first": {"base_image": image.name, "run": ["send-message", "second", "{}"]},
        "second": {"base_image": image.name, "run": ["scalebox", "global", "set", "seen", "{}"]},
    });
    sandbox.app(&json!({"modules": modules}).to_string());
    User::Ordinary.scalebox(&sandbox, "run --wait --timeout 60").stdin("a  b\n").ok();
    assert_eq!(sandbox.scalebox("global get seen").ok(), "a  b\n");
}

#[test]
fn nothing_in_an_image_runs_as_root_for_an_ordinary_user() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    sandbox
        .shell("cp --parents -L /usr/bin/id $(ldd /usr/bin/id | grep -o '/[^ ]*') tree && chmod u+s tree/usr/bin/id")
        .ok();
    let image = Image::import(&sandbox, "docker");
    app(&sandbox, json!({"base_image": image.name, "run": "/usr/bin/id -u", "slots": ["h0"]}));
    User::Ordinary.scalebox(&sandbox, "run --wait --timeout 60").stdin("a\n").ok();
    assert_eq!(sandbox.scalebox("task logs 1").ok().trim(), User::Ordinary.id().to_string());
    let check =
        format!("docker inspect -f '{{{{.Config.Healthcheck.Test}}}}' $(docker ps -q -f ancestor={})", image.name);
    assert_eq!(sandbox.shell(&check).ok(), "[NONE]\n");
}

#[test]
fn a_sif_file_keeps_the_contract() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    sandbox.shell("apptainer build box.sif tree").ok();
    check_contract(&sandbox, User::Ordinary, json!({"base_image": "box.sif"}));
}

#[test]
fn a_slot_that_is_stopped_while_apptainer_unpacks_leaves_nothing() {
    let sandbox = Sandbox::new();
    let unpack = format!(
        r#"[[ $* = *goagent ]] || exit 0
        mkdir "$APPTAINER_TMPDIR/rootfs"; setsid sleep 600 & echo $! > {}; wait"#,
        sandbox.path("helper").display()
    );
    let engine = sandbox.script("shim/apptainer", &unpack);
    let command = format!("{} exec {{{{ENVS}}}} {{{{VOLUMES}}}} {{{{IMAGE}}}}", engine.display());
    app(&sandbox, json!({"base_image": "box.sif", "command": command}));
    sandbox.shell("mkdir tmp && echo a | APPTAINER_TMPDIR=$PWD/tmp scalebox run").ok();
    let helper = sandbox.wait_for_file("helper").parse().unwrap();
    sandbox.scalebox("server stop").ok();
    wait_until("the helper to end", || !is_alive(helper));
    assert_eq!(sandbox.shell("ls tmp").ok(), "");
}

#[test]
fn every_engine_pulls_from_a_registry() {
    in_busybox("docker", |sandbox, image| {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let storage = json!({"filesystem": {"rootdirectory": sandbox.path("registry")}});
        let settings = json!({"version": "0.1", "storage": storage, "http": {"addr": address}});
        let _registry = sandbox
            .program("docker-registry")
            .arg("serve")
            .arg(sandbox.write("registry.yml", settings.to_string()))
            .spawn();
        wait_until("the registry to listen", || std::net::TcpStream::connect(address).is_ok());
        let name = format!("{address}/box:1");
        sandbox.shell(&format!("docker tag {} {name} && docker push {name} && docker rmi {name}", image.name)).ok();
        // For Podman, the test's registry stands in for Docker Hub too.
        let registry =
            |prefix: &str| format!("[[registry]]\nprefix = '{prefix}'\nlocation = '{address}'\ninsecure = true\n");
        let trust = sandbox.write("registries.conf", registry(&address.to_string()) + &registry("docker.io"));
        let (short, docker) =
            (format!("scalebox-test-{}/box:1", address.port()), "docker run {{ENVS}} {{VOLUMES}} {{IMAGE}}");
        sandbox
            .shell(&format!("n={address}/{short}; docker tag {} $n && docker push $n && docker rmi $n", image.name))
            .ok();
        for (user, name, command) in [
            (User::Root, &name, None),
            (User::Root, &format!("docker://{name}"), Some(docker)),
            (User::Root, &short, Some(PODMAN)),
            (User::Root, &name, Some(PODMAN)),
            (User::Ordinary, &format!("docker://{name}"), None),
        ] {
            app(sandbox, json!({"base_image": name, "command": command, "run": "test $FROM_IMAGE = yes"}));
            let run = user.scalebox(sandbox, "run --wait --timeout 60").env("CONTAINERS_REGISTRIES_CONF", &trust);
            let run = run.env("APPTAINER_NO_HTTPS", "1");
            run.env("APPTAINER_PULLDIR", sandbox.dir()).stdin("a\n").ok();
            sandbox.scalebox("server stop").ok();
        }
        sandbox.shell(&format!("docker rmi {name} && podman rmi {name} docker.io/{short}")).ok();
    });
}

#[test]
fn podman_keeps_the_contract() {
    in_busybox("podman", |sandbox, image| {
        check_contract(sandbox, User::Root, json!({"base_image": image.name, "command": PODMAN}));
        sandbox.scalebox("server stop").ok();
        assert_eq!(image.containers(), 0);
    });
}

#[test]
fn default_runtime_picks_the_engine() {
    in_busybox("podman", |sandbox, image| {
        sandbox.agent_pid("h0");
        sandbox.scalebox("host set h0 default_runtime=podman").ok();
        check_contract(sandbox, User::Root, json!({"base_image": image.name}));
    });
}

#[test]
fn apptainer_keeps_the_contract() {
    for command in [None, Some("singularity exec --env CARD=((@seq)) {{ENVS}} {{VOLUMES}} {{IMAGE}} goagent")] {
        let sandbox = Sandbox::new();
        check_contract(&sandbox, User::Ordinary, json!({"base_image": busybox_tree(&sandbox), "command": command}));
    }
}

#[test]
fn the_stock_image_keeps_the_contract_and_leaves_the_host_alone() {
    for user in [User::Root, User::Ordinary] {
        check_contract(&Sandbox::new(), user, json!({"base_image": STOCK}));
        assert!(!std::path::Path::new("/cluster_data_root").exists());
    }
}

#[test]
fn a_kernel_that_forbids_namespaces_is_named_with_the_way_out() {
    let sandbox = Sandbox::new();
    app(&sandbox, json!({"base_image": STOCK, "run": "true"}));
    // These limits belong to the new user namespace alone.
    let inside = "echo 0 | tee /proc/sys/user/max_{user,mnt}_namespaces && echo a | scalebox run";
    let app = sandbox.program("unshare").arg("--map-root-user").arg("bash").arg("-c").arg(inside).app_id();
    assert_contains(&sandbox.slot_error(app), "remove base_image");
}

#[test]
fn slots_get_the_agents_own_binary_after_an_upgrade() {
    in_busybox("docker", |sandbox, image| {
        sandbox.shell(&format!("cp {BINARY} old && ./old status")).ok();
        sandbox.agent_pid("h0");
        sandbox.shell("rm old && echo junk > old").ok();
        for name in [STOCK, &image.name] {
            app(sandbox, json!({"base_image": name, "run": "scalebox global set image $1"}));
            sandbox.scalebox("run --wait").stdin(name).ok();
            assert_eq!(sandbox.scalebox("global get image").ok().trim(), name);
        }
    });
}

#[test]
fn one_container_serves_a_slot_with_the_variables_of_image_and_command() {
    in_busybox("docker", |sandbox, image| {
        let command = "docker run -e CARD=((@seq+7)) {{ENVS}} {{VOLUMES}} {{IMAGE}}";
        let run = format!("echo $(hostname) $CARD $FROM_IMAGE >> {}", sandbox.path("log").display());
        app(sandbox, json!({"base_image": image.name, "command": command, "run": run, "slots": ["h0"]}));
        sandbox.scalebox("run --wait").stdin("a\nb\nc\n").ok();
        let log = sandbox.read("log");
        assert_eq!(log, format!("{} 7 yes\n", log.split(' ').next().unwrap()).repeat(3));
    });
}

#[test]
fn an_images_own_scripts_and_functions_are_used() {
    let sandbox = Sandbox::new();
    let tree = busybox_tree(&sandbox);
    sandbox.write("tree/usr/local/bin/functions.sh", "own() { echo own; }");
    let script = "#!/bin/sh\n. /usr/local/bin/functions.sh && own && unset -f own && . functions.sh && own";
    sandbox.write("tree/app/share/bin/run.sh", script);
    let image = Image::import(&sandbox, "docker");
    for name in [image.name.as_str(), tree.to_str().unwrap()] {
        app(&sandbox, json!({"base_image": name}));
        let app = User::Ordinary.scalebox(&sandbox, "run --wait --timeout 60").stdin("a\n").app_id();
        assert_eq!(sandbox.scalebox(format!("task logs {}", sandbox.tasks(app)[0]["id"])).ok(), "own\nown\n");
    }
}

#[test]
fn no_container_outlives_a_killed_agent() {
    in_busybox("docker", |sandbox, image| {
        let mut server = sandbox.start_server("");
        let run = format!("echo > {}; sleep 600", sandbox.path("started").display());
        app(sandbox, json!({"base_image": image.name, "run": run, "slots": ["h0"]}));
        sandbox.scalebox("run").stdin("a\n").ok();
        sandbox.wait_for_file("started");
        let agent = sandbox.agent_pid("h0");
        assert_eq!(image.containers(), 1);
        // With no server, no new agent comes to clear up.
        server.kill();
        kill(agent);
        wait_until("the container to go", || image.containers() == 0);
    });
}

#[test]
fn a_timeout_ends_the_tree_inside_a_container() {
    in_busybox("docker", |sandbox, image| {
        let run = r#"if [ $1 = hang ]; then setsid sleep 600 & sleep 600; else ! ps | grep '[0-9] sleep'; fi"#;
        app(
            sandbox,
            json!({"base_image": image.name, "run": run, "slots": ["h0"], "arguments": {"task_max_seconds": 2}}),
        );
        let app = sandbox.scalebox("run --wait").stdin("hang\nlook\n").exits(1).app_id();
        assert_eq!(column(&sandbox.tasks(app), "cause"), ["timeout", "exit"]);
        assert_eq!(sandbox.tasks(app)[1]["code"], 0);
    });
}

/// Puts a `docker` before the real one that logs pulls and answers them with `pull`. No registry is asked.
fn docker_with_pull(sandbox: &Sandbox, pull: &str) -> Call {
    let (real, log) = (sandbox.shell("command -v docker").ok(), sandbox.path("pulls"));
    let script =
        format!("docker={real}if [ $1 != pull ]; then exec $docker \"$@\"; fi\necho >> {}\n{pull}", log.display());
    let dir = sandbox.script("shim/docker", &script).parent().unwrap().to_owned();
    sandbox.scalebox("run").env("PATH", format!("{}:{}", dir.display(), std::env::var("PATH").unwrap()))
}

#[test]
fn twenty_slots_make_one_pull() {
    in_busybox("docker", |sandbox, image| {
        let wanted = format!("{}-pulled", image.name);
        app(sandbox, json!({"base_image": wanted, "slots": ["h0:20"], "arguments": {"always_running": "yes"}}));
        docker_with_pull(sandbox, &format!("$docker tag {} {wanted}", image.name)).ok();
        wait_until("all slots to be on", || {
            column(&sandbox.scalebox("slot list --json").rows(), "status") == ["ON"; 20]
        });
        sandbox.scalebox("server stop").ok();
        sandbox.shell(&format!("docker rmi {wanted}")).ok();
        assert_eq!((sandbox.read("pulls").as_str(), image.containers()), ("\n", 0));
    });
}

#[test]
fn a_slot_that_cannot_start_has_the_engines_words_and_fails_no_task() {
    in_busybox("docker", |sandbox, image| {
        let with = |option: &str| format!("docker run {option} {{{{ENVS}}}} {{{{VOLUMES}}}} {{{{IMAGE}}}}");
        for (module, words) in [
            (json!({"base_image": "localhost/absent:1", "slots": ["h0:3"]}), "manifest unknown"),
            (json!({"base_image": image.name, "command": with("--no-such-flag")}), "unknown flag: --no-such-flag"),
            (json!({"base_image": image.name, "command": with("--device /dev/absent")}), "/dev/absent"),
            (json!({"base_image": sandbox.path("absent.sif")}), "absent.sif"),
        ] {
            app(sandbox, module);
            let app = docker_with_pull(sandbox, "echo manifest unknown >&2; exit 1").stdin("a\n").app_id();
            assert_contains(&sandbox.slot_error(app), words);
            assert_eq!(sandbox.tasks(app)[0]["status"], "ready");
        }
        assert_eq!((sandbox.read("pulls").as_str(), image.containers()), ("\n", 0));
    });
}

#[test]
fn slot_options_change_the_mounts_and_keep_the_container() {
    in_busybox("docker", |sandbox, image| {
        let options = "tmpfs_workdir,reserved_on_exit,disable_local_mapping,disable_data_mapping";
        let run = "grep ' /work tmpfs' /proc/mounts && test ! -e /local_data_root -a ! -e /cluster_data_root";
        let (command, arguments) = ("docker run --rm {{ENVS}} {{VOLUMES}} {{IMAGE}}", json!({"slot_options": options}));
        app(
            sandbox,
            json!({"base_image": image.name, "command": command, "run": run, "slots": ["h0"], "arguments": arguments}),
        );
        sandbox.scalebox("run --wait").stdin("a\n").ok();
        sandbox.scalebox("server stop").ok();
        assert_eq!(image.containers(), 1);
    });
}

#[test]
fn a_gate_on_a_path_inside_watches_the_hosts_directory() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("out/big", vec![0; 2 << 20]);
    let arguments = json!({"dir_quota_gb": "/output~0.001"});
    app(&sandbox, json!({"base_image": STOCK, "run": "true", "volumes": ["./out:/output"], "arguments": arguments}));
    let app = sandbox.scalebox("run").stdin("a\n").app_id();
    wait_until("the gate to close", || {
        sandbox.scalebox("explain").ok().contains(sandbox.path("out").to_str().unwrap())
    });
    std::fs::remove_file(file).unwrap();
    sandbox.wait_for_tasks(app, "succeeded", 1);
}

#[test]
fn a_host_that_lacks_the_code_gets_one_copy_for_all_its_slots() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    sandbox
        .script("private/code/setup.sh", r#"echo "$(dirname "$0") $(cat "$(dirname "$0")/lib/data")" > slot$SLOT_SEQ"#);
    sandbox.write("private/code/lib/data", "shipped");
    let token = sandbox.scalebox("server join-token").ok();
    let hiding = "exec unshare --mount sh -c 'mount -t tmpfs none private && exec scalebox agent --name n1'";
    let mut agent =
        sandbox.shell(hiding).env("SCALEBOX_HOME", sandbox.agent_home("n1")).env("SCALEBOX_JOIN", token).spawn();
    app(&sandbox, json!({"slots": ["n1:3"], "arguments": {"code_path": "./private/code", "always_running": "yes"}}));
    sandbox.scalebox("run").ok();
    let seen = ["slot0", "slot1", "slot2"].map(|file| sandbox.wait_for_file(file));
    assert!(
        seen[0].starts_with(sandbox.agent_home("n1").to_str().unwrap()) && seen[0].ends_with(" shipped"),
        "{seen:?}"
    );
    assert!(seen.iter().all(|line| *line == seen[0]), "{seen:?}");
    agent.signal(Signal::TERM);
    agent.wait();
    assert_eq!(sandbox.agent_home("n1").join("agent/code").read_dir().unwrap().count(), 0);
}

#[test]
fn parallel_runs_in_an_image_and_nests_there() {
    in_busybox("docker", |sandbox, image| {
        sandbox.write("a b.txt", "one\n");
        let parallel = |job: &str| {
            let call = sandbox.scalebox(format!("parallel -k -I @ --image {}", image.name));
            call.arg(job).arg(":::").arg("a b.txt").ok()
        };
        assert_eq!(parallel("test ! -e /etc/debian_version && tr o O < @ | tee out"), "One\n");
        assert_eq!(sandbox.read("out"), "One\n");
        let nested =
            "export X=two; scalebox parallel -k 'test ! -e /etc/debian_version && echo $X $(cat {})' ::: @ out";
        assert_eq!(parallel(nested), "two one\ntwo One\n");
    });
}
