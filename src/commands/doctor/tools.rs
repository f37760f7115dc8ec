//! The checks that ask the site's own commands.

use super::{Finding, PATIENCE, Status};
use scalebox_outside::one_line;
use std::process::Command;
use std::time::Duration;

/// Where systemd-logind reads its settings. A later file wins.
const LOGIND_FILE: &str = "/etc/systemd/logind.conf";
const LOGIND_DIR: &str = "/etc/systemd/logind.conf.d";

fn is_on_path(name: &str) -> bool {
    scalebox_agent::find_program(name.as_ref(), &std::env::var_os("PATH").unwrap_or_default()).is_some()
}

fn run(words: &[&str]) -> anyhow::Result<String> {
    // It is killed before the doctor gives up on it.
    scalebox_outside::run(Command::new(words[0]).args(&words[1..]), std::io::empty(), PATIENCE - Duration::from_secs(1))
}

/// Runs `question` if it and all the `others` are installed.
fn ask(others: &[&str], question: &[&str]) -> Finding {
    let missing: Vec<_> = others.iter().chain(&question[..1]).copied().filter(|name| !is_on_path(name)).collect();
    if !missing.is_empty() {
        let status = if missing.len() > others.len() { Status::Absent } else { Status::Warning };
        return (status, format!("{} not found on PATH", missing.join(", ")));
    }
    run(question).map_or_else(|error| (Status::Warning, format!("{error:#}")), |answer| (Status::Ok, one_line(&answer)))
}

/// `version` needs the engine to work, and `--version` says in one line which program it really is.
pub fn engine(name: &str) -> Finding {
    match ask(&[], &[name, "version"]) {
        (Status::Ok, _) => ask(&[], &[name, "--version"]),
        finding => finding,
    }
}

pub fn apptainer() -> Finding {
    ask(
        &[],
        &[if !is_on_path("apptainer") && is_on_path("singularity") { "singularity" } else { "apptainer" }, "--version"],
    )
}

pub fn batch_system(others: &[&str], question: &[&str]) -> Finding {
    match ask(others, question) {
        (Status::Ok, _) => (Status::Ok, format!("{} found, and {} answers", others.join(", "), question[0])),
        finding => finding,
    }
}

pub fn user_name() -> String {
    std::env::var("USER").unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string())
}

/// With no session named, `loginctl` gives the settings that are in force. Where it cannot, the files must do.
fn logind_settings() -> String {
    run(&["loginctl", "show-session"]).unwrap_or_else(|_| {
        let mut files: Vec<_> =
            std::fs::read_dir(LOGIND_DIR).into_iter().flatten().flatten().map(|it| it.path()).collect();
        files.retain(|path| path.extension().is_some_and(|ending| ending == "conf"));
        files.sort();
        let files = [LOGIND_FILE.into()].into_iter().chain(files);
        files.filter_map(|path| std::fs::read_to_string(path).ok()).collect::<Vec<_>>().join("\n")
    })
}

/// As logind.conf(5) has it.
fn is_killed_at_logout(settings: &str, user: &str) -> bool {
    let value = |key: &str| {
        let mut pairs = settings.lines().rev().filter_map(|line| line.split_once('='));
        pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    };
    let lists_user = |users: &str| users.split_whitespace().any(|name| name == user);
    match value("KillOnlyUsers").filter(|users| !users.is_empty()) {
        _ if value("KillExcludeUsers").is_some_and(lists_user) => false,
        Some(users) => lists_user(users),
        None => value("KillUserProcesses").and_then(scalebox_model::parse_bool) == Some(true),
    }
}

pub fn logout() -> Finding {
    if let Ok(job) = std::env::var("SLURM_JOB_ID") {
        (Status::Warning, format!("this is Slurm job {job}, and a server that starts here ends with it"))
    } else if is_killed_at_logout(&logind_settings(), &user_name()) {
        let way_out = "run `loginctl enable-linger`, and start it with `systemd-run --user scalebox server start`";
        (Status::Warning, format!("a logout ends all of your processes here, tmux too, and so the server; {way_out}"))
    } else {
        (Status::Ok, "systemd leaves a server running after you log out".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_of_users_come_before_the_general_setting() {
        for (settings, expected) in [
            ("#KillUserProcesses=yes", false),
            ("KillUserProcesses=no\nKillUserProcesses = yes", true),
            ("KillUserProcesses=yes\nKillExcludeUsers=root ada", false),
            ("KillUserProcesses=no\nKillOnlyUsers=ada", true),
            ("KillUserProcesses=yes\nKillOnlyUsers=bo", false),
        ] {
            assert_eq!(is_killed_at_logout(settings, "ada"), expected, "{settings}");
        }
    }
}
