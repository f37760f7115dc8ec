//! The server starts by itself, survives being killed, and refuses what it cannot understand.

use crate::support::*;
use scalebox_protocol::{Home, VERSION, connect_unix, listen_unix};
use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

const NEWER_PREAMBLE: &[u8] = b"SCALEBOX\x63\0\0\0";

#[test]
fn twenty_racing_commands_get_the_same_server() {
    let sandbox = Sandbox::new();
    let output = sandbox.shell("for _ in {1..20}; do scalebox status --json & done; wait").rows();
    let pids: BTreeSet<_> = output.iter().map(|status| status["server"]["pid"].as_u64()).collect();
    assert_eq!((output.len(), pids.len()), (20, 1));
}

#[test]
fn a_second_server_is_refused_and_names_the_first() {
    let sandbox = Sandbox::new();
    let first = sandbox.start_server("");
    assert_contains(&sandbox.scalebox("server start").fails(1), &first.pid().to_string());
    assert_eq!(sandbox.server_pid(), first.pid());
}

#[test]
fn the_home_is_private_under_any_umask() {
    let sandbox = Sandbox::new();
    sandbox.shell("umask 000; scalebox status").ok();
    assert_eq!(sandbox.home().metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn nothing_acknowledged_is_lost_or_doubled_when_the_server_is_killed() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'scalebox semaphore increment ran'}}");
    sandbox.scalebox("run").ok();
    sandbox.scalebox("semaphore create --app-id 1 '{\"ran\":0,\"added\":0}'").ok();
    let adding =
        "n=0; until [[ -e enough ]]; do scalebox task add $((++n)) && scalebox semaphore increment added || exit; done";
    let mut adder = sandbox.shell(adding).env("APP_ID", "1").spawn();
    for _ in 0..8 {
        let lines = adder.stdout().lines().count();
        wait_until("more calls", || adder.stdout().lines().count() >= lines + 5 || !adder.is_running());
        kill(sandbox.server_pid());
    }
    sandbox.write("enough", "");
    let ended = adder.wait();
    assert_eq!(ended.code, 0, "{}", ended.stderr);
    let count = ended.stdout.lines().count() / 2;
    let answers: String = (1..=count).map(|n| format!("{{\"task_id\":{n}}}\n{n}\n")).collect();
    assert_eq!(ended.stdout, answers);
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.scalebox("semaphore ls").json(), serde_json::json!({"added": count, "ran": count}));
}

#[test]
fn a_filter_prints_every_line_once_across_kills() {
    let sandbox = Sandbox::new();
    let lines: String = (0..1_500).map(|number| format!("{number}\n")).collect();
    let mut run = sandbox.scalebox("run --wait --slots 2 -- echo").spawn();
    for third in lines.as_bytes().chunks(lines.len() / 3 + 1) {
        let printed = run.stdout().len();
        run.send(third);
        wait_until("more output", || run.stdout().len() > printed);
        kill(sandbox.server_pid());
    }
    run.close_stdin();
    let ended = run.wait();
    assert_eq!(ended.code, 0, "{}", ended.stderr);
    assert_eq!(sorted_lines(&ended.stdout), sorted_lines(&lines));
}

#[test]
fn a_task_outlives_a_crash_and_the_server_comes_back_unasked() {
    let sandbox = Sandbox::new();
    sandbox.script("work", "echo $$ >> runs; until [[ -e go ]]; do sleep 0.02; done");
    sandbox.scalebox("run -- ./work").stdin("a\n").ok();
    sandbox.wait_for_file("runs");
    kill(sandbox.server_pid());
    wait_until("the server to come back", || sandbox.has_server());
    sandbox.write("go", "");
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.read("runs").lines().count(), 1);
}

#[test]
fn a_stopped_server_stays_stopped_and_its_tasks_run_again_later() {
    let sandbox = Sandbox::new();
    sandbox.script("work", "[[ -e pid ]] || { echo $$ > pid; sleep 600; }; echo done");
    let mut run = sandbox.scalebox("run --wait -- ./work").spawn();
    run.send("a\n");
    run.close_stdin();
    let task = sandbox.wait_for_file("pid").parse().unwrap();
    sandbox.scalebox("server stop").ok();
    assert!(!is_alive(task));
    wait_until("the waiting command to notice", || run.stderr().contains("the server has gone"));
    assert!(!sandbox.has_server());
    sandbox.scalebox("status").ok();
    let ended = run.wait();
    assert_eq!((ended.code, ended.stdout.as_str()), (0, "done\n"), "{}", ended.stderr);
}

#[test]
fn a_waiting_command_leaves_a_foreground_server_to_its_owner() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.start_server("");
    let mut run = sandbox.scalebox("run --wait -- echo").spawn();
    run.app_id();
    server.kill();
    wait_until("the waiting command to notice", || run.stderr().contains("the server has gone"));
    let server = sandbox.start_server("");
    run.send("a\n");
    run.close_stdin();
    assert_eq!(run.wait().stdout, "a\n");
    assert_eq!(sandbox.server_pid(), server.pid());
}

const HOLDS_ON_N1: &str = "modules: {work: {slots: [n1], run: 'echo $1 >> runs; ./await go'}}";

#[test]
fn the_server_that_replaces_a_crashed_one_listens_where_that_did() {
    let mut fleet = Fleet::new(&["n1"]);
    let app = fleet.run(HOLDS_ON_N1, "a");
    fleet.wait_for_file("runs");
    fleet.server.kill();
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host attempts"), ["n1 1"]);
    fleet.scalebox("server stop").ok();
    assert!(fleet.scalebox("status --json").json()["server"]["listen"].is_null());
}

#[test]
fn a_server_that_does_not_listen_loses_no_host_and_says_what_is_missing() {
    let mut fleet = Fleet::new(&["n1"]);
    let app = fleet.run(HOLDS_ON_N1, "a");
    fleet.wait_for_file("runs");
    fleet.scalebox("server stop").ok();
    let deaf = fleet.start_server("--host-timeout 0.001");
    assert_contains(&fleet.wait_for_reason(app, "--listen"), "n1");
    assert_eq!(fleet.scalebox("host show n1 --json").json()["status"], "away");
    drop(deaf);
    fleet.restart_server();
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host attempts"), ["n1 1"]);
}

#[test]
fn a_directory_that_all_users_share_is_not_made_a_home() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir -m 1777 tmp && touch tmp/theirs").ok();
    assert_contains(&sandbox.scalebox("status").env("SCALEBOX_HOME", "tmp").fails(1), "all users share it");
    assert_eq!(sandbox.shell("stat -c %a tmp; ls tmp").ok(), "1777\ntheirs\n");
}

#[test]
fn a_home_too_long_for_a_socket_name_works() {
    let sandbox = Sandbox::new();
    let home = sandbox.root().join("long ".repeat(30)).join("path".repeat(30));
    let run = sandbox.scalebox("run --wait -- sh -c 'scalebox global set key $0; scalebox global get key'");
    assert_eq!(run.env("SCALEBOX_HOME", &home).stdin("value\n").ok(), "value\n");
    sandbox.scalebox("server stop").env("SCALEBOX_HOME", &home).ok();
}

#[test]
fn a_home_that_cannot_be_made_is_named() {
    let sandbox = Sandbox::new();
    let home = sandbox.write("file", "").join("home");
    assert_contains(&sandbox.scalebox("status").env("SCALEBOX_HOME", &home).fails(1), home.to_str().unwrap());
}

#[test]
fn a_newer_server_is_refused_with_both_versions() {
    let sandbox = Sandbox::new();
    let home = Home(sandbox.home());
    home.create().unwrap();
    let listener = listen_unix(&home.server_socket()).unwrap();
    let server = std::thread::spawn(move || listener.accept().unwrap().0.write_all(NEWER_PREAMBLE));
    let stderr = sandbox.scalebox("status").fails(1);
    server.join().unwrap().unwrap();
    assert_contains(&stderr, &format!("version 99, and this scalebox speaks version {VERSION}"));
    assert_eq!(sandbox.home().read_dir().unwrap().count(), 1);
}

#[test]
fn a_newer_client_learns_the_servers_version_and_disturbs_nobody() {
    let sandbox = Sandbox::new();
    let server = sandbox.server_pid();
    let mut client = connect_unix(&Home(sandbox.home()).server_socket()).unwrap();
    client.write_all(NEWER_PREAMBLE).unwrap();
    let mut answer = Vec::new();
    client.read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(&[b"SCALEBOX".as_slice(), &VERSION.to_le_bytes()].concat()));
    assert_eq!(sandbox.server_pid(), server);
}

#[test]
fn a_newer_store_is_refused_with_both_versions_and_left_alone() {
    const USER_VERSION: std::ops::Range<usize> = 60..64;
    let sandbox = Sandbox::new();
    sandbox.scalebox("global set key value").ok();
    sandbox.scalebox("server stop").ok();
    let store = sandbox.home().join("state.db");
    let mut bytes = std::fs::read(&store).unwrap();
    let ours = u32::from_be_bytes(bytes[USER_VERSION].try_into().unwrap());
    bytes[USER_VERSION].copy_from_slice(&99_u32.to_be_bytes());
    std::fs::write(&store, &bytes).unwrap();
    for command in ["status", "server start"] {
        let stderr = sandbox.scalebox(command).fails(1);
        assert_contains(&stderr, "version 99");
        assert_contains(&stderr, &format!("versions up to {ours}"));
    }
    assert!(std::fs::read(&store).unwrap() == bytes);
}
