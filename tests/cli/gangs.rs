//! Gangs on real processes: what members are told, how they reach each other, and how they end.

use crate::placement::{fleet_of, module};
use crate::support::*;

const ONE_CPU: &str = "--resource cpu=1";

fn three_hosts() -> Fleet {
    fleet_of(&[("n1", ONE_CPU), ("n2", ONE_CPU), ("n3", ONE_CPU)])
}

#[test]
fn members_know_their_places_and_see_the_devices_of_their_host() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2 --resource gpu=2"), ("n2", "--resource cpu=1 --resource gpu=1")]);
    let run = "echo $GANG_RANK/$GANG_SIZE $RANK/$WORLD_SIZE $LOCAL_RANK $HOST_NAME $CUDA_VISIBLE_DEVICES >> seen; \
               echo $MASTER_ADDR:$MASTER_PORT >> masters; echo of $RANK";
    let app = fleet.run(&module(run, "gang: 3, slot_req.gpu: 1"), "a");
    fleet.finish(app, 0);
    assert_eq!(sorted_lines(&fleet.read("seen")), ["0/3 0/3 0 n1 0,1", "1/3 1/3 1 n1 0,1", "2/3 2/3 0 n2 0"]);
    let masters = fleet.lines("masters");
    assert!(masters.iter().all(|it| *it == masters[0] && it.parse::<std::net::SocketAddr>().unwrap().port() > 0));
    assert_eq!(fleet.on(app, "app output"), "of 0");
    assert_eq!(fleet.record(1)["stderr"], "--- member 1 on n1 ---\nof 1\n--- member 2 on n2 ---\nof 2\n");
}

#[test]
fn a_member_that_fails_ends_the_others_and_is_named() {
    let fleet = three_hosts();
    let run = "echo $$ >> pids; [ $RANK = 2 ] || exec sleep 600; ./await go; echo broken >&2; exit 7";
    let app = fleet.run(&module(run, "gang: 3"), "a");
    let pids = fleet.wait_for_lines("pids", 3);
    let slots = fleet.list(app, "slot list");
    assert_eq!(table(&slots, "task gang_rank"), ["1 0", "1 1", "1 2"]);
    fleet.release("go");
    fleet.finish(app, 1);
    assert!(pids.iter().all(|pid| !is_alive(pid.parse().unwrap())));
    assert_eq!(fleet.table(app, "code attempts"), ["7 1"]);
    let record = fleet.record(1).to_string();
    assert!(record.contains("member 2 of the gang, on n3") && record.contains("broken"), "{record}");
}

#[test]
fn the_first_member_runs_commands_in_the_others_slots() {
    let fleet = three_hosts();
    let run = "for member in $(cat $GANG_HOSTFILE); do scalebox gang exec $member 'echo $GANG_RANK $HOST_NAME >> seen'; done; \
               scalebox gang exec member-2 exit 9 || echo $? >> seen; scalebox gang exec n9 true 2>> seen || true";
    let app = fleet.run(&module(run, "gang: 3, gang_start: first"), "a");
    fleet.finish(app, 0);
    let seen = fleet.lines("seen");
    assert_eq!(seen[..4], ["0 n1", "1 n2", "2 n3", "9"]);
    assert_contains(&seen[4], "`n9` is no member");
}

#[test]
fn a_gang_outlives_its_server() {
    let mut fleet = three_hosts();
    let run = "scalebox gang exec member-1 'echo up >> log; ./await go; echo done >> log'";
    let app = fleet.run(&module(run, "gang: 3, gang_start: first"), "a");
    fleet.wait_for_lines("log", 1);
    fleet.restart_server();
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(
        (fleet.lines("log"), fleet.table(app, "attempts")),
        (vec!["up".into(), "done".into()], vec!["1".into()])
    );
}

#[test]
fn member_0_owns_the_outputs_and_a_gang_that_is_up_to_date_is_skipped_whole() {
    let fleet = three_hosts();
    fleet.write("data", "in\n");
    let yaml = r#"modules:
  m:
    for_each: once
    inputs: [data]
    outputs: [out/result]
    run: echo $RANK $output >> ran; [ $RANK != 0 ] || cat $input > $output
    parameters: {gang: 3}"#;
    for cause in ["exit", "cached"] {
        let app = fleet.run(yaml, "");
        fleet.finish(app, 0);
        assert_eq!(fleet.table(app, "cause"), [cause]);
    }
    assert_eq!(sorted_lines(&fleet.read("ran")), ["0 out/result", "1 out/result", "2 out/result"]);
    assert_eq!(fleet.read("out/result"), "in\n");
}

#[test]
fn a_gang_whose_input_is_missing_fails_and_names_it() {
    let fleet = three_hosts();
    let app = fleet.run("modules: {m: {inputs: ['{}'], run: 'true', parameters: {gang: 3}}}", "");
    fleet.on(app, "task add absent");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "code attempts"), ["125 1"]);
    assert_contains(&fleet.record(1)["message"].to_string(), "absent");
}

#[test]
fn commands_in_other_members_have_the_fields_and_do_not_keep_the_task_from_being_skipped() {
    let fleet = three_hosts();
    let yaml = r#"modules:
  m:
    for_each: {sample: [x]}
    outputs: ["out/{sample}"]
    run: scalebox gang exec $(tail -1 $GANG_HOSTFILE) 'echo $RANK $sample > $output'
    parameters: {gang: 2, gang_start: first}"#;
    for cause in ["exit", "cached"] {
        let app = fleet.run(yaml, "");
        fleet.finish(app, 0);
        assert_eq!((fleet.table(app, "cause"), fleet.read("out/x")), (vec![cause.into()], "1 x\n".into()));
    }
}

#[test]
fn a_member_that_ends_after_member_0_decides_what_becomes_of_the_outputs() {
    let mut fleet = three_hosts();
    let yaml = r#"modules:
  m:
    for_each: once
    outputs: [result]
    run: if [ $RANK = 0 ]; then echo half > result; echo $$ > pid; else echo up > other; ./await go; exit $(cat code); fi
    parameters: {gang: 2}"#;
    for (code, restarts) in [(1, false), (1, true), (0, true)] {
        fleet.shell(&format!("rm -f go pid other; echo {code} > code")).ok();
        let app = fleet.run(yaml, "");
        fleet.wait_for_lines("other", 1);
        let pid = fleet.wait_for_lines("pid", 1)[0].parse().unwrap();
        wait_until("member 0 to exit", || !is_alive(pid));
        if restarts {
            fleet.restart_server();
        }
        fleet.release("go");
        fleet.finish(app, code);
        assert_eq!(fleet.table(app, "code attempts"), [format!("{code} 1")]);
        assert_eq!(fleet.path("result").exists(), code == 0);
    }
}
