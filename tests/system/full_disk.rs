//! The state disk fills up, and has room again.

use crate::namespace::Namespace;
use crate::support::*;

#[test]
fn writes_are_refused_reads_work_and_all_goes_on_when_space_returns() {
    let sandbox = Sandbox::new();
    let machine = Namespace::new(&sandbox);
    machine.mount_tmpfs(&sandbox.home(), "8m");
    let scalebox = |arguments: &str| machine.shell(&format!("scalebox {arguments}"));
    sandbox.app(
        r#"
        modules:
          work:
            slots: ["h0:2"]
            run: |
              echo $1 >> starts; until [ -e go ]; do sleep 0.05; done; echo $1 >> released
              scalebox task add --sink-module next $1
              [ $1 = 1 ] || scalebox semaphore increment count
          next: {run: 'true'}
        "#,
    );
    scalebox("run").stdin(numbers(10).replace(' ', "\n")).ok();
    scalebox("semaphore create --app-id 1 count 0").ok();
    wait_until("two tasks to start", || sandbox.read("starts").lines().count() == 2);

    assert_contains(&machine.shell("cat /dev/zero > $SCALEBOX_HOME/filler").fails(1), "No space left");
    let large_value = "x".repeat(100_000);
    // The store may have some room of its own left. This gives the number of values that it holds by then.
    let write_until_refused = |held: usize| {
        let set = |number| (number, scalebox(&format!("global set g{number} {large_value}")).run());
        let (accepted, refused) = (held..200).map(set).find(|(_, ended)| ended.code != 0).unwrap();
        assert_contains(&refused.stderr, "disk is full");
        accepted
    };
    let mut accepted = write_until_refused(0);
    sandbox.write("go", "");
    wait_until("two tasks to go on", || sandbox.read("released").lines().count() >= 2);

    for has_crashed in [false, true] {
        if has_crashed {
            kill(scalebox("status --json").json()["server"]["pid"].as_u64().unwrap() as u32);
        }
        accepted = write_until_refused(accepted);
        assert_eq!(scalebox("task list --json --module work").rows().len(), 10);
        assert_eq!(scalebox("global ls --json").rows().len(), accepted);
        assert_contains(&scalebox("explain").ok(), "disk is full");
    }

    machine.shell("rm $SCALEBOX_HOME/filler").ok();
    scalebox("app wait --timeout 60").ok();
    assert_eq!(table(&scalebox("task list --json").rows(), "attempts"), ["1"; 20]);
    assert_eq!(scalebox("semaphore get count").ok(), "9\n");
    scalebox("server stop").ok();
}

#[test]
fn a_server_starts_on_a_full_disk_and_a_slot_that_found_no_room_tries_again() {
    let sandbox = Sandbox::new();
    let machine = Namespace::new(&sandbox);
    machine.mount_tmpfs(&sandbox.home(), "8m");
    let scalebox = |arguments: &str| machine.shell(&format!("scalebox {arguments}"));
    sandbox.app("modules: {work: {slots: [h0], run: 'true'}}");
    scalebox("run --wait a").ok();
    scalebox("server stop").ok();
    machine.shell("cat /dev/zero > $SCALEBOX_HOME/filler").fails(1);
    assert_eq!(table(&scalebox("task list --json").rows(), "body status"), ["a succeeded"]);
    machine.shell("rm $SCALEBOX_HOME/filler").ok();

    wait_until("writes to work", || scalebox("task add --app-id 1 b").run().code == 0);
    scalebox("app wait --timeout 60").ok();
    let slots = sandbox.home().join("agent/slots");
    machine.mount_tmpfs(&slots, "64k");
    machine.shell("cat /dev/zero > $SCALEBOX_HOME/agent/slots/filler").fails(1);
    scalebox("run c").ok();
    wait_until("the slot to find no room", || scalebox("explain").ok().contains("No space left"));
    machine.shell("rm $SCALEBOX_HOME/agent/slots/filler").ok();
    scalebox("app wait --timeout 60").ok();
    scalebox("server stop").ok();
}

/// The disk has room for two items. Three bad inputs fail once they have written all that they reserved.
#[test]
fn items_never_fill_a_small_scratch_disk_and_bad_inputs_do_not_shut_it() {
    let sandbox = Sandbox::new();
    let machine = Namespace::new(&sandbox);
    machine.mount_tmpfs(&sandbox.home().join("scratch"), "30m");
    sandbox.app(
        r#"
        modules:
          stage:
            slots: ["h0:4"]
            run: head -c 4M /dev/zero > $VTASK_DIR/raw; scalebox task add --sink-module work $1
            parameters: {vtask_role: head, free_space_gb: {"((@p:scratch_dir))": 0.001}, task_disk_gb: 0.0118}
          work:
            slots: ["h0:8"]
            run: head -c 8M /dev/zero > $VTASK_DIR/cube; echo $1 >> written; [[ $1 != bad* ]]
            parameters: {vtask_role: tail, quarantine: no}
        "#,
    );
    let items = "bad1 bad2 a b bad3 c d e f g h".replace(' ', "\n");
    machine.shell("scalebox run --wait --timeout 60").stdin(&items).fails(1);
    let failed = machine.shell("scalebox task list --status failed --json").rows();
    assert_eq!(sorted_lines(&table(&failed, "body").join("\n")), ["bad1", "bad2", "bad3"]);
    assert_eq!(sorted_lines(&sandbox.read("written")), sorted_lines(&items));
    machine.shell("scalebox server stop").ok();
}
