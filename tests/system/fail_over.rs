//! Two servers on one database: the leader is killed or frozen, or the database restarts.

use crate::database::Database;
use crate::support::*;

const TASKS: u64 = 300;
/// Each task counts itself and emits one, so that a lost or doubled commit shows in the totals.
const COUNTING: &str = r#"
    modules:
      count:
        slots: ["h0:1", "n1:2"]
        run: |
          set -e
          [ $1 -lt 290 ] || ./await finish
          SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment counted
          scalebox task add --sink-module sink --direct $1
      sink:
        slots: ["n1:1"]
        run: "true"
    "#;

/// The agent's token was made before the standby started, so it must learn of that one later.
struct Pair {
    standby: Process,
    second: Sandbox,
    first: Fleet,
    database: Database,
}

impl Pair {
    fn new() -> Self {
        let database = Database::start();
        let (first, second) = (Fleet::with_server_options(&database.store(), &["n1"]), Sandbox::new());
        let standby = second.start_server(&format!("--listen 127.0.0.1:0 {}", database.store()));
        wait_until("tokens to name the standby", || first.scalebox("server join-token").ok().contains(','));
        Self { standby, second, first, database }
    }

    fn start_counting(&self) -> (u64, Process) {
        let app = self.first.run(COUNTING, &numbers(TASKS as usize));
        let waiter = self.first.scalebox(format!("app wait --app-id {app}")).spawn();
        self.first.wait_for_tasks(app, "succeeded", 40);
        (app, waiter)
    }

    fn assert_counted_once(&self, app: u64, mut waiter: Process) {
        self.first.release("finish");
        let ended = waiter.wait();
        assert_eq!(ended.code, 0, "{}", ended.stderr);
        let tasks = self.second.tasks(app);
        assert_eq!(column(&tasks, "status"), vec!["succeeded"; 2 * TASKS as usize]);
        assert_eq!(
            self.second.scalebox(format!("semaphore get counted --app-id {app}")).ok().trim(),
            TASKS.to_string()
        );
        assert!(!self.first.on(app, "event list").contains("host n1 is lost"));
        assert_eq!(self.first.agent_pid("n1"), self.first.agents["n1"].pid());
    }

    fn wait_for_take_over(&self) {
        wait_until("the standby to lead", || self.standby.stderr().contains("as the leader"));
        assert_eq!([self.first.server_pid(), self.second.server_pid()], [self.standby.pid(); 2]);
    }

    /// Starts a task that holds still on `h0` at its first attempt, and gives its app and process.
    fn occupy_h0(&self) -> (u64, u32) {
        let app =
            self.first.run("modules: {hold: {run: '[ $TASK_ATTEMPT = 2 ] || { echo $$ > pid; ./await never; }'}}", "1");
        (app, self.first.wait_for_file("pid").parse().unwrap())
    }

    fn assert_h0_has_moved(&self, (app, task): (u64, u32)) {
        wait_until("the old h0's task to end", || !is_alive(task));
        self.first.finish(app, 0);
        assert_eq!(self.first.table(app, "host attempts"), ["h0 2"]);
        assert!(self.second.processes().contains(&self.second.agent_pid("h0")));
    }
}

#[test]
fn a_standby_takes_over_from_a_killed_leader_and_hands_back() {
    let mut pair = Pair::new();
    assert_eq!(pair.second.server_pid(), pair.first.server.pid());
    let (held, (app, waiter)) = (pair.occupy_h0(), pair.start_counting());
    pair.first.server.kill();
    pair.wait_for_take_over();
    pair.assert_h0_has_moved(held);

    pair.first.restart_server();
    assert_eq!(pair.first.server_pid(), pair.standby.pid());
    // A home with no server goes by the addresses that its last one knew.
    let home = scalebox_protocol::Home(pair.second.home());
    let knows_the_first = || home.leader_token().is_some_and(|token| token.addresses.len() == 2);
    wait_until("the leader to learn of its standby", knows_the_first);
    pair.second.scalebox("server stop").ok();
    assert_eq!(pair.standby.wait().code, 0);
    assert_eq!(pair.first.server_pid(), pair.first.server.pid());
    pair.assert_counted_once(app, waiter);
}

#[test]
fn a_leader_that_froze_in_a_transaction_is_replaced_and_wakes_as_a_standby() {
    let mut pair = Pair::new();
    let (held, (app, waiter)) = (pair.occupy_h0(), pair.start_counting());
    // The lock holds the leader inside a transaction until it has been frozen.
    let mut locker = pair.database.shell("exec psql -X state").spawn();
    locker.send("BEGIN; LOCK scalebox.answers IN SHARE MODE;\n");
    wait_until("the lock", || locker.stdout().contains("LOCK TABLE"));
    let mut change = pair.first.scalebox(format!("variable set --app-id {app} colour red")).spawn();
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'relation' AND backend_xid IS NOT NULL";
    wait_until("the leader's transaction", || pair.database.sql(waiting) == "1");
    pair.first.server.signal(Signal::STOP);
    wait_until("the standby to lead", || pair.standby.stderr().contains("as the leader"));
    drop(locker);
    pair.wait_for_take_over();
    assert_eq!(change.wait().code, 0);
    pair.second.agent_pid("n1");

    pair.first.server.signal(Signal::CONT);
    wait_until("the old leader to stand by", || pair.first.server.stderr().contains("is a standby"));
    pair.assert_h0_has_moved(held);
    pair.assert_counted_once(app, waiter);
    assert_eq!(pair.first.on(app, "variable get colour"), "red");
    pair.first.scalebox("server stop").ok();
    assert_eq!((pair.first.server.wait().code, pair.first.server_pid()), (0, pair.standby.pid()));
}

#[test]
fn the_leader_and_its_tasks_outlast_crashes_of_the_database() {
    let mut pair = Pair::new();
    let ((_, task), (app, waiter)) = (pair.occupy_h0(), pair.start_counting());
    for round in 1..=2 {
        pair.first.wait_for_tasks(app, "succeeded", round * 100);
        pair.database.crash();
        pair.database.resume();
    }
    pair.assert_counted_once(app, waiter);
    assert!(is_alive(task) && pair.second.server_pid() == pair.first.server.pid());

    pair.database.crash();
    wait_until("the leader to notice", || pair.first.server.stderr().matches("no longer leads").count() == 3);
    pair.first.scalebox("server stop").ok();
    assert_eq!(pair.first.server.wait().code, 0);
}

#[test]
fn an_agent_that_starts_again_finds_a_leader_that_its_token_does_not_name() {
    let (database, second) = (Database::start(), Sandbox::new());
    let mut first = Fleet::with_server_options(&database.store(), &[]);
    let [earlier, later] = [(); 2].map(|()| first.agent("n1", ""));
    let mut earlier = earlier.spawn();
    let _standby = second.start_server(&format!("--listen 127.0.0.1:0 {}", database.store()));
    wait_until("the agent to hear of the standby", || first.agent_home("n1").join("agent/servers").exists());
    earlier.kill();
    first.server.kill();
    let later = later.spawn();
    wait_until("the agent to join the new leader", || second.agent_pid("n1") == later.pid());
}

#[test]
fn a_leader_whose_sessions_freeze_opens_new_ones() {
    let (sandbox, database) = (Sandbox::new(), Database::start());
    let _server = sandbox.start_server(&database.store());
    sandbox.agent_pid("h0");
    let sessions = database.sql("SELECT pid FROM pg_stat_activity WHERE usename = 'scalebox'").replace('\n', " ");
    // One that froze in a transaction would keep its locks.
    wait_until("the sessions to freeze between statements", || {
        sandbox.shell(&format!("kill -CONT {sessions}; kill -STOP {sessions}")).run();
        database.sql("SELECT count(*) FROM pg_stat_activity WHERE usename = 'scalebox' AND state <> 'idle'") == "0"
    });
    let changed = sandbox.shell("timeout 50 scalebox global set colour red").run();
    sandbox.shell(&format!("kill -CONT {sessions}")).run();
    assert_eq!(changed.code, 0, "{}", changed.stderr);
}
