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
    sandbox.app(
        r#"
        modules:
          compress:
            run: gzip -c $1 > $1.gz && echo $1 >> $WORK_DIR/removed-files.txt
            parameters: {sync_outputs: no}
        "#,
    );
    sandbox.shell("cd $SCALEBOX_HOME && echo data > input && sync input .").ok();
    sandbox.shell("scalebox run --wait $SCALEBOX_HOME/input && test ! -e $SCALEBOX_HOME/input").ok();
    assert_eq!(disk.lose_power().shell("zcat $SCALEBOX_HOME/input.gz").ok(), "data\n");
}

#[test]
fn an_input_is_deleted_though_its_host_has_booted_again_since_the_task() {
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
    wait_until("the deletion", || !input.exists());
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

/// A second disk at `data`, which holds neither the home nor the tasks' directory. Its file lies on a small file
/// system of its own, so a test can freeze or fill what is beneath it. Only its `shell` sees either.
struct DataDisk<'a> {
    sandbox: &'a Sandbox,
    holder: Process,
}

impl<'a> DataDisk<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        let mount = "mkdir base data && truncate -s 48M base.img && mkfs.ext4 -q base.img && mount -o loop base.img base &&
            truncate -s 256M base/disk && mkfs.ext4 -q -J size=4 -N 2048 base/disk && mount -o loop,commit=600 base/disk data &&
            echo ready && exec cat";
        let mut holder = sandbox.program("unshare").arg("--mount").arg("bash").arg("-c").arg(mount).spawn();
        wait_until("the disk", || {
            assert!(holder.is_running(), "cannot mount a disk: {}", holder.stderr());
            !holder.stdout().is_empty()
        });
        Self { sandbox, holder }
    }

    fn shell(&self, line: &str) -> Call {
        let enter = self.sandbox.program("nsenter").arg(format!("--target={}", self.holder.pid()));
        ["--mount", "--wd", "bash", "-c", line].iter().fold(enter, Call::arg)
    }

    /// Runs `line` in what a power loss would leave of the disk now.
    fn after_power_loss(&self, line: &str) -> String {
        let copy = "until cp --sparse=always base/disk copy && cmp -s base/disk copy; do :; done; mkdir -p copy.d";
        self.shell(&format!(
            "{copy}; unshare --mount sh -ec 'mount -o loop copy copy.d; cd copy.d; eval \"$0\"' \"$0\""
        ))
        .arg(line)
        .ok()
    }

    fn freeze(&self) {
        self.shell("fsfreeze --freeze base").ok();
    }

    fn thaw(&self) {
        self.shell("fsfreeze --unfreeze base").run();
    }
}

impl Drop for DataDisk<'_> {
    fn drop(&mut self) {
        self.thaw();
    }
}

/// The first result of a slot is synced as a precaution, so each change is made by the last of several tasks.
#[test]
fn every_kind_of_change_is_on_the_disk_when_its_task_has_succeeded() {
    let sandbox = Sandbox::new();
    let disk = DataDisk::new(&sandbox);
    disk.shell("cd data && echo old | tee a b c d e > /dev/null && sync --file-system .").ok();
    let declare = "echo data/x/y/z >> $WORK_DIR/output-files.txt";
    for (change, check, expected) in [
        ("seq 3 > data/new", "cat new", "1\n2\n3\n"),
        (&format!("mkdir -p data/x/y; echo whole > data/x/y/z; {declare}"), "cat x/y/z", "whole\n"),
        ("echo new | dd of=data/a conv=notrunc status=none", "cat a", "new\n"),
        ("mv data/b data/moved", "cat moved", "old\n"),
        ("rm data/c", "test -e c || echo gone", "gone\n"),
        ("ln $1 data/linked", "cat linked", "old\n"),
        ("touch data/done", "ls done", "done\n"),
        ("(echo late > data/late) &", "cat late", "late\n"),
    ] {
        sandbox.script("change", &format!("case $1 in data/d) {change}\n;; esac"));
        disk.shell("printf '1\\n2\\ndata/d\\n' | scalebox run --wait --slots 1 -- ./change").ok();
        assert_eq!(disk.after_power_loss(check), expected, "{change}");
    }
}

#[test]
fn what_a_resident_script_writes_through_a_child_is_on_the_disk() {
    let sandbox = Sandbox::new();
    let disk = DataDisk::new(&sandbox);
    disk.shell("echo 0 > data/last && sync --file-system data").ok();
    let serve = r#"exec 4<> data/last
        jq --unbuffered -r '"\(.id) \(.body)"' |
        while read -r id body; do echo $body >&4; echo "{\"id\": $id, \"code\": 0}" >&3; done"#;
    sandbox.script("serve", serve);
    sandbox.app("modules: {work: {run: ./serve, slots: [h0], parameters: {resident: yes}}}");
    disk.shell("seq 5 | scalebox run --wait").ok();
    assert_eq!(disk.after_power_loss("cat last"), "1\n2\n3\n4\n5\n");
}

#[test]
fn while_a_disk_hangs_its_slot_goes_on_and_only_its_results_wait() {
    let sandbox = Sandbox::new();
    let disk = DataDisk::new(&sandbox);
    // The file system must not need its disk to take the writes.
    disk.shell("cd data && echo 0 | tee 1 2 3 4 5 6 > /dev/null && sync --file-system .").ok();
    sandbox.script("write", "yes | head -c 9000 >> data/$1; echo $1 >> ran");
    sandbox.app("modules: {work: {run: ./write $1, slots: [h0], parameters: {rerun: never}}}");
    disk.freeze();
    let app = disk.shell("seq 3 | scalebox run").app_id();
    wait_until("the slot's last task", || sandbox.read("ran") == "1\n2\n3\n");
    wait_until("the reason", || sandbox.scalebox("explain").ok().contains("once what they wrote is on disk"));
    assert_eq!(column(&sandbox.tasks(app), "status"), ["running"; 3]);

    disk.shell("seq 3 | scalebox run --wait -- touch elsewhere-{}").ok();
    disk.shell("seq 4 6 | scalebox run --wait --sync-outputs no -- ./write").ok();
    sandbox.scalebox(format!("task cancel {}", sandbox.tasks(app)[0]["id"])).ok();
    sandbox.wait_for_tasks(app, "cancelled", 1);

    disk.thaw();
    sandbox.wait_for_tasks(app, "succeeded", 2);
    assert_eq!(disk.after_power_loss("cat 2 3 | wc -c"), "18004\n");
}

#[test]
fn a_task_fails_if_the_disk_refuses_what_it_wrote() {
    for declaration in ["", "echo data/big >> $WORK_DIR/output-files.txt"] {
        let sandbox = Sandbox::new();
        let disk = DataDisk::new(&sandbox);
        // More than there is room for beneath the disk.
        sandbox.script("write", &format!("head -c 60M /dev/zero | tr '\\0' x > data/big; {declaration}"));
        let app = disk.shell("echo 1 | scalebox run --wait -- ./write").exits(1).app_id();
        let shown = sandbox.scalebox(format!("task show {}", sandbox.tasks(app)[0]["id"])).ok();
        assert_contains(&shown, "sync_failed");
        assert_contains(&shown, "could not be put on disk");
    }
}
