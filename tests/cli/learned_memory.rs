//! Memory that nobody has declared, on real processes and a host that offers a small part of its machine.

use crate::placement::{fleet_of, module};
use crate::support::*;

/// Holds 60 MB from when the file `grow-BODY` exists until `end` does. `tail` keeps all of a line.
const HOLDS: &str = "echo $1 >> started; ./await grow-$1; \
                     { head -c 60000000 /dev/zero; echo $1 >> grown; ./await end; } | tail > /dev/null";

fn grow_in_turn(parameters: &str) -> (Fleet, u64) {
    let fleet = fleet_of(&[("n1", "--resource cpu=4 --resource mem_gb=0.15")]);
    let app = fleet.run(&module(HOLDS, parameters), "a b c");
    fleet.wait_for_lines("started", 3);
    for (count, body) in [(1, "c"), (2, "a")] {
        fleet.release(&format!("grow-{body}"));
        fleet.wait_for_lines("grown", count);
    }
    fleet.release("grow-b");
    (fleet, app)
}

#[test]
fn the_youngest_task_is_stopped_at_no_cost_and_the_next_run_knows_better() {
    let (fleet, app) = grow_in_turn("");
    wait_until("the stop", || fleet.tasks(app)[2]["status"] == "ready");
    fleet.wait_for_reason(app, "each claims a learned 0.0");
    assert_contains(&fleet.record(3).to_string(), "its host ran short of memory");
    fleet.release("end");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1", "1", "2"]);

    let again = fleet.run(&module(HOLDS, ""), "");
    let learned = fleet.list(again, "app show")[0]["requests"][0]["learned_mem_gb"].as_f64().unwrap();
    assert!((0.055..0.07).contains(&learned), "{learned}");
}

#[test]
fn tasks_that_must_not_run_twice_go_on() {
    let (fleet, app) = grow_in_turn("rerun: never");
    fleet.wait_for_lines("grown", 3);
    wait_until("the measurement", || !fleet.list(app, "app show")[0]["requests"][0]["learned_mem_gb"].is_null());
    fleet.release("end");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1", "1", "1"]);
}
