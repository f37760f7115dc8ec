//! The commands, files and variables that the original Scalebox's later apps use.

use crate::support::*;
use serde_json::json;

#[test]
fn any_command_takes_unset_variables_from_an_env_file() {
    let sandbox = Sandbox::new();
    for _ in 1..=2 {
        sandbox.scalebox("run -- true").ok();
    }
    sandbox.write("p.env", "FIRST=1\nOTHER=${NOWHERE}\n");
    sandbox.write("p_q.env", "APP_ID=${FIRST}\n");
    sandbox.scalebox("semaphore create -e p_q.env left 3").ok();
    assert_eq!(sandbox.scalebox("--env-file p_q.env semaphore get left").ok(), "3\n");
    sandbox.scalebox("semaphore get -e p_q.env left").env("APP_ID", "2").fails(2);
    assert_contains(&sandbox.scalebox("app list -e absent.env").fails(1), "cannot read absent.env");
    sandbox.app("name: ${FIRST}\nmodules: {work: {}}");
    assert_contains(&sandbox.scalebox("-e p.env validate").ok(), "app 1 is valid");
}

#[test]
fn lists_take_the_originals_flags() {
    let sandbox = Sandbox::new();
    let long = "x".repeat(300);
    sandbox.run_app("modules: {work: {}}", &format!("{long}\nb\nc\n"), 0);
    let lines = |command: &str| sandbox.scalebox(command).ok().lines().count();
    assert_eq!(
        ["--limit 2", "--limit 2 --no-head", "--no-header --limit 0"].map(|flags| lines(&format!("task list {flags}"))),
        [3, 2, 0]
    );
    assert_eq!(["app ls --no-head", "vtask list --no-head", "host list --no-header"].map(lines), [1, 0, 1]);
    assert_contains(&sandbox.scalebox("task ls --no-truncate").ok(), &long);
    assert!(!sandbox.scalebox("task list --help").ok().contains("--no-head"));
}

#[test]
fn the_originals_names_for_commands_mean_ours() {
    let sandbox = Sandbox::new();
    let output = |command: &str| sandbox.scalebox(command).ok();
    sandbox.app(
        "clusters: {lab: {parameters: {base_data_dir: /d, uname: ann}}}
parameters: {main_router: route, initial_status: INITIAL}
modules: {route: {}}",
    );
    output("run --app-cluster lab");
    sandbox.agent_pid("h0");
    output("app set-status --app-id 1 --status OFF");
    assert_eq!(table(&sandbox.scalebox("app show --json").rows(), "status cluster"), ["PAUSED lab"]);
    for (theirs, ours) in [
        ("version", "--version"),
        ("slot status --app-id 1", "slot list"),
        ("slot status --slot-id 1", "slot show 1"),
        ("host status --prefix h", "host list"),
        ("cluster status", "cluster list"),
        ("cluster status --cluster lab", "cluster show lab"),
    ] {
        assert_eq!(output(theirs), output(ours), "{theirs}");
    }
    assert_eq!(output("host status --prefix n --json"), "");
    assert_eq!(
        ["uname", "base_data_dir"].map(|name| output(&format!("cluster get-parameter --cluster lab {name}"))),
        ["ann\n", "/d\n"]
    );
    sandbox.scalebox("cluster get-parameter --cluster lab port").fails(2);
    assert_eq!(output("app get-router"), "route\n");
    output("run -- true");
    sandbox.scalebox("app get-router").fails(2);
}

#[test]
fn a_slot_works_only_while_it_is_not_off() {
    let fleet = Fleet::new(&[]);
    let app =
        fleet.run("modules: {work: {run: ./await go, slots: [h0], parameters: {initial_slot_status: OFF}}}", "a b");
    fleet.wait_for_reason(app, "slot 1 is OFF");
    fleet.scalebox("slot set-status --slot-id 1 --status READY").ok();
    fleet.wait_for_tasks(app, "running", 1);
    fleet.scalebox("slot set-status --slot-id 1 --status OFF").ok();
    fleet.release("go");
    fleet.wait_for_tasks(app, "succeeded", 1);
    fleet.wait_for_reason(app, "slot 1 is OFF");
    assert_eq!(fleet.table(app, "status"), ["succeeded", "ready"]);
    fleet.scalebox("slot set-status --slot-id 9 --status OFF").fails(2);
}

#[test]
fn a_router_binds_a_group_and_counts_with_its_twin() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        parameters: {main_router: router}
        modules:
          router:
            run: |
              source functions.sh
              if [ "$FROM_MODULE" = tail ]; then
                scalebox vtask unbind --sema-name ":$(get_header "$2" _vtask_size_sema)"
                get_header "$2" _vtask_cube_name >> seen; exit
              fi
              scalebox vtask bind --module tail 2>> seen && exit 1
              group=$(scalebox vtask bind --module head); name=group_vtask_size:head:$group
              scalebox vtask unbind --sema-name $name; scalebox semaphore get $name >> seen
              scalebox vtask bind --json >> seen; scalebox semaphore decrement :$name >> seen
              echo $1 | scalebox task add --direct-write-in-agent -H _vtask_size_sema=$name -H _vtask_cube_name=c7 >> seen
          head:
            parameters: {task_dist_mode: SLOT-BOUND, vtask_role: head, vtask_size: 2, vtask_size_sema_copy: yes}
            sink_modules: [tail]
          tail: {parameters: {vtask_role: tail}}"#;
    let app = fleet.run(yaml, "a");
    fleet.finish(app, 0);
    let refusal = "error: --module tail is not the head module, which is head";
    assert_eq!(
        fleet.lines("seen"),
        [refusal, "2", r#"{"resource":"0","mode":"SLOT-BOUND"}"#, "1", r#"{"num_tasks":1}"#, "c7"]
    );
    let counters = r#"{":group_vtask_size:head:0":2,"group_vtask_size:head:0":2}"#;
    assert_eq!(fleet.on(app, "semaphore get '.*group_vtask_size'"), counters);
}

#[test]
fn the_record_has_each_hosts_traffic_and_no_note_for_a_comment() {
    let sandbox = Sandbox::new();
    let script = r#"cd $WORK_DIR; printf 12345 > '#data'; [ $1 = first ] || exit 0
        for list in timestamps input-files output-files removed-files network-files; do echo '#data' > $list.txt; done
        printf '%s\n' from,n1,100 "from,n1,$PWD/#data,/far/data,9" to,n1,7 to,n2,1 sideways,n1,1 to,n2,/none >> network-files.txt"#;
    sandbox.script("code/run.sh", &format!("ls $WORK_DIR\n{script}"));
    sandbox.run_app("modules: {work: {arguments: {code_path: code}, slots: [h0]}}", "first\nsecond\n", 0);
    let (first, second) = (sandbox.record(1), sandbox.record(2));
    let traffic = |received: u64, sent: u64| json!({"received_bytes": received, "sent_bytes": sent});
    assert_eq!(first["network"], json!({"n1": traffic(105, 7), "n2": traffic(0, 1)}));
    let notes = first["notes"].as_array().unwrap().iter().map(|note| &note.as_str().unwrap()[..25]);
    assert_eq!(notes.collect::<Vec<_>>(), ["network-files.txt: line 6", "network-files.txt: line 7"]);
    assert_eq!((&second["network"], &second["stdout"]), (&json!({}), &json!("#data\n")));
}

#[test]
fn scripts_are_told_the_limits_on_a_tasks_time() {
    let sandbox = Sandbox::new();
    let run = "run: echo $PLAT_TASK_MAX_SECONDS $PLAT_TASK_MIN_SECONDS";
    sandbox.run_app(
        &format!("modules: {{work: {{{run}, parameters: {{task_max_seconds: 600, task_min_seconds: 2}}}}}}"),
        "a",
        0,
    );
    assert_eq!(sandbox.record(1)["stdout"], "600 2\n");
}

#[test]
fn code_that_only_the_hosts_have_is_run_there_and_a_host_without_it_is_named() {
    let fleet = Fleet::new(&["n1"]);
    let app = fleet.run("modules: {work: {arguments: {code_path: '${PWD}/late'}, slots: [n]}}", "a");
    assert_contains(&fleet.slot_error(app), "code_path cannot be had");
    fleet.script("late/run.sh", "echo $1 > seen");
    fleet.on(app, "slot recover");
    fleet.finish(app, 0);
    assert_eq!(fleet.read("seen"), "a\n");
}

#[test]
fn a_slot_starts_afresh_after_a_task_that_is_marked_as_its_last() {
    let sandbox = Sandbox::new();
    for hook in ["setup", "run", "teardown"] {
        sandbox.script(format!("code/{hook}.sh"), &format!("echo -n '{hook} ' >> log"));
    }
    let lines = "a\nb\nc,{\"slot_last_task\":\"yes\"}\nd\n";
    sandbox.run_app("modules: {work: {arguments: {code_path: code}, slots: [h0]}}", lines, 0);
    assert_eq!(sandbox.read("log"), "setup run run run teardown setup run ");
}

#[test]
fn a_command_that_is_left_out_says_so_and_what_to_do() {
    let sandbox = Sandbox::new();
    for (command, instead) in [
        ("ssh n1", "host list"),
        ("mcp", "HTTP API"),
        ("task delete 7", "task cancel"),
        ("slot add --module m", "app update"),
        ("--app-id 1 slot delete 3", "app update"),
        ("app add-slots", "app update"),
        ("host new n1", "scalebox agent"),
        ("cluster renew", "backend"),
        ("cluster init-local", "exists from the start"),
        ("queue push --queue q --body b --headers={}", "plain values"),
        ("queue pull --queue q --remote-cluster far", "one server"),
    ] {
        let said = sandbox.scalebox(command).fails(1);
        assert!(said.contains("of the original Scalebox is left out") && said.contains(instead), "{command}: {said}");
    }
    assert!(!sandbox.scalebox("module delete m").fails(1).contains("left out"));
}

#[test]
fn an_app_in_the_originals_form_is_told_that_a_body_is_not_split() {
    let sandbox = Sandbox::new();
    for (top, body, is_told) in
        [("cluster: local", "a b", true), ("cluster: local", r#"{"a": 1}"#, false), ("", "a b", false)]
    {
        sandbox.app(&format!("{top}\nparameters: {{initial_status: INITIAL}}\nmodules: {{work: {{}}}}"));
        assert_eq!(
            sandbox.scalebox("run").stdin(body).exits(0).stderr.contains("is one body"),
            is_told,
            "{top} {body}"
        );
    }
}
