//! Items on hosts that are alive but fail them, and moves by hand.

use crate::support::*;

/// Each item is staged in `VTASK_DIR`, and `work` runs beside it.
pub fn pipeline(work: &str) -> String {
    format!(
        r#"
        modules:
          stage:
            slots: ["n[0-9]"]
            run: echo $1 $HOST_NAME >> staged; echo $1 > $VTASK_DIR/raw; scalebox task add --sink-module work $1
            parameters: {{task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: head, vtask_size: 2}}
          work:
            slots: ["n[0-9]"]
            run: {work}; cat $VTASK_DIR/raw >> done
            parameters: {{task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: tail}}
        "#
    )
}

#[test]
fn every_item_succeeds_though_one_of_three_hosts_fails_them_all() {
    let fleet = Fleet::new(&["n1", "n2", "n3"]);
    // The good hosts hold still until the bad one has had enough items to show what it is.
    let work = "if [ $HOST_NAME = n1 ]; then echo $1 >> failed; exit 3; fi; ./await go";
    let app = fleet.run(&pipeline(work), &numbers(20));
    fleet.wait_for_lines("failed", 3);
    fleet.release("go");
    fleet.finish(app, 0);
    let mut done: Vec<usize> = fleet.lines("done").iter().map(|item| item.parse().unwrap()).collect();
    done.sort();
    assert_eq!(done, Vec::from_iter(1..=20));
    assert_contains(&fleet.on(app, "event list"), "host n1 is quarantined for module work");
}

#[test]
fn an_item_that_finds_its_hosts_disk_full_moves_at_once() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let app = fleet.run(&pipeline("test $HOST_NAME = n2 || echo x > /dev/full"), r#"a,{"to_host":"n1"}"#);
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("staged"), ["a n1", "a n2"]);
}

#[test]
fn drain_with_move_starts_the_head_again_once_the_old_task_has_ended() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let work = "test $HOST_NAME = n2 || { trap './await end; echo ended >> staged' TERM; echo > held; ./await never; }";
    let yaml = pipeline(work).replace("vtask_role: tail", "vtask_role: tail, grace_seconds: 600");
    let app = fleet.run(&yaml, r#"a,{"to_host":"n1"}"#);
    fleet.wait_for_file("held");
    fleet.scalebox("host drain --move n1").ok();
    fleet.wait_for_reason(app, "vtask 1 restarts from its head once");
    fleet.release("end");
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("staged"), ["a n1", "ended", "a n2"]);
}

#[test]
fn a_restart_takes_a_failed_item_to_another_host_and_records_name_the_machine() {
    let mut fleet = Fleet::new(&["n2"]);
    fleet.join("n1", "--label slurm_node=rack1");
    let app = fleet.run(&pipeline("test $HOST_NAME = n2"), r#"a,{"to_host":"n1"}"#);
    fleet.finish(app, 1);
    assert_eq!(fleet.record(2)["machine"], "rack1");
    fleet.on(app, "vtask retry --restart 1");
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("staged"), ["a n1", "a n2"]);
    assert_contains(&fleet.scalebox("vtask retry --restart 1").fails(1), "succeeded already");

    assert_eq!(fleet.scalebox("host show n1 --json").json()["machine"], "rack1");
    let report = fleet.scalebox("app report --json").json();
    assert!(table(report["hosts"].as_array().unwrap(), "module host machine").contains(&"work n1 rack1".into()));
    assert_contains(&fleet.on(app, "app report"), "rack1");
}
