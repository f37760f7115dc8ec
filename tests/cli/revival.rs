//! An app's variables are stored only until it ends, and a command that opens it again gives its own.

use crate::support::*;

const SECRET: &str = "pw-4be1d0c7";

/// The files of the installation and the working directory that hold the secret.
fn holders(sandbox: &Sandbox) -> String {
    sandbox.shell(&format!("grep -rlF -D skip {SECRET} .. || [ $? = 1 ]")).ok()
}

#[test]
fn no_file_holds_the_variables_of_an_app_that_has_ended() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {m: {run: 'true', comment: x}}");
    // Its value goes into no setting, so only the record of references holds it.
    sandbox.write("scalebox.env", "A_COPY=${A_KEY}\n");
    let submit = |run: &str, padding: usize| {
        let call = sandbox.scalebox(run).env("A_KEY", SECRET).env("M", "x".repeat(padding)).env("Z_KEY", SECRET);
        call.stdin("a\n").app_id()
    };
    sandbox.scalebox("status").ok();
    let runs = ["run --wait -- true", "run --wait"];
    let apps: Vec<_> = (0..12).map(|number| submit(runs[number % 2], number * 1500)).collect();
    sandbox.scalebox("server stop").ok();
    assert_contains(&holders(&sandbox), "state.db");
    for (app, end) in apps.iter().zip(["set-finished", "cancel", "delete"].iter().cycle()) {
        sandbox.scalebox(format!("app {end} --app-id {app}")).ok();
    }
    sandbox.scalebox(format!("app update {}", apps[1])).env("A_KEY", SECRET).ok();
    sandbox.scalebox("server backup copy.db").ok();
    assert_eq!(holders(&sandbox), "");
}

#[test]
fn each_command_that_revives_an_app_gives_its_own_variables_over_the_env_files() {
    let sandbox = Sandbox::new();
    sandbox.write("site.env", "FILED=yes\n");
    sandbox.write("elsewhere/site.env", "FILED=no\n");
    let run = sandbox.scalebox("run --wait -e site.env -- sh -c 'echo $WHO $FILED ${FIRST--} ${PWD##*/}'");
    let app = run.env("WHO", "submitter").env("FIRST", "1").stdin("0\n").app_id();
    let mut expected = "submitter yes 1 work\n".to_owned();
    for (end, open) in [("set-finished", "resume"), ("cancel", "pause"), ("cancel", "set-status RUNNING")] {
        let on_app =
            |command: &str| sandbox.scalebox(format!("{command} --app-id {app}")).dir(sandbox.path("elsewhere"));
        on_app(&format!("app {end}")).ok();
        on_app(&format!("app {open}")).env("WHO", open).ok();
        on_app("app resume").env("WHO", "one who revives nothing").ok();
        on_app("task add").arg(open).ok();
        on_app("app wait").ok();
        expected += &format!("{open} yes - work\n");
    }
    assert_eq!(sandbox.scalebox("app output -k").ok(), expected);
}

#[test]
fn an_update_takes_no_default_in_place_of_an_erased_value() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {m: {run: 'echo $OUT', environments: ['OUT=${TARGET:-trial}']}}");
    sandbox.scalebox("run --wait a").env("TARGET", "real").ok();
    sandbox.shell("scalebox app set-finished --app-id 1 && scalebox app resume 1").ok();
    assert_contains(&sandbox.scalebox("app update 1").fails(1), "`TARGET` came from the shell");
    sandbox.scalebox("app update 1").env("TARGET", "again").ok();
    sandbox.shell("scalebox app update 1 && scalebox task add --app-id 1 b && scalebox app wait 1").ok();
    assert_eq!(sandbox.scalebox("app output -k").ok(), "real\nagain\n");
}

#[test]
fn a_task_that_revives_its_app_passes_on_the_users_variables_and_not_its_slots() {
    let sandbox = Sandbox::new();
    let line = "[ $0 = b ] || { scalebox app set-finished && scalebox app resume; } && echo $WHO $TASK_ID";
    let run = sandbox.scalebox("run --slots 1 -- sh -c").arg(line).env("WHO", "user");
    let app = run.stdin("a\nb\n").app_id();
    sandbox.wait_for_tasks(app, "succeeded", 2);
    assert_eq!(sandbox.scalebox("app output -k").ok(), "user 1\nuser 2\n");
}
