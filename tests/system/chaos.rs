//! A fan-out and join with failing scripts, while the server, agents and runners are killed again and again.

use crate::database::Database;
use crate::support::*;

/// There is one kill for each group.
const GROUPS: u64 = 60;
const PARTS: u64 = 35;

/// Scripts fail before their calls and after them. Even groups emit at once, and odd ones with their result.
const APP: &str = r#"
    modules:
      split:
        parameters: &retried {retry_rules: "['*:3']"}
        run: |
          set -e
          scalebox semaphore create left:$1 $PARTS
          seq -f "$1-%g" $PARTS | scalebox task add --sink-module part $([ $(($1 % 2)) = 1 ] || echo --direct)
          [ $TASK_ATTEMPT -gt 1 ]
        environments: {PARTS: "${PARTS}"}
      part:
        slots: ["h0:2", "n1:2"]
        parameters: *retried
        run: |
          set -e
          group=${1%-*} part=${1#*-}
          [ $((part % 11)) != 0 ] || [ $TASK_ATTEMPT -gt 1 ] || exit 7
          left=$(scalebox semaphore decrement left:$group)
          [ $left != 0 ] || scalebox task add --sink-module join $([ $((group % 2)) = 1 ] || echo --direct) $group
          [ $left != 0 ] && [ $((part % 7)) != 0 ] || [ $TASK_ATTEMPT -gt 1 ] || kill -9 $$
      join:
        parameters: *retried
        run: |
          set -e
          SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment joined:$1
          SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment joins
          [ $TASK_ATTEMPT -gt 1 ]
    "#;

#[test]
fn every_join_fires_once_on_sqlite() {
    every_join_fires_once("");
}

#[test]
fn every_join_fires_once_on_postgresql() {
    let database = Database::start();
    every_join_fires_once(&database.store());
}

/// `server_options` choose the store.
fn every_join_fires_once(server_options: &str) {
    let mut fleet = Fleet::with_server_options(server_options, &["n1"]);
    fleet.write("scalebox.env", format!("PARTS={PARTS}\n"));
    let app = fleet.run(APP, "");
    // Each kill waits for its own group to be under way, so that it falls in mid-run however quick the machine is.
    for round in 0..GROUPS {
        fleet.on(app, format!("task add {}", round + 1));
        fleet.wait_for_tasks(app, "succeeded", round * (PARTS + 2) + 1 + round % (PARTS / 2));
        let host = ["h0", "n1"][round as usize / 3 % 2];
        match round % 3 {
            0 => fleet.restart_server(),
            1 => kill_agent(&mut fleet, host),
            _ => kill(wait_for("a runner", || newest_child(fleet.agent_pid(host)))),
        }
    }
    fleet.finish(app, 0);

    let count = |module| fleet.list(app, format!("task list --module {module}")).len() as u64;
    assert_eq!(["split", "part", "join"].map(count), [GROUPS, GROUPS * PARTS, GROUPS]);
    let counters = fleet.scalebox(format!("semaphore get --app-id {app} '.*'")).json();
    assert_eq!(counters["joins"], GROUPS);
    for group in 1..=GROUPS {
        assert_eq!([&counters[format!("left:{group}")], &counters[format!("joined:{group}")]], [0, 1], "group {group}");
    }
}

/// The server starts `h0`'s agent again by itself.
fn kill_agent(fleet: &mut Fleet, host: &str) {
    let pid = fleet.agent_pid(host);
    kill(pid);
    if host == "h0" {
        wait_until("a new agent", || fleet.agent_pid(host) != pid);
    } else {
        fleet.join(host, "");
    }
}

fn newest_child(parent: u32) -> Option<u32> {
    let children = std::fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).ok()?;
    children.split_whitespace().filter_map(|pid| pid.parse().ok()).rfind(|pid| is_alive(*pid))
}
