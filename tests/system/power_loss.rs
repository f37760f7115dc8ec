//! The machine loses power. Its disk is a file, and a copy of that file holds only what had been synced.

use crate::namespace::Namespace;
use crate::support::*;

const ANOTHER_BOOT: &str =
    "cat /proc/sys/kernel/random/uuid > boot && mount --bind boot /proc/sys/kernel/random/boot_id";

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
        // Another test may sync every disk meanwhile.
        self.0.shell("until cp --sparse=always disk synced && cmp -s disk synced; do :; done").ok();
        self.0.shell("umount --lazy $SCALEBOX_HOME && mv synced disk").ok();
        self.mount();
        let machine = Namespace::new(self.0);
        machine.shell(ANOTHER_BOOT).ok();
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
fn an_input_is_deleted_only_once_what_was_made_of_it_is_on_the_disk() {
    let sandbox = Sandbox::new();
    let disk = Disk::new(&sandbox);
    sandbox.app("modules: {compress: {run: 'gzip -c $1 > $1.gz && echo $1 >> $WORK_DIR/removed-files.txt'}}");
    sandbox.shell("cd $SCALEBOX_HOME && echo data > input && sync input .").ok();
    sandbox.shell("scalebox run --wait $SCALEBOX_HOME/input && test ! -e $SCALEBOX_HOME/input").ok();
    assert_eq!(disk.lose_power().shell("zcat $SCALEBOX_HOME/input.gz").ok(), "data\n");
}

#[test]
fn an_input_stays_if_its_host_boots_again_before_it_has_synced() {
    let mut fleet = Fleet::with_server_options("--host-timeout 600", &["n1"]);
    let input = fleet.write("input", "data");
    let yaml = r#"
        modules:
          head:
            run: echo $PWD/input >> $WORK_DIR/removed-files.txt && scalebox task add --sink-module tail $1
            slots: [n1]
            parameters: {vtask_role: head}
          tail:
            run: touch waiting; ./await go
            slots: [h0]
            parameters: {vtask_role: tail}
        "#;
    let app = fleet.run(yaml, "one");
    wait_until("the tail", || fleet.path("waiting").exists());
    fleet.agent_of("n1").kill();
    fleet.release("go");
    fleet.wait_for_tasks(app, "succeeded", 2);

    let agent = format!("{ANOTHER_BOOT} && exec scalebox agent --name n1");
    let _agent = (fleet.program("unshare").arg("--mount").arg("bash").arg("-c").arg(agent))
        .env("SCALEBOX_HOME", fleet.agent_home("n1"))
        .env("SCALEBOX_JOIN", fleet.scalebox("server join-token").ok().trim())
        .spawn();
    fleet.wait_for_host("n1", "up");
    fleet.finish(app, 0);
    assert_contains(
        &fleet.on(app, "event list --json"),
        &format!("not deleted: 1, beginning with {}", input.display()),
    );
    assert!(input.exists());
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
