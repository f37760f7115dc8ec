//! The variables that a task inherits from its submitter, its host and the platform.

use crate::support::*;
use scalebox_model::{OPTIONAL_DIRECTORIES, platform_variables};
use serde_json::json;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

fn one_module(sandbox: &Sandbox, module: serde_json::Value) {
    sandbox.app(&json!({"modules": {"m": module}}).to_string());
}

#[test]
fn every_exported_variable_arrives_whole_even_after_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("status").env("OF_FIRST_COMMAND", "1").env("TZ", "Asia/Tokyo").ok();
    sandbox.write("scalebox.env", "DEFINED=${PLAIN}/file\nBLANK=\nPLAIN=weaker\n");
    sandbox.script(
        "show",
        r#"printf '%s|' "${EMPTY-unset}" "$LATIN" "$(greet)" "$DEFINED" "${BLANK-unset}" "$PLAIN" "${OF_FIRST_COMMAND-}${TZ-}""#,
    );
    one_module(&sandbox, json!({"run": "./show"}));
    let expected = b"|caf\xe9|hello|shell/file||shell||";
    for run in ["run --wait -- ./show", "run --wait"] {
        let call = sandbox.shell(&format!("greet() {{ echo hello; }}; export -f greet; scalebox {run}"));
        let call = call.env("EMPTY", "").env("PLAIN", "shell").env("LATIN", OsStr::from_bytes(b"caf\xe9"));
        let app = call.stdin("a\n").app_id();
        sandbox.scalebox("server stop").ok();
        sandbox.scalebox(format!("task add --app-id {app} b")).env("OF_FIRST_COMMAND", "2").ok();
        sandbox.scalebox(format!("app wait {app}")).ok();
        assert_eq!(sandbox.scalebox(format!("app output {app}")).exits(0).stdout_bytes, expected.repeat(2), "{run}");
    }
}

#[test]
fn an_app_runs_in_a_directory_whose_name_is_not_text() {
    let sandbox = Sandbox::new();
    let name = std::path::Path::new(OsStr::from_bytes(b"caf\xe9"));
    let dir = sandbox.path(name);
    sandbox.write(name.join("app.yaml"), "modules: {m: {run: 'echo $1 >> made'}}");
    sandbox.scalebox("run --wait -- touch").dir(&dir).stdin("touched\n").ok();
    sandbox.scalebox("run --wait").dir(&dir).stdin("a\n").ok();
    assert!(dir.join("touched").exists());
    assert_eq!(sandbox.read(name.join("made")), "a\n");
    sandbox.write(name.join("app.yaml"), "modules: {m: {run: 'true', base_image: box, volumes: ['./in:/in']}}");
    assert_contains(&sandbox.scalebox("validate").dir(&dir).fails(1), "not UTF-8");
}

#[test]
fn an_update_gives_tasks_the_env_files_new_values() {
    let sandbox = Sandbox::new();
    sandbox.write("scalebox.env", "LEVEL=1\n");
    one_module(&sandbox, json!({"run": "echo $LEVEL $OWN"}));
    let app = sandbox.scalebox("run --wait a").env("OWN", "first").app_id();
    sandbox.write("scalebox.env", "LEVEL=2\n");
    sandbox.scalebox(format!("app update {app}")).env("OWN", "second").ok();
    sandbox.shell(&format!("scalebox task add --app-id {app} b && scalebox app wait {app}")).ok();
    assert_eq!(sandbox.scalebox("app output -k").ok(), "1 first\n2 first\n");
}

#[test]
fn a_launch_command_gets_the_submitters_variables_and_may_change_them() {
    let sandbox = Sandbox::new();
    sandbox.script("wrap", r#"LIBS=/more:$LIBS exec "$@""#);
    let command = format!("{} goagent", sandbox.path("wrap").display());
    one_module(&sandbox, json!({"command": command, "run": ["printenv", "LIBS", "KEPT", "PWD"]}));
    sandbox.scalebox("run --wait a").env("LIBS", "/own").env("KEPT", "yes").ok();
    assert_eq!(sandbox.scalebox("app output").ok(), format!("/more:/own\nyes\n{}\n", sandbox.dir().display()));
}

#[test]
fn the_platforms_variables_are_set_even_where_they_are_empty() {
    let sandbox = Sandbox::new();
    let uses: Vec<_> = platform_variables().filter(|name| !OPTIONAL_DIRECTORIES.contains(name)).collect();
    for script in ["setup.sh", "run.sh"] {
        sandbox.script(format!("code/{script}"), &format!("printenv {}", uses.join(" ")));
    }
    let tasks = sandbox.run_app("modules: {m: {arguments: {code_path: ./code}}}", "a", 0);
    assert_eq!(table(&tasks, "status"), ["succeeded"]);
}

#[test]
fn a_directory_that_a_task_lacks_is_unset_so_that_a_path_in_it_fails() {
    for name in OPTIONAL_DIRECTORIES {
        let sandbox = Sandbox::new();
        sandbox.script("save", &format!("set -u; echo \"${name}/state\""));
        let tasks = sandbox.run_app("modules: {m: {run: ./save, slots: [h0]}}", "a", 1);
        assert_eq!(table(&tasks, "status"), ["failed"]);
        assert_contains(&sandbox.scalebox("task logs 1").ok(), name);
    }
}

#[test]
fn under_a_command_the_users_names_win_and_in_an_app_file_the_platforms() {
    let sandbox = Sandbox::new();
    let names: Vec<_> = platform_variables().collect();
    let with_all = |call: Call| names.iter().fold(call, |call, name| call.env(name, "0987"));
    let run = sandbox.scalebox(format!("run --wait -- sh -c 'printenv {}'", names.join(" ")));
    let ended = with_all(run).stdin("a\n").exits(0);
    assert_eq!(ended.stdout, "0987\n".repeat(names.len()));
    assert!(!ended.stderr.contains("warning"), "{ended:?}");
    one_module(&sandbox, json!({"run": "env"}));
    let app = with_all(sandbox.scalebox("run --wait a")).app_id();
    assert!(!sandbox.scalebox(format!("app output {app}")).ok().contains("0987"));
}

#[test]
fn calls_from_a_task_reach_its_own_app_whatever_ids_the_user_has_exported() {
    let sandbox = Sandbox::new();
    let other = sandbox.scalebox("run --wait -- true").stdin("x\n").app_id();
    sandbox.script(
        "work",
        r#"set -e
        scalebox variable set "seen-$1" "$APP_ID $TASK_ID $(scalebox task show --json | grep -o '"body":"[a-z]*"')"
        [[ $1 = first ]] || exit 0
        scalebox task add --sink-module main second
        echo main,third > "$SCALEBOX_WORK_DIR/sink-tasks.txt"
        ! APP_ID=77 scalebox variable set elsewhere 1"#,
    );
    let run = sandbox.scalebox("run --wait -- ./work").env("WORK_DIR", sandbox.dir()).env("SINK_MODULE", "theirs");
    let app =
        ["APP_ID", "MODULE_ID", "TASK_ID"].iter().fold(run, |run, name| run.env(name, "1")).stdin("first\n").app_id();
    assert_eq!(column(&sandbox.tasks(app), "body"), ["first", "second", "third"]);
    assert_eq!(sandbox.scalebox(format!("variable get seen-second --app-id {app}")).ok(), "1 1 \"body\":\"second\"\n");
    assert_eq!(sandbox.tasks(other).len(), 1);
}

#[test]
fn a_run_inside_a_task_keeps_the_users_values_and_not_the_outer_platforms() {
    let sandbox = Sandbox::new();
    sandbox.script("inner", r#"echo "$APP_ID $TASK_ID $CLUSTER $HOST_NAME ${WORK_DIR#"$SCALEBOX_HOME"}""#);
    sandbox
        .script("outer", "echo b | SCALEBOX_SLOT_SOCKET= HOST_NAME=changed scalebox run --wait --slots 1 -- ./inner");
    let output = sandbox.scalebox("run --wait --slots 1 -- ./outer").env("CLUSTER", "mine").stdin("a\n").ok();
    assert_eq!(output, "2 2 mine changed /agent/slots/2/work\n");
}

#[test]
fn another_host_gives_its_own_temporary_directory_job_and_devices() {
    let mut fleet = Fleet::new(&[]);
    let agents = [("TMPDIR", "n1-tmp"), ("SLURM_JOB_ID", "7"), ("HOSTNAME", "node1"), ("OF_AGENT", "1")];
    let with = |call: Call, variables: &[(&str, &str)], dir: &std::path::Path| {
        variables.iter().fold(call, |call, &(name, value)| match name {
            "TMPDIR" => call.env(name, dir.join(value)),
            _ => call.env(name, value),
        })
    };
    let agent = with(fleet.agent("n1", ""), &agents, &fleet.dir()).spawn();
    fleet.agents.insert("n1".into(), agent);
    fleet.agent_pid("n1");
    let run = r#"test -d "$TMPDIR"; echo "$HOST_NAME ${TMPDIR##*/} $HOSTNAME $SLURM_JOB_ID ${SLURM_NTASKS--}" \
        "${XDG_RUNTIME_DIR--} ${CUDA_VISIBLE_DEVICES--} $OWN ${OF_AGENT--}""#;
    let module = |host| json!({"run": run, "slots": [host]});
    fleet.app(&json!({"modules": {"near": module("h0"), "far": module("n1")}}).to_string());
    let submitters = [
        ("TMPDIR", "gone"),
        ("SLURM_JOB_ID", "3"),
        ("SLURM_NTASKS", "4"),
        ("HOSTNAME", "login"),
        ("XDG_RUNTIME_DIR", "/run/own"),
        ("CUDA_VISIBLE_DEVICES", "5"),
        ("OWN", "yes"),
    ];
    let app = with(fleet.scalebox("run --wait"), &submitters, &fleet.dir()).stdin("near,a\nfar,a\n").app_id();
    assert_eq!(fleet.on(app, "app output -k"), "h0 gone login 3 4 /run/own 5 yes -\nn1 n1-tmp node1 7 - - - yes -");
}

#[test]
fn a_temporary_directory_that_cannot_be_made_gives_way_to_tmp() {
    let sandbox = Sandbox::new();
    let run = sandbox.scalebox("run --wait -- printenv").env("TMPDIR", sandbox.write("file", "").join("tmp"));
    assert_eq!(run.stdin("TMPDIR\n").ok(), "/tmp\n");
}
