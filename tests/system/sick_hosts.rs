//! A node-local pipeline on three hosts, one of whose scratch disks is too small for an item.

use crate::support::*;

#[test]
fn every_item_succeeds_though_one_hosts_disk_keeps_filling() {
    let fleet = Fleet::new(&["n2", "n3"]);
    let mount = r#"mkdir -p "$SCALEBOX_HOME/scratch" && mount -t tmpfs -o size=3m tmpfs "$SCALEBOX_HOME/scratch""#;
    let agent = fleet.shell(&format!("exec unshare -rm sh -c '{mount} && exec scalebox agent --name n1'"));
    let token = fleet.scalebox("server join-token").ok();
    let _agent = agent.env("SCALEBOX_HOME", fleet.agent_home("n1")).env("SCALEBOX_JOIN", token.trim()).spawn();
    wait_until("n1 to join", || fleet.scalebox("host list --json").rows().len() == 4);
    let yaml = r#"
        modules:
          stage:
            slots: ["n[123]"]
            run: head -c 2000000 /dev/zero > $VTASK_DIR/raw; scalebox task add --sink-module work $1
            parameters: {task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: head, vtask_size: 2}
          work:
            slots: ["n[123]"]
            run: cp $VTASK_DIR/raw $VTASK_DIR/out; stat -c %s $VTASK_DIR/out >> done
            parameters: {task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: tail}
        "#;
    let app = fleet.run(yaml, &format!(r#"first,{{"to_host":"n1"}} {}"#, numbers(19)));
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("done"), ["2000000"; 20]);
    assert_contains(&fleet.on(app, "event list"), "found a disk full on host n1");
}
