//! The shell that reads the jobs' lines, and when none is needed.

use crate::context::variable;
use anyhow::Result;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

/// These read no file of the user's before a `-c` text, unless `BASH_ENV` names one.
const BARE_SHELLS: [&str; 4] = ["bash", "sh", "dash", "ash"];
const OTHER_POSIX_SHELLS: [&str; 3] = ["zsh", "ksh", "mksh"];

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Values are quoted for a POSIX shell, so fish and csh cannot serve.
fn is_posix(path: &str) -> bool {
    BARE_SHELLS.contains(&name_of(path)) || OTHER_POSIX_SHELLS.contains(&name_of(path))
}

/// `PARALLEL_SHELL`, or else the shell from which this command was started, since the line was written for that one.
pub fn users_shell() -> Result<String> {
    let has_functions = std::env::vars_os().any(|(name, _)| name.as_bytes().starts_with(b"BASH_FUNC_"));
    let login_shell = variable::<String>("SHELL")?.filter(|shell| is_posix(shell));
    let found = variable("PARALLEL_SHELL")?.or_else(calling_shell).or(has_functions.then(|| "bash".into()));
    Ok(found.or(login_shell).unwrap_or("sh".into()))
}

fn calling_shell() -> Option<String> {
    let read = |pid: u32, file: &str| std::fs::read(format!("/proc/{pid}/{file}")).ok();
    let parent_of = |pid: &u32| {
        let status = String::from_utf8_lossy(&read(*pid, "status")?).into_owned();
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let program_of = |pid| {
        let first = String::from_utf8(read(pid, "cmdline")?.split(|&byte| byte == 0).next()?.into()).ok()?;
        // A login shell's name starts with a dash.
        Some(name_of(first.trim_start_matches('-')).to_owned())
    };
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of);
    // Past a task's runner come those of the agent, which say nothing about the task.
    ancestors.filter_map(program_of).take_while(|name| name != "scalebox").find(|name| is_posix(name))
}

/// Whether the shell would only start a file under this name, and not a function or a built-in command.
pub fn only_starts(shell: &str, program: &str) -> bool {
    let lookup = || Command::new(shell).args(["-c", "command -v -- \"$0\"", program]).stdin(Stdio::null()).output();
    let is_runnable =
        |path: &[u8]| path.contains(&b'/') && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    BARE_SHELLS.contains(&name_of(shell))
        && std::env::var_os("BASH_ENV").is_none()
        && lookup().is_ok_and(|found| is_runnable(found.stdout.trim_ascii_end()))
}
