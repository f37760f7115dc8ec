//! `activate`: shell text that each slot sources once.

use crate::support::*;

#[test]
fn it_runs_once_per_slot_and_every_script_gets_its_variables() {
    let sandbox = Sandbox::new();
    sandbox.script("tools/bin/align", r#"echo "$1 $REFERENCE ${DROPPED-unset} $(pwd -P)""#);
    sandbox.script("code/setup.sh", r#"echo "$REFERENCE" >> setups"#);
    // As such files often do, it has a command that fails and reads a variable that is not set.
    sandbox
        .write("env.sh", "false\necho $NOT_SET once >> activations\nPATH=$PWD/tools/bin:$PATH\nunset DROPPED\ncd /\n");
    sandbox.app(
        r#"
        activate: |
          source env.sh
          export REFERENCE='hg38
          x'
        modules:
          list: {run: [align, "{}"], slots: [h0], sink_modules: [line], arguments: {code_path: ./code}}
          line: {run: 'echo "$OWN ${REFERENCE-unset}"', activate: export OWN=mine, slots: [h0]}
        "#,
    );
    sandbox.scalebox("run --wait").env("DROPPED", "yes").stdin("a\nb\nc\n").ok();
    let dir = sandbox.dir().canonicalize().unwrap();
    assert_eq!(sandbox.record(1)["stdout"], format!("a hg38\nx unset {}\n", dir.display()));
    assert_eq!([sandbox.read("activations"), sandbox.read("setups")], ["once\n", "hg38\nx\n"]);
    sandbox.scalebox("task add --app-id 1 --sink-module line d").ok();
    assert_eq!(final_output(&sandbox, 1, "--module line"), "mine unset\n");
}

#[test]
fn a_bare_script_is_sourced_and_module_is_defined_where_only_logins_have_it() {
    let sandbox = Sandbox::new();
    sandbox.write("env.sh", "export LOADED=script");
    sandbox.write("modules/init/sh", r#"module() { export LOADED="$2"; }"#);
    for (activate, loaded) in [("./env.sh", "script\n"), ("module load bwa", "bwa\n")] {
        sandbox.app(&format!("modules: {{work: {{run: echo $LOADED, activate: {activate}}}}}"));
        let app = sandbox.scalebox("run --wait a").env("MODULESHOME", sandbox.path("modules")).app_id();
        assert_eq!(final_output(&sandbox, app, ""), loaded);
    }
}

#[test]
fn a_failure_stops_the_slot_before_any_task_and_says_why() {
    let sandbox = Sandbox::new();
    for (activate, reason) in [
        ("no-such-tool load bwa; export A=b", "activate failed with code 127"),
        ("source missing.sh", "missing.sh"),
        ("cd nowhere && export A=b", "nowhere"),
        ("cd elsewhere && export A=b\n\n  export C=d", "elsewhere"),
        ("exit 0", "its variables are lost"),
    ] {
        sandbox.app(&format!("modules: {{work: {{run: touch ran, slots: [h0], activate: '{activate}'}}}}"));
        assert_contains(&sandbox.slot_error(sandbox.scalebox("run a").app_id()), reason);
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn an_update_sources_an_edited_script_again() {
    let sandbox = Sandbox::new();
    sandbox.write("env.sh", "export REFERENCE=wrong");
    sandbox.run_app("modules: {work: {run: 'test $REFERENCE = right', activate: source env.sh}}", "a", 1);
    sandbox.write("env.sh", "export REFERENCE=right");
    for command in ["app update --app-id 1", "task retry --app-id 1 --failed", "app wait 1"] {
        sandbox.scalebox(command).ok();
    }
}

#[test]
fn a_changed_text_makes_outputs_stale() {
    let sandbox = Sandbox::new();
    for (version, cause) in [(1, "exit"), (1, "cached"), (2, "exit")] {
        let module = format!("{{for_each: once, outputs: [v], run: 'echo $V > v', activate: export V={version}}}");
        assert_eq!(sandbox.run_app(&format!("modules: {{work: {module}}}"), "", 0)[0]["cause"], cause);
        assert_eq!(sandbox.read("v"), format!("{version}\n"));
    }
}
