//! App files, their variables and their settings, from the file to the script.

use crate::support::*;

#[test]
fn a_refused_app_lists_every_error_and_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.app(
        "
        name: ${NOT_SET}
        modules:
          a:
            enviroments: [A=1]
            arguments: {code_path: ./missing}
            parameters: {retry_rules: \"['x']\"}
        clusters: {lab: {label: x}}
        ",
    );
    for command in ["validate", "run"] {
        let ended = sandbox.scalebox(command).stdin("a\n").exits(1);
        for part in ["app.yaml:1", "NOT_SET", "app.yaml:4", "`environments`", "app.yaml:5", "app.yaml:6"] {
            assert_contains(&format!("{}{}", ended.stdout, ended.stderr), part);
        }
    }
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
    assert_eq!(column(&sandbox.scalebox("cluster list --json").rows(), "name"), ["local"]);
}

#[test]
fn warnings_do_not_stop_an_app_or_touch_its_output() {
    let sandbox = Sandbox::new();
    sandbox.app("{vcluster: x, modules: {a: {run: 'true', parameters: {own_setting: 1, heartbeat_seconds: 5}}}}");
    sandbox.scalebox("validate").ok();
    let ended = sandbox.scalebox("run").exits(0);
    assert_eq!((ended.stdout.as_str(), ended.stderr.matches("warning").count()), ("{\"app_id\":1}\n", 2));
}

#[test]
fn scalars_reach_the_script_as_typed() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        modules:
          a:
            run: echo "$1 $A $B $C $D ${E-unset} $F" >out
            parameters: {start_task: 007}
            environments:
              A: 1.10
              B: 1e3
              C: 20260411
              D: no
              E:
              F: two
                lines
        "#;
    sandbox.run_app(yaml, "", 0);
    assert_eq!(sandbox.read("out"), "007 1.10 1e3 20260411 no unset two lines\n");
}

#[test]
fn variables_come_from_the_strongest_source() {
    let sandbox = Sandbox::new();
    sandbox.write(sandbox.user_home().join(".scalebox/environments"), "A=user\nB=user\n");
    sandbox.write("app/scalebox.env", "B=beside\nC=beside\nONLY_IN_FILE=1\nLOCAL_SHMDIR=${PWD}/shm\n");
    sandbox.write("p.env", "C=base\nD=base\n");
    sandbox.write("p_q.env", "D='${C}+'\nE=file\n");
    sandbox.write(
        "app/app.yaml",
        r#"modules: {a: {environments: ["V=${A} ${B} ${C} ${D} <${E}> ${F:-default} $$"],
           run: 'echo "$V|${ONLY_IN_FILE-}|$LOCAL_SHMDIR" >out'}}"#,
    );
    sandbox.scalebox("run --wait app -e p_q.env x").env("E", "").ok();
    assert_eq!(
        sandbox.read("out"),
        format!("user beside base base+ <> default $|1|{}\n", sandbox.path("app/shm").display())
    );
}

#[test]
fn cluster_data_dir_is_the_data_root_that_tasks_get() {
    let sandbox = Sandbox::new();
    let yaml = r#"modules: {a: {environments: ["DIR=${CLUSTER_DATA_DIR}"], run: 'test "$DIR" = "$CLUSTER_DATA_ROOT" && echo "$DIR" >out'}}"#;
    sandbox.run_app(yaml, "x", 0);
    sandbox.write("cluster.yaml", "clusters: {local: {parameters: {base_data_dir: ./shared}}}");
    sandbox.scalebox("cluster create cluster.yaml").ok();
    sandbox.run_app(yaml, "x", 0);
    assert_eq!(sandbox.read("out").trim(), sandbox.path("shared").to_str().unwrap());
}

#[test]
fn paths_start_at_the_app_file_and_tasks_where_run_was_typed() {
    let sandbox = Sandbox::new();
    sandbox.script("app/code/run.sh", r#"cat "$1" >>out"#);
    sandbox.write("app/list", "./one\r\n");
    sandbox.write("one", "content\n");
    sandbox.write("app/other.yml", "modules: {a: {arguments: {code_path: code, start_task: 'FILE:list'}}}");
    sandbox.scalebox("run --wait app/other.yml").ok();
    assert_eq!(sandbox.read("out"), "content\n");
}

#[test]
fn initial_apps_and_tasks_wait_for_resume() {
    let sandbox = Sandbox::new();
    for (app_setting, module_setting, code) in [
        ("initial_status: INITIAL", "", -1),
        ("initial_status: paused", "", -1),
        ("", "initial_task_status: INITIAL", -9),
    ] {
        sandbox
            .app(&format!("{{parameters: {{{app_setting}}}, modules: {{a: {{parameters: {{{module_setting}}}}}}}}}"));
        let app = sandbox.scalebox("run x").app_id();
        assert_eq!(sandbox.tasks(app)[0]["code"], code);
        sandbox.scalebox(format!("app resume --app-id {app}")).ok();
        sandbox.wait_for_tasks(app, "succeeded", 1);
    }
}

#[test]
fn output_is_capped_at_the_chosen_end() {
    let sandbox = Sandbox::new();
    for (mode, kept, cut) in [("TAIL", "first", "last"), ("HEAD", "last", "first")] {
        let yaml = format!(
            "modules: {{a: {{run: 'echo first; seq 9999; echo last', arguments: {{output_text_size: 200, text_trunc_mode: {mode}}}}}}}"
        );
        let logs = sandbox.scalebox(format!("task logs {}", sandbox.run_app(&yaml, "x", 0)[0]["id"])).exits(1).stdout;
        assert!(logs.contains(kept) && !logs.contains(cut) && logs.len() < 400, "{logs}");
    }
}

#[test]
fn a_command_gets_all_variables_and_the_names_of_env_files() {
    let sandbox = Sandbox::new();
    sandbox.write("extra.env", "FROM_FILE=${OWN}!\n");
    let call = sandbox.scalebox("run --wait -e extra.env -- printenv").env("OWN", "mine");
    assert_eq!(call.stdin("FROM_FILE\n").ok(), "mine!\n");
}

#[test]
fn a_schedule_starts_by_itself_and_only_once() {
    let sandbox = Sandbox::new();
    let yaml = "modules: {tick: {base_image: builtin:cron, environments: ['SCHEDULE=@every 1s', COUNT=1], sink_modules: [b]}, b: }";
    for input in ["", "start\n"] {
        assert_eq!(column(&sandbox.run_app(yaml, input, 0), "module"), ["tick", "b"]);
    }
}

#[test]
fn a_hidden_module_still_runs() {
    let sandbox = Sandbox::new();
    let tasks = sandbox.run_app("modules: {a: {parameters: {visible: No}, sink_modules: [b]}, b: }", "x", 0);
    let modules = sandbox.scalebox("module list --json").rows();
    assert_eq!([&modules[0]["visible"], &modules[1]["visible"]], [false, true]);
    assert_eq!(routes(&tasks), ["a:x", "b:x"]);
}

#[test]
fn a_printed_app_file_is_valid() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", "true");
    sandbox.script("mr-code/run.sh", "true");
    let yaml = sandbox.scalebox("run --print-yaml --app-name mine --slot-regex h0:2").ok();
    assert_contains(&yaml, "main_router");
    assert!(!sandbox.has_server());
    sandbox.scalebox("validate").arg(sandbox.write("printed.yaml", yaml)).ok();
}
