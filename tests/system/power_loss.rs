//! The machine loses power. Its disk is a file, and a copy of that file holds only what had been synced.

use crate::namespace::Namespace;
use crate::support::*;

/// An ext4 file system on the sandbox's home.
struct Disk<'a>(&'a Sandbox);

impl<'a> Disk<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        sandbox.shell("mkdir $SCALEBOX_HOME && truncate -s 128M disk && mkfs.ext4 -q disk").ok();
        let disk = Self(sandbox);
        disk.mount();
        disk
    }

    fn mount(&self) {
        self.0.shell("mount -o loop,commit=600 disk $SCALEBOX_HOME && chmod 700 $SCALEBOX_HOME").ok();
    }

    /// Gives the machine after its next boot.
    fn lose_power(&self) -> Namespace<'a> {
        wait_until("every process to end", || self.0.processes().into_iter().map(kill).count() == 0);
        self.0.shell("cp --sparse=always disk synced && umount --lazy $SCALEBOX_HOME && mv synced disk").ok();
        self.mount();
        let machine = Namespace::new(self.0);
        machine.shell("cd /proc/sys/kernel/random && cat uuid > $0/boot && mount --bind $0/boot boot_id").ok();
        machine
    }
}

impl Drop for Disk<'_> {
    fn drop(&mut self) {
        self.0.shell("umount --lazy $SCALEBOX_HOME").run();
    }
}

#[test]
fn what_was_acknowledged_is_there_and_nothing_doubles() {
    let sandbox = Sandbox::new();
    let disk = Disk::new(&sandbox);
    sandbox.app(
        r#"
        modules:
          first: {run: 'scalebox semaphore increment count && scalebox task add --sink-module second $1'}
          second: {run: 'echo $1'}
        "#,
    );
    sandbox.scalebox("run").ok();
    sandbox.scalebox("semaphore create --app-id 1 count 0").ok();
    let add = |round: u32| format!("for n in $(seq {round}00 {round}39); do scalebox task add --app-id 1 $n; done");
    sandbox.shell(&add(1)).ok();
    disk.lose_power().shell(&add(2)).ok();

    let machine = disk.lose_power();
    machine.shell("scalebox app wait --timeout 60").ok();
    let bodies: Vec<_> = (100..140).chain(200..240).map(|number| number.to_string()).collect();
    assert_eq!(sorted_lines(&machine.shell("scalebox app output --module second").ok()), bodies);
    assert_eq!(machine.shell("scalebox semaphore get count").ok(), "80\n");
}

#[test]
fn a_vtask_does_not_go_on_with_files_that_were_never_synced() {
    let sandbox = Sandbox::new();
    let disk = Disk::new(&sandbox);
    sandbox.app(
        r#"
        modules:
          fetch:
            run: echo "data of $1" > $VTASK_DIR/item && scalebox task add --sink-module use $1
            slots: [h0]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
          use:
            run: touch waiting; until [ -e go ]; do sleep 0.05; done; cat $VTASK_DIR/item
            slots: [h0]
            parameters: {vtask_role: tail, task_dist_mode: HOST-BOUND}
        "#,
    );
    // The agent's own files are as old as on a machine in use.
    sandbox.shell("scalebox run --wait -- true <<< warm && sync --file-system $SCALEBOX_HOME").ok();
    sandbox.scalebox("run one").ok();
    wait_until("the second stage", || sandbox.path("waiting").exists());

    let machine = disk.lose_power();
    sandbox.write("go", "");
    machine.shell("scalebox app wait --timeout 60").ok();
    assert_eq!(machine.shell("scalebox app output --module use").ok(), "data of one\n");
    assert_contains(&machine.shell("scalebox event list").ok(), "host h0 was lost");
}
