//! A user who may have only a few processes and threads. Root has no such limit, so each test is a user of its own.

use crate::support::*;
use std::os::unix::process::CommandExt;

struct Limited {
    sandbox: Sandbox,
    user: u32,
}

impl Limited {
    fn new(number: u32) -> Self {
        let (sandbox, user) = (Sandbox::new(), 3_000_000 + std::process::id() * 8 + number);
        // The build directory may be closed to the user.
        std::fs::copy(BINARY, sandbox.root().join("scalebox")).unwrap();
        sandbox.program("chown").arg("-R").arg(user.to_string()).arg(sandbox.root()).ok();
        Self { sandbox, user }
    }

    fn scalebox(&self, room: u32, arguments: &str) -> Call {
        let call = self.sandbox.shell(&format!("ulimit -u {room} && exec ../scalebox {arguments}"));
        call.configure(|command| _ = command.uid(self.user).gid(self.user))
    }

    fn assert_no_panic(&self) {
        let log = self.sandbox.read(self.sandbox.home().join("server.log"));
        assert!(!log.contains("panicked"), "{log}");
    }
}

#[test]
fn more_slots_than_there_is_room_for_run_every_task_once() {
    let limited = Limited::new(0);
    limited.sandbox.script("code/setup.sh", ":");
    limited.sandbox.script("code/run.sh", r#"echo "$1 $TASK_ATTEMPT" >> ran"#);
    limited.sandbox.script("code/teardown.sh", ":");
    limited.sandbox.app(
        r#"
        modules:
          first: {run: 'echo "$1" > "$WORK_DIR/sink-tasks.txt"', slots: ['h0:40'], sink_modules: [second]}
          second:
            arguments: {code_path: code}
            slots: ['h0:40']
            parameters: {rerun: never}
        "#,
    );
    let bodies: Vec<_> = (100..200).map(|number| number.to_string()).collect();
    limited.scalebox(24, "run --wait").stdin(bodies.join("\n")).ok();
    let expected: Vec<_> = bodies.iter().map(|body| format!("{body} 1")).collect();
    assert_eq!(sorted_lines(&limited.sandbox.read("ran")), expected);
    let events = limited.scalebox(1000, "event list").ok();
    assert!(!events.contains("ERROR") && !events.contains("quarantine"), "{events}");
    limited.assert_no_panic();
}

#[test]
fn a_task_waits_for_room_and_explain_says_so() {
    let limited = Limited::new(1);
    limited.sandbox.app("modules: {work: {run: ['true'], slots: [h0], parameters: {rerun: never}}}");
    let app = limited.scalebox(20, "run").app_id();
    wait_until("the slot", || {
        table(&limited.sandbox.scalebox("slot list --app-id 1 --json").rows(), "status") == ["ON"]
    });
    let hold = || limited.sandbox.program("cat").configure(|command| _ = command.uid(limited.user));
    // Starting a program as a user who is past the limit fails only under that limit, which these do not have.
    let others: Vec<_> = (0..20).map(|_| hold().spawn()).collect();
    limited.sandbox.scalebox("task add --app-id 1 one").ok();
    wait_until("the reason", || limited.sandbox.scalebox("explain").ok().contains("short of processes"));
    assert_eq!(limited.sandbox.tasks(app).len(), 1);
    drop(others);
    limited.sandbox.scalebox("app wait --timeout 60").ok();
    assert_eq!(table(&limited.sandbox.tasks(app), "status attempts"), ["succeeded 1"]);
    limited.assert_no_panic();
}

#[test]
fn with_no_room_for_a_server_a_command_says_so() {
    let limited = Limited::new(2);
    for room in 1..=2 {
        let said = limited.scalebox(room, "status").fails(1);
        assert_contains(&said, "Resource temporarily unavailable");
        assert!(!said.contains("panicked"), "{said}");
    }
    limited.assert_no_panic();
}
