//! Apps on two servers, joined by a link.

use crate::support::*;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

const SINK: &str =
    "name: survey\nparameters: {initial_status: PAUSED}\nmodules: {first: {run: 'true'}, store: {run: 'true'}}";

/// Passes connections on to a server, and cuts each one after this many bytes towards it. At 0 the link is down.
struct Relay {
    address: String,
    budget: Arc<Mutex<u64>>,
}

impl Relay {
    fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay =
            Self { address: listener.local_addr().unwrap().to_string(), budget: Arc::new(Mutex::new(u64::MAX)) };
        let budget = relay.budget.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&server) else { continue };
                pump(far.try_clone().unwrap(), near.try_clone().unwrap(), u64::MAX);
                pump(near, far, *budget.lock().unwrap());
            }
        });
        relay
    }

    fn allow(&self, bytes: u64) {
        *self.budget.lock().unwrap() = bytes;
    }
}

fn pump(from: TcpStream, to: TcpStream, most: u64) {
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::Read::take(&from, most), &mut &to);
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    });
}

fn token_of(fleet: &Fleet) -> String {
    fleet.scalebox("token create --role remote").ok().trim().into()
}

fn link(near: &Fleet, app: u64, token: &str) {
    near.scalebox("cluster add-remote far").env("SCALEBOX_JOIN", token).ok();
    near.on(app, "app add-remote --remote-cluster far");
}

#[test]
fn ten_thousand_tasks_arrive_once_and_in_order_across_cuts_and_restarts() {
    let (mut near, mut far) = (Fleet::new(&[]), Fleet::new(&[]));
    // Every line is a task there, so a repeated delivery would show.
    let sink = far.scalebox("run --app-name survey -- true").app_id();
    far.on(sink, "app pause");
    let relay = Relay::to(far.server_address());
    let app = near.run(SINK, "");
    link(&near, app, &token_of(&far).replace(&far.server_address(), &relay.address));
    let bodies: Vec<_> = (0..10_000).map(|number| format!("/data/{number}")).collect();
    let arrived =
        |far: &Fleet| far.scalebox(format!("app show --json {sink}")).json()["tasks"]["ready"].as_u64().unwrap();

    relay.allow(0);
    near.scalebox(format!("task add --app-id {app} --remote-cluster far")).stdin(bodies.join("\n")).ok();
    assert_contains(&near.wait_for_reason(app, "cannot reach"), "outbox");
    assert_contains(&near.scalebox(format!("app wait --timeout 0.3 {app}")).fails(124), "outbox");
    near.restart_server();
    // A little more than one delivery fits through each connection.
    relay.allow(70_000);
    wait_until("the first tasks to arrive", || arrived(&far) > 0);
    far.restart_server();
    near.restart_server();
    near.finish(app, 0);
    assert_eq!(column(&far.tasks(sink), "body"), bodies);
}

#[test]
fn a_task_sends_its_follow_on_once_however_often_it_runs() {
    let (near, far) = (Fleet::new(&[]), Fleet::new(&[]));
    let sink = far.run(SINK, "");
    let script = r#"scalebox task add --direct --sink-module store now-$1; echo store,later-$1 | scalebox task add; [ $TASK_ATTEMPT = 2 ]"#;
    let module = format!("{{run: '{script}', environments: [REMOTE_CLUSTER=far], parameters: {{retry_rules: ['*']}}}}");
    let app = near.run(&format!("name: survey\nmodules: {{send: {module}}}"), "");
    link(&near, app, &token_of(&far));
    near.on(app, "task add -H _tag=x a");
    near.finish(app, 0);
    let tasks = far.tasks(sink);
    assert_eq!(table(&tasks, "module body"), ["store now-a", "store later-a"]);
    assert!(tasks.iter().all(|task| task["headers"]["from_module"] == "send" && task["headers"]["_tag"] == "x"));
}

#[test]
fn a_task_that_the_other_side_refuses_is_reported_and_holds_no_other_up() {
    let (near, far) = (Fleet::new(&[]), Fleet::new(&[]));
    let app = near.run(SINK, "");
    assert_contains(
        &near.scalebox(format!("task add --app-id {app} --remote-cluster far a")).fails(1),
        "app add-remote",
    );
    link(&near, app, &token_of(&far));
    for (module, body) in [("store", "a"), ("stoer", "b"), ("store", "c")] {
        near.on(app, format!("task add --remote-cluster far --sink-module {module} {body}"));
    }
    near.wait_for_reason(app, "no app named `survey`");
    let sink = far.run(SINK, "");
    assert_contains(&near.finish(app, 1).stderr, "has no module `stoer`");
    assert_eq!(column(&far.tasks(sink), "body"), ["a", "c"]);
}

#[test]
fn a_bad_token_is_refused_when_it_is_added_and_a_good_one_shows_nowhere() {
    let (near, far) = (Fleet::new(&[]), Fleet::new(&[]));
    let token = token_of(&far);
    let add = |token: &str| near.scalebox("cluster add-remote far").env("SCALEBOX_JOIN", token).fails(1);
    assert_contains(&add(&format!("{token}x")), "not one of this server's");
    assert_contains(
        &add(&token.replace(&far.server_address(), &near.server_address())),
        "not the one that made the token",
    );
    let app = near.run(SINK, "");
    link(&near, app, &token);
    let shown = near.on(app, "app show") + &near.scalebox("cluster list --json").ok() + &near.server.stderr();
    assert!(shown.contains("far") && !shown.contains(token.rsplit('/').next().unwrap()), "{shown}");
}

#[test]
fn after_the_sender_is_restored_its_old_tasks_do_not_double_and_its_new_ones_arrive() {
    let (near, far) = (Fleet::new(&[]), Fleet::new(&[]));
    let sink = far.scalebox("run --app-name survey -- true").app_id();
    let relay = Relay::to(far.server_address());
    let app = near.run(SINK, "");
    link(&near, app, &token_of(&far).replace(&far.server_address(), &relay.address));
    let send = |body: &str| near.on(app, format!("task add --remote-cluster far {body}"));
    relay.allow(0);
    send("in-backup");
    near.scalebox("server backup b").ok();
    relay.allow(u64::MAX);
    send("after-backup");
    near.finish(app, 0);
    relay.allow(0);
    near.scalebox("server restore b").ok();
    send("after-restore");
    relay.allow(u64::MAX);
    near.finish(app, 0);
    assert_eq!(column(&far.tasks(sink), "body"), ["in-backup", "after-backup", "after-restore"]);
}

#[test]
fn equal_lines_are_separate_tasks_on_the_other_side() {
    let (near, far) = (Fleet::new(&[]), Fleet::new(&[]));
    let sink = far.run(SINK, "");
    let script = "seq 2 | sed s/.*/emitted/ | scalebox task add --remote-cluster far; [ $TASK_ATTEMPT = 2 ]";
    let app = near
        .run(&format!("name: survey\nmodules: {{send: {{run: '{script}', parameters: {{retry_rules: ['*']}}}}}}"), "");
    link(&near, app, &token_of(&far));
    for _ in 0..2 {
        near.scalebox(format!("task add --app-id {app} --remote-cluster far")).stdin("a\nb\na\n").ok();
        near.finish(app, 0);
        assert_eq!(column(&far.tasks(sink), "body"), ["a", "b", "a"]);
    }
    near.scalebox(format!("task add --app-id {app}")).stdin("x\nx\n").ok();
    near.finish(app, 0);
    assert_eq!(column(&far.tasks(sink)[3..], "body"), ["emitted"; 4]);
}
