//! `plan` and `simulate` on three hosts in one zone, two web replicas and a batch job.

use crate::support::*;
use serde_json::json;

const FILES: &str = "--hosts hosts.csv --requests requests.csv --out out.csv";

fn example(spread: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("hosts.csv", "name,cpu,mem_gb,label.zone\na,4,8,east\nb,4,8,east\nc,4,8,east\n");
    let web = format!("1,2,web,{spread}");
    sandbox.write("requests.csv", format!("name,cpu,mem_gb,group,spread\nweb-a,{web}\nweb-b,{web}\nbatch,2,4,,\n"));
    sandbox
}

#[test]
fn one_host_suffices_and_two_when_the_replicas_must_be_apart() {
    for (spread, hosts) in [("", 1), ("host", 2)] {
        let sandbox = example(spread);
        let plan = sandbox.scalebox(format!("plan {FILES} --json")).json();
        assert_eq!(json!([plan["hosts_used"], plan["lower_bound"], plan["optimal"]]), json!([hosts, hosts, true]));
        let simulation = sandbox.scalebox(format!("simulate {FILES} --json")).json();
        assert_eq!(simulation["policies"][0]["hosts_used"], hosts);
        assert!(sandbox.read("out.csv").starts_with("name,host,gpus\nweb-a,a,\nweb-b,"));
        assert!(!sandbox.has_server());
    }
}

#[test]
fn one_zone_cannot_keep_the_replicas_apart() {
    let sandbox = example("zone");
    let refused = sandbox.scalebox(format!("plan {FILES} --json")).exits(1);
    assert_contains(&refused.stdout, r#""proved_impossible":true"#);
    assert_contains(&refused.stderr, "zone");
    assert_contains(&sandbox.scalebox(format!("simulate {FILES}")).ok(), "rejects web-b");
    assert_contains(&sandbox.read("out.csv"), "\nweb-b,,\n");
}

#[test]
fn room_that_is_split_over_hosts_is_called_fragmentation() {
    let sandbox = example("");
    sandbox.write("hosts.csv", "name,cpu,mem_gb\na,4,8\nb,4,8\n");
    sandbox.write("requests.csv", "name,cpu,mem_gb,host\ncache,0,8,a\nsolver,4,0,b\nbatch,2,4,\n");
    assert_contains(&sandbox.scalebox(format!("simulate {FILES}")).ok(), "fragmentation");
}

#[test]
fn a_column_of_notes_is_passed_over_and_named() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts.csv", "name,cpu,notes\nbig,4,fan is loud\n");
    sandbox.write("requests.csv", "name,cpu,owner\nweb,1,ann\n");
    for command in ["plan", "simulate"] {
        let line = format!("{command} --hosts hosts.csv --requests requests.csv --out out.csv");
        let said = sandbox.scalebox(&line).exits(0).stderr;
        assert_contains(&said, "hosts.csv: the column `notes` is passed over");
        assert_contains(&said, "requests.csv: the column `owner` is passed over");
        assert_contains(&sandbox.read("out.csv"), "web,big");
    }
}
