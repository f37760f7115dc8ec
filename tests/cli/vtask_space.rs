//! The disk space of vtasks: reservations for an item's whole life, and kept directories that give way.

use crate::support::*;

/// An item writes 4 MiB in `stage` and 8 more in `work`, and the quota is 30. `work` holds still until its `go-` file
/// or `go` exists, and an item named `bad…` fails before it writes.
const APP: &str = r#"
    modules:
      stage:
        slots: ["n1:2"]
        parameters: {vtask_role: head, dir_quota_gb: {"((@p:scratch_dir))": 0.029296875}, task_disk_gb: 0.01171875}
        run: truncate -s 4M $VTASK_DIR/$1; echo $1 >> staged; scalebox task add --sink-module work $1
      work:
        slots: ["n1:8"]
        parameters: {vtask_role: tail, quarantine: no}
        run: |
          if [[ $1 = bad* && ! -e mended ]]; then exit 1; fi
          echo $1 >> held
          until [ -e go ] || [ -e go-$1 ]; do sleep 0.05; done
          truncate -s 8M $VTASK_DIR/cube
          { find $VTASK_DIR/../.. -type f -printf '%s\n' || true; } | awk '{sum += $1} END {print sum / 2^20}' >> sizes
    "#;

fn fleet() -> Fleet {
    let mut fleet = Fleet::new(&[]);
    fleet.join("n1", "--resource cpu=16");
    fleet
}

fn scratch_files(fleet: &Fleet) -> Vec<String> {
    let found = fleet.shell("find . -type f -printf '%f\\n'").dir(fleet.agent_home("n1").join("scratch")).run();
    sorted_lines(&found.stdout).into_iter().map(Into::into).collect()
}

fn peak(fleet: &Fleet) -> u64 {
    fleet.lines("sizes").iter().map(|size| size.parse().unwrap()).max().unwrap()
}

/// Runs the items one after another, so that their ages are known.
fn fail_in_order(fleet: &Fleet, yaml: &str, items: &[&str]) -> u64 {
    let app = fleet.run(yaml, items[0]);
    fleet.finish(app, 1);
    for item in &items[1..] {
        fleet.on(app, format!("task add --sink-module stage {item}"));
        fleet.finish(app, 1);
    }
    app
}

#[test]
fn a_heads_reservation_lasts_for_its_vtask_across_restarts() {
    let mut fleet = fleet();
    let app = fleet.run(APP, "a b c d e f");
    let numbers = "holds 0.0078 GiB, with 0.0156 reserved and 0.0117 needed, of 0.0293; unfinished vtasks (";
    fleet.wait_for_lines("held", 2);
    fleet.wait_for_reason(app, numbers);
    fleet.restart_server();
    fleet.wait_for_reason(app, numbers);
    fleet.agent_of("n1").kill();
    fleet.join("n1", "--resource cpu=16");
    fleet.wait_for_lines("held", 4);
    fleet.wait_for_reason(app, numbers);
    assert_eq!(fleet.lines("staged").len(), 2);
    fleet.release("go");
    fleet.finish(app, 0);
    assert!(peak(&fleet) <= 30);
    wait_until("the records to go", || fleet.shell("find .. -path '*/reservations/*' -type f").run().stdout.is_empty());
}

#[test]
fn what_an_item_has_written_is_not_counted_twice() {
    let fleet = fleet();
    let elsewhere =
        "truncate -s 4M $LOCAL_TMPDIR/$1; echo $LOCAL_TMPDIR/$1 > $WORK_DIR/output-files.txt; truncate -s 7M";
    let app = fleet.run(&APP.replace("truncate -s 4M", elsewhere), "a");
    fleet.wait_for_lines("held", 1);
    fleet.on(app, "task add --sink-module stage b");
    fleet.on(app, "task add --sink-module stage c");
    fleet.wait_for_lines("held", 2);
    fleet.wait_for_reason(app, "holds 0.0215 GiB, with 0.002 reserved");
}

#[test]
fn a_later_stage_with_a_gate_of_its_own_is_not_held_by_its_vtasks_reservation() {
    let fleet = fleet();
    fleet.release("go");
    let gate = r#"quarantine: no, dir_quota_gb: {"((@p:scratch_dir))": 0.029296875}, task_disk_gb: 0.0078125"#;
    fleet.finish(fleet.run(&APP.replace("quarantine: no", gate), "a b c d e f"), 0);
    assert!(peak(&fleet) <= 30);
}

#[test]
fn kept_directories_give_way_oldest_first_and_only_as_far_as_needed() {
    let fleet = fleet();
    let app = fail_in_order(&fleet, APP, &["bad3", "bad1", "bad2", "bad4"]);
    fleet.on(app, "task add --sink-module stage a");
    fleet.wait_for_lines("held", 1);
    assert_eq!(scratch_files(&fleet), ["a", "bad1", "bad2", "bad3", "bad4"]);
    fleet.on(app, "task add --sink-module stage b");
    fleet.wait_for_lines("held", 2);
    assert_eq!(scratch_files(&fleet), ["a", "b", "bad4"]);
    assert_eq!(fleet.on(app, "event list").matches("needs their space").count(), 3);

    fleet.on(app, "task add --sink-module stage c");
    fleet.wait_for_reason(app, "failed vtasks (4 of app 1) have kept 0.0039 GiB");
    fleet.release("go");
    fleet.finish(app, 1);
    assert_eq!((fleet.lines("sizes").len(), scratch_files(&fleet).contains(&"bad4".into())), (3, true));
}

#[test]
fn nothing_is_evicted_in_vain_and_explain_names_the_other_files() {
    let fleet = fleet();
    let app = fail_in_order(&fleet, APP, &["bad"]);
    let filler = fleet.agent_home("n1").join("scratch/filler");
    std::fs::File::create(&filler).unwrap().set_len(20 << 20).unwrap();
    fleet.on(app, "task add --sink-module stage a");
    fleet.wait_for_reason(app, "have kept 0.0039 GiB, which go once that makes room; other files take 0.0195 GiB");
    assert_eq!(scratch_files(&fleet), ["bad", "filler"]);
    std::fs::File::create(&filler).unwrap().set_len(16 << 20).unwrap();
    fleet.wait_for_lines("held", 1);
    assert_eq!(scratch_files(&fleet), ["a", "filler"]);
}

#[test]
fn retried_items_take_their_space_back_in_turn() {
    let fleet = fleet();
    let app = fail_in_order(&fleet, APP, &["bad1", "bad2", "bad3"]);
    fleet.release("mended");
    fleet.on(app, "task retry --failed");
    fleet.wait_for_lines("held", 2);
    fleet.wait_for_reason(app, "goes on once its space is reserved again: dir_quota_gb");
    fleet.release("go");
    fleet.finish(app, 0);
    assert!(peak(&fleet) <= 30);
    assert_eq!(fleet.lines("staged").len(), 3);
}

#[test]
fn retried_items_that_stand_in_each_others_way_all_end() {
    let fleet = fleet();
    let app = fail_in_order(&fleet, APP, &["bad1", "bad2", "bad3"]);
    let filler = fleet.agent_home("n1").join("scratch/filler");
    std::fs::File::create(filler).unwrap().set_len(12 << 20).unwrap();
    ["mended", "go"].iter().for_each(|file| fleet.release(file));
    fleet.on(app, "task retry --failed");
    fleet.finish(app, 0);
    assert!(peak(&fleet) <= 30 - 12);
    assert_eq!(fleet.lines("staged").len(), 4);
}
