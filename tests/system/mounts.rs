//! What a container sees of its host: the submitter's directory, the host's root, and no secrets.

use crate::machine::*;
use crate::support::*;
use serde_json::{Value, json};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const STOCK: &str = "scalebox/agent";

/// Runs the test with each engine and the stock image. It gets the engine's name, a user and a module's first keys.
fn with_each_engine(test: impl Fn(&Sandbox, &str, User, Value)) {
    for (engine, user) in
        [("docker", User::Ordinary), ("podman", User::Root), ("apptainer", User::Ordinary), (STOCK, User::Ordinary)]
    {
        let sandbox = Sandbox::new();
        let tree = busybox_tree(&sandbox);
        let image = ["docker", "podman"].contains(&engine).then(|| Image::import(&sandbox, engine));
        let name =
            image.as_ref().map_or(if engine == STOCK { STOCK } else { tree.to_str().unwrap() }, |image| &image.name);
        let command = (engine == "podman").then_some(crate::containers::PODMAN);
        eprintln!("with {engine}");
        test(&sandbox, engine, user, json!({"base_image": name, "command": command}));
    }
}

fn run_from(sandbox: &Sandbox, user: User, module: &Value, dir: &Path) -> Call {
    let file = sandbox.app(&json!({"modules": {"m": module}}).to_string());
    user.scalebox(sandbox, "run --wait --timeout 60").arg(file).dir(dir).stdin("a\n")
}

#[test]
fn a_run_module_starts_in_the_submitters_directory_whatever_its_name() {
    with_each_engine(|sandbox, engine, user, mut module| {
        let far = far_dir();
        module["run"] = json!(r#"cat in > "$1.out"; pwd; echo in > "$WORK_DIR/removed-files.txt""#);
        for (name, keeps_path) in
            [(&b"plain"[..], true), ("a:b, \"c\" $d \\数".as_bytes(), true), (b"end\n ", false), (b"caf\xe9", false)]
        {
            let dir = far.path().join(OsStr::from_bytes(name));
            std::fs::create_dir(&dir).unwrap();
            std::os::unix::fs::chown(&dir, Some(user.id()), None).unwrap();
            std::fs::write(dir.join("in"), "data").unwrap();
            run_from(sandbox, user, &module, &dir).ok();
            assert_eq!(std::fs::read_to_string(dir.join("a.out")).unwrap(), "data");
            assert_eq!(dir.join("a.out").metadata().unwrap().uid(), user.id());
            let inside = if keeps_path || engine == STOCK { dir.as_os_str().as_bytes() } else { b"/.scalebox/start" };
            assert_eq!(sandbox.scalebox("app output").exits(0).stdout_bytes, [inside, b"\n"].concat());
            wait_until("the input to go", || !dir.join("in").exists());
        }
    });
}

#[test]
fn the_submitters_directory_hides_no_volume_and_no_programs() {
    with_each_engine(|sandbox, _, user, mut module| {
        let far = far_dir();
        sandbox.write("other/mark", "");
        module["volumes"] = json!([format!("./other:{}", far.path().display())]);
        module["run"] = json!(format!("test -e {}/mark; touch made", far.path().display()));
        run_from(sandbox, user, &module, far.path()).ok();
        assert!(far.path().join("made").exists());
        module["run"] = json!("ls bin/env > /dev/null; pwd");
        run_from(sandbox, user, &module, "/usr".as_ref()).ok();
        assert_eq!(sandbox.scalebox("app output").ok(), "/.scalebox/start\n");
    });
}

#[test]
fn a_directory_that_the_host_lacks_is_not_made_and_loses_no_output() {
    with_each_engine(|sandbox, _, user, mut module| {
        let far = far_dir();
        module["run"] = json!("touch result");
        let app = json!({"parameters": {"initial_status": "PAUSED"}, "modules": {"m": module}});
        let file = sandbox.app(&app.to_string());
        user.scalebox(sandbox, "status").ok();
        user.scalebox(sandbox, "run").arg(file).dir(far.path()).stdin("a\n").ok();
        std::fs::remove_dir(far.path()).unwrap();
        let said = sandbox.shell("scalebox app resume 1 && scalebox app wait --timeout 60").fails(1);
        assert!(said.contains("result") && said.contains(far.path().to_str().unwrap()), "{said}");
        assert!(!far.path().exists());
    });
}

#[test]
fn a_run_modules_image_gets_the_hosts_root_only_through_volumes() {
    with_each_engine(|sandbox, engine, user, mut module| {
        module["run"] = json!(". functions.sh; ls -d /local_data_root/etc || get_host_path /etc");
        run_from(sandbox, user, &module, &sandbox.dir()).ok();
        assert_eq!(
            sandbox.scalebox("app output").ok(),
            if engine == STOCK { "/local_data_root/etc\n" } else { "/etc\n" }
        );
        module["volumes"] = json!(["/:/local_data_root"]);
        run_from(sandbox, user, &module, &sandbox.dir()).ok();
        assert_eq!(sandbox.scalebox("app output").ok(), "/local_data_root/etc\n");
    });
}

#[test]
fn no_mount_of_the_platform_shows_the_state_or_the_keys() {
    with_each_engine(|sandbox, engine, user, mut module| {
        let script = r#"#!/bin/sh
            set -e
            for root in /local_data_root$ROOT $ROOT; do
                for path in home/state.db home/server.sock home/agent/lock user/.ssh/key user/notes; do
                    [ ! -e $root/$path ] || printf '%s ' $path
                done
                echo
                echo x >> $root/home/data/shared; echo x >> $root/home/scratch/tmp/shared
                if touch $root/home/environments 2> /dev/null; then exit 1; fi
            done
            cat $ROOT/home/mine"#;
        sandbox.write("code/run.sh", script);
        sandbox.write("mine", "asked for\n");
        for file in ["../user/.ssh/key", "../user/notes"] {
            sandbox.write(file, "");
        }
        module["arguments"] = json!({"code_path": "./code"});
        module["environments"] = json!({"ROOT": sandbox.root()});
        module["volumes"] = json!([format!("./mine:{}/mine:ro", sandbox.home().display())]);
        run_from(sandbox, user, &module, &sandbox.dir()).ok();
        let (keys, no_keys) = ("user/.ssh/key user/notes \n", "user/notes \n");
        let seen = match engine {
            STOCK => [keys, keys],
            "apptainer" => [no_keys, keys],
            _ => [no_keys, no_keys],
        };
        assert_eq!(sandbox.scalebox("app output").ok(), seen.concat() + "asked for\n");
        assert_eq!(sandbox.read("../home/data/shared") + &sandbox.read("../home/scratch/tmp/shared"), "x\n".repeat(4));
    });
}

#[test]
fn a_run_from_the_home_directory_shows_no_state_in_it() {
    with_each_engine(|sandbox, _, user, mut module| {
        let home = far_dir();
        let in_home = |call: Call| call.env("HOME", home.path()).env("SCALEBOX_HOME", home.path().join(".scalebox"));
        module["run"] = json!("ls -d .scalebox/data .scalebox/s* .scalebox/agent/lock || true; touch made");
        let ended = in_home(run_from(sandbox, user, &module, home.path())).run();
        let output = in_home(sandbox.scalebox("app output")).run().stdout;
        in_home(sandbox.scalebox("server stop")).ok();
        assert_eq!((ended.code, &*output), (0, ".scalebox/data\n.scalebox/scratch\n"), "{ended:?}");
        assert!(home.path().join("made").exists());
    });
}
