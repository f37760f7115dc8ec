//! Where tasks of a module with the default `task_dist_mode` run: on the host that they name, or with their vtask's files.

use crate::support::*;

#[test]
fn a_task_runs_on_the_host_that_it_names() {
    let fleet = Fleet::new(&["n1", "n2"]);
    fleet.app("modules: {m: {run: 'echo $HOST_NAME'}}");
    let lines: String = (0..9).map(|number| format!("{number},{{\"to_host\":\"n2\"}}\n")).collect();
    fleet.scalebox("run --wait").stdin(lines).ok();
    assert_eq!(fleet.scalebox("app output").ok(), "n2\n".repeat(9));
    fleet.scalebox("run --wait --to-host n1").stdin("a\nb\nc\nd\n").ok();
    assert_eq!(fleet.scalebox("app output").ok(), "n1\n".repeat(4));
    let waiting = fleet.scalebox("run --to-host n3 a").app_id();
    fleet.wait_for_reason(waiting, "n3");
}

#[test]
fn a_target_where_the_module_can_have_no_slot_is_passed_over_with_one_event() {
    let fleet = Fleet::new(&["n1"]);
    let app =
        fleet.run("modules: {m: {run: 'echo $HOST_NAME', slots: [h0]}}", r#"a,{"to_host":"n1"} b,{"to_host":"n1"}"#);
    fleet.finish(app, 0);
    assert_eq!(fleet.on(app, "app output"), "h0\nh0");
    let events = fleet.list(app, "event list");
    assert_eq!(
        column(&events, "text"),
        ["the header to_host `n1` is passed over, since module m can have no slot there"]
    );
}

#[test]
fn members_find_the_files_that_others_have_left_in_the_vtasks_directory() {
    for (staged, direct, files) in [("touch \"$VTASK_DIR/staged\"", "no", "4"), ("true", "yes", "3")] {
        let fleet = Fleet::new(&["n1", "n2"]);
        let yaml = format!(
            r#"
            modules:
              head:
                run: |
                  {staged}
                  scalebox vtask create-semaphore left 3
                  seq 3 | scalebox task add --direct={direct}
                sink_modules: [part]
                parameters: {{vtask_role: head, vtask_size: 4}}
              part:
                run: |
                  touch "$VTASK_DIR/$1"
                  left=$(scalebox vtask add-semaphore-value left -1)
                  [ "$left" != 0 ] || scalebox task add --direct={direct} all
                sink_modules: [tail]
                parameters: {{vtask_role: core}}
              tail: {{run: 'ls "$VTASK_DIR" | wc -l', parameters: {{vtask_role: tail}}}}
            "#
        );
        let app = fleet.run(&yaml, &numbers(12));
        fleet.finish(app, 0);
        assert_eq!(fleet.on(app, "app output --module tail"), [files; 12].join("\n"), "{staged}");
    }
}

#[test]
fn a_member_with_a_target_or_with_no_slot_there_is_not_held_to_the_files() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let yaml = r#"
        modules:
          head:
            run: touch "$VTASK_DIR/staged"; printf '%s\n' 'named,a,{"to_host":"n2"}' apart,a free,a | scalebox task add
            slots: [n1]
            parameters: {vtask_role: head}
          named: {run: 'true', parameters: {vtask_role: core}}
          apart: {run: 'true', slots: [h0], parameters: {vtask_role: core}}
          free: {run: 'true', parameters: {vtask_role: core}}
        "#;
    let app = fleet.run(yaml, "a");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "module host"), ["head n1", "named n2", "apart h0", "free n1"]);
}
