//! Upgrading: the stores of every release, with apps in mid-run, open whole and finish, and a server of an earlier
//! release can be stopped. The scripts in `fixtures` wrote the stores.

use crate::support::*;
use scalebox_protocol::Home;

fn with_store(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(sandbox.home().join("state.db"), std::fs::read(fixture(name)).unwrap());
    sandbox
}

fn assert_mid_run_apps_finish(sandbox: &Sandbox) {
    sandbox.scalebox("global set go yes").ok();
    sandbox.scalebox("app resume 3").ok();
    assert_eq!(final_output(sandbox, 1, ""), "merged\n");
    assert_eq!(sandbox.scalebox("semaphore get left --app-id 1").ok(), "0\n");
    assert_eq!(sorted_lines(&final_output(sandbox, 2, "")), ["a", "b", "c", "d"]);
    assert_eq!(sandbox.scalebox("semaphore get host_vtask_size:head:h0 --app-id 2").ok(), "2\n");
    assert_eq!(final_output(sandbox, 3, ""), "one\ntwo\nthree\n");
    wait_until("the service", || table(&sandbox.scalebox("slot list --app-id 4 --json").rows(), "status") == ["ON"]);
    assert_contains(&sandbox.scalebox("quota list").ok(), "survey");
    assert_eq!(sandbox.scalebox("status --json").json()["apps"], 5);
    sandbox.scalebox("task retry --app-id 5 --status failed").ok();
    assert_eq!(final_output(sandbox, 5, ""), "yes\nlate\n");
    assert_eq!(sandbox.scalebox("queue pull disks").ok(), "/data/d3\n");
    assert_eq!(sandbox.scalebox("task add --app-id 1").stdin("start\n").ok(), "{\"num_tasks\":0}\n");
}

#[test]
fn a_store_of_format_1_opens_and_its_apps_finish() {
    assert_mid_run_apps_finish(&with_store("format-1.db"));
}

#[test]
fn a_store_of_format_2_opens_whole_and_its_apps_finish() {
    let (dir, copy) = (Format2Dir::take(), Sandbox::new());
    let store = copy.write("state.db", std::fs::read(fixture(FORMAT_2)).unwrap());
    assert_format_2_finishes(
        &Fleet::with_server_options(&format!("--host-timeout 3 --store {}", store.display()), &[]),
        &dir,
    );
}

#[test]
fn apps_of_format_1_keep_the_defaults_that_they_were_started_under() {
    let sandbox = with_store(OLD_DEFAULTS);
    assert_old_defaults_hold(&sandbox);
    sandbox.scalebox("server stop").ok();
    sandbox.shell("grep -r -D skip s3cret ../home").exits(1);

    let store = rusqlite::Connection::open(sandbox.home().join("state.db")).unwrap();
    let text = |query: &str| store.query_row(query, [], |row| row.get::<_, String>(0)).unwrap();
    assert_contains(&text("SELECT value FROM documents WHERE kind = 'spec' AND key = '6'"), "/:/local_data_root");
    assert_contains(&text("SELECT sql FROM sqlite_schema WHERE name = 'attempt_records'"), "stdout_chunks");
    assert_eq!(text("SELECT stdout FROM attempt_records WHERE module = 'merge'"), "merged\n");
}

#[test]
fn a_backup_of_format_1_is_restored_and_left_as_it_is() {
    let (sandbox, backup) = (Sandbox::new(), std::fs::read(fixture(OLD_DEFAULTS)).unwrap());
    sandbox.write("old.backup", &backup);
    sandbox.scalebox("server restore old.backup").ok();
    assert_old_defaults_hold(&sandbox);
    assert!(std::fs::read(sandbox.path("old.backup")).unwrap() == backup);
}

/// It greets in protocol 1 and hangs up. After TERM it closes its socket, and is slow to leave.
const EARLIER_SERVER: &str = r#"
import os, signal, socket, sys, time
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(sys.argv[1])
        listener.listen()
        print("listening", flush=True)
        while True:
            with listener.accept()[0] as peer:
                peer.recv(65536)
                peer.sendall(b"SCALEBOX\1\0\0\0")
except KeyboardInterrupt:
    os.remove(sys.argv[1])
    print("stopping", flush=True)
while not os.path.exists("leave"):
    time.sleep(0.02)
"#;

fn start_earlier_server(sandbox: &Sandbox) -> Process {
    let home = Home(sandbox.home());
    home.create().unwrap();
    let server = sandbox.program("python3").arg("-c").arg(EARLIER_SERVER).arg(home.server_socket()).spawn();
    wait_until("the earlier server", || server.stdout().contains("listening"));
    server
}

#[test]
fn commands_say_how_to_stop_an_earlier_server_and_the_stop_waits_until_it_has_gone() {
    let sandbox = Sandbox::new();
    let mut server = start_earlier_server(&sandbox);
    for command in ["status", "run --wait -- true", "app wait", "global set a b", "server backup copy"] {
        assert_contains(&sandbox.scalebox(command).fails(1), "`scalebox server stop`");
    }
    let mut stop = sandbox.scalebox("server stop").spawn();
    wait_until("the signal", || server.stdout().contains("stopping"));
    assert!(stop.is_running());
    sandbox.write("leave", "");
    assert_eq!(stop.wait().code, 0);
    assert!(!server.is_running());
    sandbox.scalebox("status").ok();
}

#[test]
fn a_command_that_looks_for_the_leader_says_the_same() {
    let (sandbox, other) = (Sandbox::new(), Fleet::new(&[]));
    let _server = start_earlier_server(&sandbox);
    sandbox.write(Home(sandbox.home()).leader_file(), other.scalebox("server join-token").ok());
    assert_contains(&sandbox.scalebox("status").fails(1), "`scalebox server stop`");
    sandbox.write("leave", "");
}
