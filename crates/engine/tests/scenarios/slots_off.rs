//! `slot set-status` and `initial_slot_status`.

use crate::harness::*;

fn slots(s: &mut Scenario, app: AppId) -> Vec<(SlotId, SlotStatus)> {
    let Reply::Slots(slots) = s.query(Query::Slots(Some(app))) else { panic!("no list") };
    slots.into_iter().map(|slot| (slot.id, slot.status)).collect()
}

fn switch(s: &mut Scenario, app: AppId, number: usize, is_off: bool) {
    let slot = slots(s, app)[number].0;
    s.change(Change::SwitchSlot { slot, is_off });
}

#[test]
fn slots_that_start_off_take_no_task_until_one_is_turned_on() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {slots: [h0, n1], parameters: {initial_slot_status: OFF}}", "a b");
    s.restart();
    let listed = slots(&mut s, app);
    assert_eq!((s.slots(), listed[1].1), ("".into(), SlotStatus::Off));
    assert!(s.waits(app).contains(&Wait::SlotOff { slot: listed[1].0 }));
    switch(&mut s, app, 1, false);
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_slot_that_is_turned_off_finishes_its_task_and_takes_no_more() {
    for keys in ["slots: [h0]", "parameters: {max_per_host: 1}"] {
        let mut s = Scenario::new(&["h0"]);
        let app = s.submit(&format!("work: {{{keys}}}"), "a b c d");
        s.finish("a");
        switch(&mut s, app, 0, true);
        assert_eq!((s.running(), s.stopping(), s.prefetched()), ("b@h0".into(), "".into(), "".into()));
        s.finish("b");
        s.advance(60 * SECOND);
        assert_eq!((s.counts(app), s.slots()), ("2 succeeded, 2 ready".into(), "".into()));
        switch(&mut s, app, 0, false);
        s.run_to_rest();
        assert_eq!(s.counts(app), "4 succeeded");
    }
}

#[test]
fn a_host_whose_slots_are_off_holds_nobody_back_and_starts_level() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    let app = s.submit("work: {slots: [n], parameters: {initial_slot_status: OFF, node_progress_gap: 1}}", "a b c");
    switch(&mut s, app, 0, false);
    s.run_to_rest();
    assert_eq!(s.counts(app), "3 succeeded");
    switch(&mut s, app, 1, false);
    assert_eq!(s.semaphore(app, "node_progress:work:n2"), 3);
}
