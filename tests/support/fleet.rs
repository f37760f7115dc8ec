//! A listening server and its agents on loopback, with shorthands for steering an app and looking at it.

use super::{Ended, Process, Sandbox, Signal, wait_for, wait_until};
use serde_json::Value;
use std::collections::BTreeMap;

/// It is also its [`Sandbox`]. Tasks can hold still with `./await FILE`, until [`Fleet::release`] makes that file.
pub struct Fleet {
    pub agents: BTreeMap<String, Process>,
    pub server: Process,
    server_options: String,
    sandbox: Sandbox,
}

impl std::ops::Deref for Fleet {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Fleet {
    /// `h0` and these further hosts.
    pub fn new(hosts: &[&str]) -> Self {
        Self::with_server_options("", hosts)
    }

    pub fn with_server_options(options: &str, hosts: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        sandbox.script("await", r#"until [ -e "$1" ]; do sleep 0.05; done"#);
        let server = sandbox.start_server(&format!("--listen 127.0.0.1:0 {options}"));
        let server_options = format!("--listen {} {options}", sandbox.server_address());
        let mut fleet = Self { agents: BTreeMap::new(), server, server_options, sandbox };
        hosts.iter().for_each(|host| fleet.join(host, ""));
        fleet.agent_pid("h0");
        fleet
    }

    #[track_caller]
    pub fn join(&mut self, host: &str, options: &str) {
        let agent = self.start_agent(host, options);
        self.agents.insert(host.into(), agent);
    }

    pub fn agent_of(&mut self, host: &str) -> &mut Process {
        self.agents.get_mut(host).expect("a host that has joined")
    }

    /// Ends the host's agent, which says so as it goes: the host is lost with no timeout to wait for.
    #[track_caller]
    pub fn lose(&mut self, host: &str) {
        drop(self.agents.remove(host));
        self.wait_for_host(host, "lost");
    }

    /// The same for a host that holds vtasks. Only a drained one gives them up as its agent ends.
    #[track_caller]
    pub fn retire(&mut self, host: &str) {
        self.scalebox(format!("host drain {host}")).ok();
        self.lose(host);
    }

    #[track_caller]
    pub fn wait_for_host(&self, host: &str, status: &str) {
        let is_so = || self.scalebox(format!("host show {host} --json")).json()["status"] == status;
        wait_until(&format!("host {host} to be {status}"), is_so);
    }

    /// Kills the server with -9 if it still runs, and starts another at the same address.
    pub fn restart_server(&mut self) {
        self.server.signal(Signal::KILL);
        self.server.wait();
        self.server = self.start_server(&self.server_options);
    }

    /// Starts an app. `tasks` are task lines, with blanks between them.
    #[track_caller]
    pub fn run(&self, yaml: &str, tasks: &str) -> u64 {
        self.app(yaml);
        self.scalebox("run").stdin(tasks.replace(' ', "\n")).app_id()
    }

    /// The output of a command on the app, less its last line end.
    #[track_caller]
    pub fn on(&self, app: u64, command: impl AsRef<str>) -> String {
        self.scalebox(format!("{} --app-id {app}", command.as_ref())).ok().trim_end().into()
    }

    /// The rows of a listing, such as `slot list`.
    #[track_caller]
    pub fn list(&self, app: u64, command: impl AsRef<str>) -> Vec<Value> {
        self.scalebox(format!("{} --json --app-id {app}", command.as_ref())).rows()
    }

    /// `app wait`, which must exit with `code`.
    #[track_caller]
    pub fn finish(&self, app: u64, code: i32) -> Ended {
        let ended = self.scalebox(format!("app wait --timeout 60 --app-id {app}")).run();
        assert_eq!(ended.code, code, "{}\n{}\n{}", ended.stderr, self.on(app, "explain"), self.on(app, "event list"));
        ended
    }

    /// Waits until `explain` says `part`, and gives all that it says.
    #[track_caller]
    pub fn wait_for_reason(&self, app: u64, part: &str) -> String {
        let mut said = String::new();
        let has_said = super::within(super::PATIENCE, || {
            said = self.on(app, "explain");
            said.contains(part).then_some(())
        });
        assert!(has_said.is_some(), "explain does not say `{part}`, but:\n{said}");
        said
    }

    pub fn release(&self, file: &str) {
        self.write(file, "");
    }

    pub fn lines(&self, file: &str) -> Vec<String> {
        self.read(file).lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn wait_for_lines(&self, file: &str, count: usize) -> Vec<String> {
        wait_for(&format!("{count} lines in {file}"), || Some(self.lines(file)).filter(|lines| lines.len() >= count))
    }

    /// These fields of the app's tasks, in id order.
    #[track_caller]
    pub fn table(&self, app: u64, fields: &str) -> Vec<String> {
        table(&self.tasks(app), fields)
    }
}

/// Each row as the values of `fields`, with blanks between them, as `fields` has.
pub fn table(rows: &[Value], fields: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    rows.iter().map(|row| fields.split(' ').map(|field| text(&row[field])).collect::<Vec<_>>().join(" ")).collect()
}

/// The task lines `1` to `count`, for [`Fleet::run`].
pub fn numbers(count: usize) -> String {
    (1..=count).map(|number| number.to_string()).collect::<Vec<_>>().join(" ")
}

/// The most that were under way at once, in a log of lines that start with `+` at a start and `-` at an end.
pub fn most_at_once(log: &[String]) -> i64 {
    let steps = log.iter().map(|line| if line.starts_with('+') { 1 } else { -1 });
    let levels = steps.scan(0, |level, step| {
        *level += step;
        Some(*level)
    });
    levels.max().unwrap_or(0)
}
