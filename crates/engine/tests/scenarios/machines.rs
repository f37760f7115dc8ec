//! Health and records follow the machine, whatever name it joins under.

use crate::harness::*;
use crate::sick_hosts::{pipeline, quarantine_n1};

fn two_nodes() -> Scenario {
    Scenario::new(&["h0", "n1 cpu=2 slurm_node=rack1", "n2 cpu=2 slurm_node=rack2"])
}

#[test]
fn a_quarantine_stays_with_the_machine_and_not_with_its_name() {
    let mut s = two_nodes();
    let app = quarantine_n1(&mut s);
    s.lose("n1");
    s.join("n1 cpu=2 slurm_node=rack3");
    s.restart();
    s.join("n3 cpu=2 slurm_node=rack1");
    s.add(app, "d e f");
    assert_eq!(s.running(), "d@n1 e@n2");
}

#[test]
fn a_machine_that_returns_under_another_name_or_its_own_is_still_quarantined() {
    for name in ["n1", "n3"] {
        let mut s = two_nodes();
        let app = quarantine_n1(&mut s);
        s.lose("n1");
        s.join(&format!("{name} cpu=2 slurm_node=rack1"));
        s.add(app, "d e");
        assert_eq!(s.running(), "d@n2");
    }
}

#[test]
fn a_new_machine_does_not_inherit_a_slots_error() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    let app = s.submit(&pipeline(1, ""), "");
    s.add(app, "a");
    s.end_slot("work@n1", SlotEnd::Failed("no image".into()));
    s.lose("n1");
    s.join("n1 cpu=2");
    s.finish_and_emit("a", "work:x");
    assert_eq!(s.running(), "x@n1");
}

#[test]
fn events_name_the_machine() {
    let mut s = two_nodes();
    quarantine_n1(&mut s);
    s.lose("n1");
    assert_eq!(s.events("quarantine")[0], "host n1 is quarantined for module work (machine rack1)");
    let of_n1 = Vec::from_iter(s.events("host").into_iter().filter(|text| text.contains("n1")));
    assert_eq!(of_n1, ["host n1 has joined (machine rack1)", "host n1 is lost: its agent has stopped (machine rack1)"]);
}
