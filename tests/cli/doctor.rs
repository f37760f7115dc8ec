//! `doctor`, with stand-ins for all the tools that it asks.

use crate::batch_commands::{BACKEND, declare, site};
use crate::support::*;
use serde_json::Value;

/// Only the stand-ins are on its path.
fn doctor(sandbox: &Sandbox, options: &str) -> Call {
    sandbox.scalebox(format!("doctor {options}")).env("PATH", sandbox.path("tools"))
}

fn tool(sandbox: &Sandbox, name: &str, lines: &str) {
    sandbox.write("tool", format!("#!/bin/sh\n{lines}\n"));
    sandbox.shell(&format!("install -D tool tools/{name}")).ok();
}

/// The status and the detail of a check.
fn finding(ended: &Ended, check: &str) -> String {
    let rows = ended.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    table(&Vec::from_iter(rows.filter(|row| row["check"] == check)), "status detail").join("\n")
}

#[test]
fn it_says_what_works_in_the_tools_own_words_and_changes_nothing() {
    let sandbox = Sandbox::new();
    tool(&sandbox, "docker", "echo 'permission denied on the socket' >&2; exit 1");
    tool(&sandbox, "apptainer", "echo 'apptainer version 1.4.0'");
    tool(&sandbox, "nvidia-smi", "echo '0, GPU-0a, NVIDIA A100-SXM4-80GB'");
    tool(&sandbox, "loginctl", "echo KillUserProcesses=yes");
    tool(&sandbox, "qstat", "exec /bin/sleep 600");
    for name in ["sbatch", "squeue", "sinfo", "qsub", "qdel"] {
        tool(&sandbox, name, "true");
    }
    let ended = doctor(&sandbox, "--json").exits(0);
    for (check, start) in [
        ("docker", "warning permission denied on the socket"),
        ("apptainer", "ok apptainer version 1.4.0"),
        ("podman", "absent"),
        ("gpus", "ok 1 GPU: A100"),
        ("slurm", "warning scancel, scontrol not found on PATH"),
        ("qsub", "warning qstat gave no answer in"),
        ("logout", "warning a logout ends all of your processes"),
    ] {
        assert!(finding(&ended, check).starts_with(start), "{check}: {}", ended.stdout);
    }
    assert_contains(&finding(&ended, "sync"), " ms");
    assert_contains(&finding(&ended, "limits"), "open files");
    assert!(!sandbox.home().exists());
}

#[test]
fn a_home_that_cannot_be_written_fails() {
    let sandbox = Sandbox::new();
    let ended = doctor(&sandbox, "").env("SCALEBOX_HOME", sandbox.write("file", "").join("home")).exits(1);
    assert!(ended.stdout.lines().any(|line| line.starts_with("failed") && line.contains("Not a directory")));
}

#[test]
fn a_cluster_is_tried_from_submit_to_a_finished_task_and_nothing_is_left() {
    let sandbox = Sandbox::new();
    assert_contains(&finding(&doctor(&sandbox, "--cluster hpc --json").exits(1), "server"), "--listen");
    let _server = site(&sandbox, BACKEND);
    let ended = doctor(&sandbox, "--cluster hpc --json").exits(0);
    for check in ["server", "submit", "agent", "task", "release"] {
        assert!(finding(&ended, check).starts_with("ok"), "{}", ended.stdout);
    }
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
    assert_eq!(sandbox.scalebox("cluster show hpc --json").json()["jobs"], serde_json::json!([]));

    for (submit, options, check, words) in [
        ("echo 'no such queue' >&2; exit 1", "", "submit", "no such queue"),
        ("TMPDIR=/dev/null/tmp sh $3 > /dev/null 2>&1 & echo $!", "", "agent", "Not a directory"),
        ("echo $$", "", "agent", "its node does not see"),
        ("setsid sleep 600 > /dev/null 2>&1 & echo $!", "--timeout 5", "agent", "after 5 s"),
    ] {
        sandbox.script("submit", submit);
        declare(&sandbox, &format!("{BACKEND}, gone_text: No such process")).ok();
        let ended = doctor(&sandbox, &format!("--cluster hpc --json {options}")).exits(1);
        assert!(finding(&ended, check).starts_with("failed") && finding(&ended, check).contains(words), "{ended:?}");
        assert_eq!(sandbox.scalebox("cluster show hpc --json").json()["jobs"], serde_json::json!([]));
    }
}
