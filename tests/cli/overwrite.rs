//! A task that is overwritten runs again, and does not count again.

use crate::support::*;

const JOIN: &str = r#"
    modules:
      part:
        run: |
          left=$(scalebox semaphore decrement left)
          [ "$left" != 0 ] || scalebox task add --sink-module merge all
          [ ! -e hold ] || { rm hold; touch counted; ./await go; . ./ending; }
      merge: {run: echo merged}
    "#;

fn join_of(fleet: &Fleet, parts: u32) -> u64 {
    let app = fleet.run(JOIN, "");
    fleet.on(app, format!("semaphore create left {parts}"));
    app
}

fn overwrite(fleet: &Fleet, app: u64, bodies: &str) {
    fleet
        .scalebox(format!("task add --app-id {app} --conflict-action OVERWRITE"))
        .stdin(bodies.replace(' ', "\n"))
        .ok();
}

#[test]
fn a_part_that_has_succeeded_does_not_count_twice() {
    let fleet = Fleet::new(&[]);
    let app = join_of(&fleet, 3);
    for bodies in ["a b", "a", "a b"] {
        overwrite(&fleet, app, bodies);
        fleet.finish(app, 0);
        assert_eq!([fleet.on(app, "semaphore get left"), fleet.on(app, "app output")], ["1", ""]);
    }
    overwrite(&fleet, app, "c");
    fleet.finish(app, 0);
    assert_eq!([fleet.on(app, "semaphore get left"), fleet.on(app, "app output")], ["0", "merged"]);
}

#[test]
fn a_part_that_is_overwritten_while_it_runs_counts_once_however_that_attempt_ends() {
    for ending in ["true", "exit 1", "kill -9 $PPID; sleep 60"] {
        let fleet = Fleet::new(&[]);
        fleet.write("ending", ending);
        fleet.release("hold");
        let app = join_of(&fleet, 2);
        overwrite(&fleet, app, "a");
        wait_until("the count", || fleet.path("counted").exists());
        overwrite(&fleet, app, "a");
        fleet.release("go");
        fleet.finish(app, 0);
        assert_eq!(fleet.on(app, "semaphore get left"), "1", "{ending}");
        assert_eq!(fleet.table(app, "body attempts"), ["a 2"], "{ending}");
    }
}

#[test]
fn a_counter_that_was_reset_is_counted_down_again() {
    let fleet = Fleet::new(&[]);
    let app = join_of(&fleet, 2);
    let resets = ["true", "scalebox semaphore create left 2 --conflict-action OVERWRITE"];
    for reset in resets.into_iter().chain(["scalebox semaphore delete left && scalebox semaphore create left 2"]) {
        fleet.shell(reset).env("APP_ID", app.to_string()).ok();
        for (body, left) in [("a", "1"), ("a", "1"), ("b", "0")] {
            overwrite(&fleet, app, body);
            fleet.finish(app, 0);
            assert_eq!(fleet.on(app, "semaphore get left"), left, "{reset}");
        }
    }
    assert_eq!(fleet.table(app, "body attempts"), ["a 6", "b 3", "all 3"]);
}

#[test]
fn a_task_that_resets_its_own_join_does_so_in_every_run() {
    for (create, end) in [("--conflict-action OVERWRITE", "true"), ("", "scalebox semaphore delete left")] {
        let fleet = Fleet::new(&[]);
        let yaml = format!(
            r#"
            modules:
              split: {{run: "scalebox semaphore create left 3 {create}; seq 3 | scalebox task add", sink_modules: [part]}}
              part:
                run: echo part >> log; [ "$(scalebox semaphore decrement left)" != 0 ] || scalebox task add all
                sink_modules: [merge]
              merge: {{run: "echo merge >> log; {end}"}}
            "#
        );
        let app = fleet.run(&yaml, "");
        for _ in 0..3 {
            overwrite(&fleet, app, "item");
            fleet.finish(app, 0);
        }
        assert_eq!(fleet.lines("log"), ["part", "part", "part", "merge"].repeat(3), "{create}{end}");
    }
}

#[test]
fn what_a_success_has_counted_is_never_taken_back() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {m: {run: '[ $TASK_ATTEMPT != 1 ] || scalebox semaphore increment done'}}", "");
    fleet.on(app, "semaphore create done 0");
    for _ in 0..2 {
        overwrite(&fleet, app, "a");
        fleet.finish(app, 0);
        assert_eq!(fleet.on(app, "semaphore get done"), "1");
    }
}

#[test]
fn each_run_gives_its_own_permit_back() {
    let fleet = Fleet::new(&[]);
    let app =
        fleet.run("modules: {m: {run: 'scalebox semaphore increment vtask_size:m', parameters: {vtask_size: 1}}}", "");
    for _ in 0..3 {
        overwrite(&fleet, app, "a");
        fleet.finish(app, 0);
        assert_eq!(fleet.on(app, "semaphore get vtask_size:m"), "1");
    }
}

#[test]
fn the_new_vtask_of_an_overwritten_head_does_not_count_its_item_again() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        modules:
          head: {run: 'scalebox task add "$1"', sink_modules: [tail], parameters: {vtask_role: head}}
          tail:
            run: scalebox semaphore decrement items; scalebox task add "$1"
            sink_modules: [after]
            parameters: {vtask_role: tail}
          after: {run: 'scalebox semaphore decrement items; echo "$1" >> log'}
        "#;
    let app = fleet.run(yaml, "");
    fleet.on(app, "semaphore create items 10");
    for runs in 1..=3 {
        overwrite(&fleet, app, "a");
        fleet.finish(app, 0);
        assert_eq!((fleet.on(app, "semaphore get items").as_str(), fleet.lines("log").len()), ("8", runs));
    }
}
