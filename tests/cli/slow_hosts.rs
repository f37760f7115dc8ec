//! Hosts whose agents are well, and whose tasks hang.

use crate::support::*;

const PIPELINE: &str = "
modules:
  stage:
    run: scalebox task add --sink-module work $1
    slots: ['n1:1', 'n2:1']
    parameters: {task_dist_mode: HOST-BOUND, pod_id: item, vtask_role: head, vtask_size: 3}
  work:
    run: if [ $HOST_NAME = n2 ]; then touch hung; ./await go; else ./await hung; fi; echo $1 >> done
    slots: ['n1:1', 'n2:1']
    parameters: {task_dist_mode: HOST-BOUND, pod_id: item, vtask_role: tail}
";

#[test]
fn a_hung_attempt_is_named_and_the_items_behind_it_finish_elsewhere() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let app = fleet.run(PIPELINE, &numbers(20));
    fleet.wait_for_lines("done", 19);
    fleet.wait_for_reason(app, "s on host n2, where");
    wait_until("the event", || fleet.on(app, "event list").contains("it may hang"));
    let report = fleet.on(app, "app report");
    assert_contains(&report, "Overdue: 1 task of work: task");
    assert!(!report.contains(" left."), "{report}");
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(sorted_lines(&fleet.read("done")), sorted_lines(&numbers(20).replace(' ', "\n")));
}
