//! What the original Scalebox's later apps expect of containers and of copies over SSH.

use crate::machine::*;
use crate::ssh::Lab;
use crate::support::*;
use serde_json::json;

#[test]
fn a_module_with_no_image_in_the_originals_form_has_a_containers_paths() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", "echo $0 $WORK_DIR $(cat /cal/table)");
    sandbox.write("data/cal/table", "found");
    sandbox.app(
        "cluster: local
clusters: {local: {parameters: {base_data_dir: data}}}
modules: {work: {arguments: {code_path: '${PWD}/code'}, volumes: ['cal:/cal:ro']}}",
    );
    assert_contains(&sandbox.scalebox("validate").exits(0).stderr, "gets the stock image");
    sandbox.scalebox("run --wait").stdin("a").ok();
    assert_eq!(sandbox.record(1)["stdout"], "/app/bin/run.sh /work found\n");
}

#[test]
fn an_image_gets_the_names_of_env_files_beneath_the_platforms_and_the_modules() {
    let sandbox = Sandbox::new();
    busybox_tree(&sandbox);
    let image = Image::import(&sandbox, "docker");
    sandbox.write("scalebox.env", "A=file\nB=file\nC=file\nD=file\nFROM_IMAGE=file\nMODULE_NAME=file\nTASK_ID=file\n");
    sandbox.write("more.env", "E=named\n");
    sandbox.write(sandbox.user_home().join(".scalebox/environments"), "SECRET=site\n");
    let module = json!({
        "base_image": image.name,
        "command": "docker run -e D=command {{ENVS}} {{VOLUMES}} {{IMAGE}} /usr/local/bin/entrypoint.sh",
        "run": "echo $A $B $C $D $E $FROM_IMAGE $MODULE_NAME $TASK_ID ${SECRET-no} ${OTHER-no}",
        "environments": ["C=module"],
    });
    sandbox.app(&json!({"modules": {"boxed": module}}).to_string());
    sandbox.scalebox("run --wait --timeout 60 -e more.env").env("B", "shell").env("OTHER", "shell").stdin("a").ok();
    assert_eq!(sandbox.record(1)["stdout"], "file shell module command named file boxed 1 no no\n");
}

#[test]
fn disable_tmp_mapping_gives_every_runtime_temporary_directories_of_its_own() {
    let sandbox = Sandbox::new();
    let tree = busybox_tree(&sandbox);
    let image = Image::import(&sandbox, "docker");
    let hosts = ["/tmp", "/dev/shm"].map(|dir| tempfile::NamedTempFile::new_in(dir).unwrap());
    let script =
        r#"for file in $1; do test ! -e $file && echo mine > $file || exit; done; touch $LOCAL_TMPDIR/$MODULE_NAME"#;
    sandbox.write("code/run.sh", format!("#!/bin/sh\n{script}\n"));
    for (name, image) in [("docker", &*image.name), ("stock", "scalebox/agent"), ("apptainer", tree.to_str().unwrap())]
    {
        let arguments = json!({"code_path": "code", "slot_options": "disable_tmp_mapping"});
        sandbox.app(&json!({"modules": {name: {"base_image": image, "arguments": arguments}}}).to_string());
        let files = format!("{} {}", hosts[0].path().display(), hosts[1].path().display());
        User::Ordinary.scalebox(&sandbox, "run --wait --timeout 60").stdin(files).ok();
        assert!(sandbox.home().join("scratch/tmp").join(name).exists(), "{name}");
        assert_eq!(hosts.each_ref().map(|file| sandbox.read(file.path())), ["", ""], "{name}");
    }
}

/// With a host and a jump host. Every name means the lab's sshd, but ssh refuses to jump to the name of its goal.
fn lab_with_gate() -> (Lab, String, String) {
    let lab = Lab::new();
    let (fleet, port) = (&lab.fleet, lab.port);
    // The jump's own ssh gets no options but this file.
    fleet.write("ssh_config", fleet.read("ssh_config").split("RequestTTY").next().unwrap());
    (lab, format!("root@127.0.0.1:{port}"), format!("root@gate:{port}"))
}

#[test]
fn the_ssh_of_a_jump_is_no_background_work_but_one_that_cannot_log_in_is() {
    let (lab, host, gate) = lab_with_gate();
    let script = r#"source functions.sh; far=$(url::ssh_cmd "$2" source_url source_jump)
        case $1 in
        plain) $far true && $far true ;;
        awaited) $far true & wait $! ;;
        kept) ${far/ssh/ssh -S socket -o ControlMaster=yes -o ControlPersist=600} true ;;
        refused) echo data > >(${far/ssh/ssh -o PubkeyAuthentication=no} cat) ;;
        esac"#;
    lab.fleet.script("code/run.sh", script);
    let variables = [format!("SOURCE_URL={host}/d"), format!("SOURCE_JUMP={gate}")];
    let settings = json!({"code_path": "code", "grace_seconds": 60, "quarantine": "no"});
    lab.fleet.app(&json!({"modules": {"m": {"arguments": settings, "environments": variables}}}).to_string());
    let run = lab.fleet.shell("PATH=$PWD/bin:$PATH scalebox run --wait").stdin("plain\nawaited\nkept\nrefused\n");
    let said = run.fails(1);
    assert_eq!(lab.fleet.table(1, "cause code"), ["exit 0", "exit 0", "exit 0", "background 255"], "{said}");
}

#[test]
fn a_move_between_two_hosts_goes_through_a_real_jump_host() {
    let (lab, host, gate) = lab_with_gate();
    let fleet = &lab.fleet;
    fleet.write("in/d/f", "data");
    let variables = [
        format!("SOURCE_URL={host}:${{PWD}}/in"),
        format!("TARGET_URL={host}${{PWD}}/out"),
        format!("TARGET_JUMP={gate}"),
        "KEEP_SOURCE_FILE=no".into(),
        "ZSTD_CLEVEL=3".into(),
        "BWLIMIT=10m".into(),
    ];
    fleet.app(
        &json!({"modules": {"copy": {"base_image": "scalebox/file-copy", "environments": variables}}}).to_string(),
    );
    fleet.shell("PATH=$PWD/bin:$PATH scalebox run --wait --timeout 60").stdin("d").ok();
    assert_eq!((fleet.read("out/d/f"), fleet.path("in/d/f").exists()), ("data".into(), false));
    assert_contains(&fleet.read("logins"), &format!("-J {gate}"));
}
