//! Who may join and what they may do, and that a refused peer disturbs no one.

use crate::support::*;
use scalebox_protocol::{Channel, FromServer, JoinToken, ToServer, VERSION};
use std::io::{Read, Write};
use std::net::TcpStream;

/// An app with a task that runs on `n1` throughout, to show that it is left alone.
fn start_bystander(fleet: &Fleet) -> u64 {
    let app = fleet.run("modules: {work: {slots: [n1], run: 'echo > started; ./await go'}}", "a");
    fleet.wait_for_file("started");
    app
}

fn assert_undisturbed(fleet: &Fleet, app: u64) {
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host attempts"), ["n1 1"]);
}

fn token(fleet: &Fleet, role: &str) -> JoinToken {
    fleet.scalebox(format!("token create --role {role}")).ok().parse().unwrap()
}

#[test]
fn a_bad_token_or_a_taken_name_gets_a_clear_refusal() {
    let (fleet, other) = (Fleet::new(&["n1"]), Fleet::new(&[]));
    let app = start_bystander(&fleet);
    let (good, revoked) = (token(&fleet, "agent"), token(&fleet, "agent"));
    fleet.scalebox("token revoke 3").ok();
    let wrong = JoinToken { secret: token(&other, "agent").secret, ..good.clone() };
    let foreign = JoinToken { addresses: good.addresses.clone(), ..token(&other, "agent") };
    for (name, token, cause) in [
        ("n2", "nonsense".into(), "token"),
        ("n2", wrong.to_string(), "not one of this server's"),
        ("n2", revoked.to_string(), "revoked"),
        ("n2", foreign.to_string(), "fingerprint"),
        ("n2", token(&fleet, "read-only").to_string(), "role"),
        ("n2", token(&fleet, "remote").to_string(), "role"),
        ("n1", good.to_string(), "n1 is up already"),
        ("h0", good.to_string(), "h0"),
    ] {
        let agent = fleet.scalebox(format!("agent --name {name}")).env("SCALEBOX_HOME", fleet.agent_home("second"));
        let refusal = agent.env("SCALEBOX_JOIN", token).fails(1);
        assert_contains(&refusal, cause);
        assert!(!refusal.contains(&good.secret));
    }
    assert_eq!(column(&fleet.scalebox("host list --json").rows(), "name"), ["h0", "n1"]);
    assert_undisturbed(&fleet, app);
}

#[test]
fn revoking_a_token_ends_the_agent_that_uses_it() {
    let mut fleet = Fleet::new(&["n1", "n2"]);
    let app = start_bystander(&fleet);
    fleet.scalebox("token revoke 2").ok();
    let ended = fleet.agent_of("n2").wait();
    assert_eq!(ended.code, 1);
    assert_contains(&ended.stderr, "revoked");
    assert_eq!(
        table(&fleet.scalebox("token list --json").rows(), "id role revoked"),
        ["1 agent false", "2 agent true"]
    );
    assert_undisturbed(&fleet, app);
}

#[test]
fn garbled_oversized_and_silent_peers_are_turned_away() {
    let fleet = Fleet::new(&["n1"]);
    let app = start_bystander(&fleet);
    let token = token(&fleet, "agent");
    let connect = || {
        let stream = TcpStream::connect(fleet.server_address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    };
    let connect_with_tls = || rustls::StreamOwned::new(token.client_session().unwrap(), connect());
    let refusal = |stream| match Channel::new(stream).receive() {
        Ok(FromServer::Refused(reason)) => reason,
        other => panic!("not a refusal: {other:?}"),
    };
    let mut silent = connect_with_tls();
    silent.conn.complete_io(&mut silent.sock).unwrap();

    let mut plain = connect();
    plain.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert!(plain.read_to_end(&mut Vec::new()).is_ok_and(|bytes| bytes < 100));

    let mut admitted = Vec::new();
    Channel::new(std::io::Cursor::new(&mut admitted)).send(&ToServer::Token(token.secret.clone())).unwrap();
    let preamble = [&b"SCALEBOX"[..], &VERSION.to_le_bytes()].concat();
    for (bytes, cause) in [
        (b"hello there, server".to_vec(), "protocol"),
        ([&preamble[..], &[0, 0, 1, 0]].concat(), "past the limit"),
        ([&admitted[..], &[0xff; 4]].concat(), "past the limit"),
        ([&admitted[..], &[2, 0, 0, 0, 0x7f, 0x7f]].concat(), "garbled"),
    ] {
        let mut stream = connect_with_tls();
        stream.write_all(&bytes).unwrap();
        assert_contains(&refusal(stream), cause);
    }
    assert_undisturbed(&fleet, app);
    assert_contains(&refusal(silent), "no token came");
}

#[test]
fn state_is_private_under_any_umask_and_holds_no_secret() {
    let sandbox = Sandbox::new();
    let _server = sandbox.shell("umask 0; exec scalebox server start --listen 127.0.0.1:0").spawn();
    wait_until("the server to start", || sandbox.has_server());
    let token = sandbox.scalebox("server join-token").ok();
    let agent = sandbox.shell("umask 0; exec scalebox agent --name n1").env("SCALEBOX_JOIN", token.trim());
    let agent = agent.env("SCALEBOX_HOME", sandbox.agent_home("n1")).spawn();
    sandbox.app(
        "modules: {work: {slots: [n1], run: 'cat /proc/self/environ /proc/$PPID/environ /proc/$PPID/cmdline > seen'}}",
    );
    sandbox.scalebox("run --wait").stdin("a\n").ok();

    assert_eq!(
        sandbox.shell("cd ..; stat -c %a home agent-n1 home/tls.pem home/state.db").ok(),
        "700\n700\n600\n600\n"
    );
    let secret = token.parse::<JoinToken>().unwrap().secret;
    for secret in [&secret, token.trim()] {
        sandbox.shell("grep -rlF -D skip -f - ..").stdin(secret).exits(1);
        assert!(!(agent.stderr() + &sandbox.scalebox("token list --json").ok()).contains(secret));
    }
}

#[test]
fn without_listen_there_is_no_token_to_join_with() {
    assert_contains(&Sandbox::new().scalebox("server join-token").fails(1), "--listen");
}

#[test]
fn a_task_reaches_its_own_app_globals_queues_and_its_projects_inputs() {
    let fleet = Fleet::new(&["n1"]);
    let idle = |project| {
        fleet.run(&format!("{{parameters: {{project: {project}}}, modules: {{work: {{run: 'true'}}}}}}"), "x")
    };
    assert_eq!([idle("ours"), idle("theirs")], [1, 2]);
    fleet.on(1, "semaphore create count 1");
    let allowed =
        ["global set g 1", "queue push q 1", "semaphore create own 1", "task list", "task add --direct --app-id 1 y"];
    let denied = [
        "task add --direct --app-id 2 y",
        "semaphore get --app-id 1 count",
        "semaphore increment --app-id 1 count",
        "task list --app-id 2",
        "task show 2",
        "app delete --app-id 1",
        "host drain n1",
        "token create --role admin",
        "token list",
        "server stop",
    ];
    fleet.write("commands", allowed.iter().chain(&denied).map(|command| format!("{command}\n")).collect::<String>());
    let run = "set +e; while read -r line; do scalebox $line < /dev/null; echo $? $line >> codes; done < commands";
    let app =
        fleet.run(&format!("{{parameters: {{project: ours}}, modules: {{work: {{slots: [n1], run: '{run}'}}}}}}"), "a");
    fleet.finish(app, 0);
    let succeeded: Vec<_> =
        fleet.lines("codes").iter().filter_map(|line| line.strip_prefix("0 ").map(String::from)).collect();
    assert_eq!(succeeded, allowed);
    assert_eq!([fleet.tasks(1).len(), fleet.tasks(2).len()], [2, 1]);
}

#[test]
fn a_read_only_token_sees_no_settings_parameters_or_tokens_through_the_command_line() {
    let fleet = Fleet::new(&[]);
    let yaml = "{modules: {work: {run: 'true', parameters: {api_key: s3cret}}}, clusters: {local: {parameters: {key: s3cret}}}}";
    let app = fleet.run(yaml, "a");
    fleet.scalebox("host set h0 api_key=s3cret").ok();
    let home = fleet.root().join("reader");
    fleet.write(home.join("leader.token"), token(&fleet, "read-only").to_string());
    let as_reader = |command: &str| fleet.scalebox(command).env("SCALEBOX_HOME", &home);
    for command in
        ["module show work", "module list", "host show h0", "host list", "cluster show local", "cluster list"]
    {
        assert_contains(&fleet.scalebox(format!("{command} --json")).ok(), "s3cret");
        assert!(!as_reader(command).arg("--json").ok().contains("s3cret"), "{command}");
    }
    for command in
        ["token list", "token create --role admin", "dashboard", "server backup copy", "app update 1", "app pause 1"]
    {
        assert_contains(&as_reader(command).fails(1), "read-only does not allow");
    }
    assert_eq!(as_reader("task list --json").rows().len(), fleet.tasks(app).len());
}
