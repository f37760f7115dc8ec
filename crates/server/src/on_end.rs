//! An app's `on_end` command, which runs on the server's host as if from the shell that started the app.

use scalebox_engine::EndCommand;
use scalebox_model::{Run, limits, strict_line};
use scalebox_protocol::Home;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

pub(crate) fn run(end: EndCommand, home: &Home) -> anyhow::Result<()> {
    let EndCommand { app, app_name, outcome, run, submitter } = end;
    let path = submitter.variable("PATH").map(OsString::from).or_else(|| std::env::var_os("PATH")).unwrap_or_default();
    let own_dir = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let dirs: Vec<_> = std::env::split_paths(&path).chain(own_dir).collect();
    let has_bash = dirs.iter().any(|dir| dir.join("bash").is_file());
    let words = match run {
        Run::Shell(line) => {
            vec![if has_bash { "bash" } else { "/bin/sh" }.into(), "-c".into(), strict_line(&line, has_bash)]
        }
        Run::Argv(words) => words,
    };
    let (program, arguments) = words.split_first().ok_or_else(|| anyhow::anyhow!("it names no program"))?;
    // The app may have been started on another machine.
    let dir = Some(Path::new(&submitter.working_dir.0)).filter(|dir| dir.is_dir()).unwrap_or(&home.0);
    let mut command = Command::new(program);
    command.args(arguments).current_dir(dir).env_clear();
    command.envs(submitter.variables().map(|(name, value)| (&name.0, &value.0)));
    command.env("PATH", std::env::join_paths(dirs)?).env("PWD", dir).env("SCALEBOX_HOME", &home.0);
    command.envs([("APP_ID", app.to_string()), ("APP_NAME", app_name), ("APP_OUTCOME", outcome.to_string())]);
    if let Some(mask) = submitter.umask.map(rustix::fs::Mode::from_raw_mode) {
        let set_umask = move || {
            rustix::process::umask(mask);
            Ok(())
        };
        // SAFETY: it makes only a system call.
        unsafe { command.pre_exec(set_umask) };
    }
    scalebox_outside::run(&mut command, std::io::empty(), Duration::from_secs(limits::ON_END_SECONDS)).map(drop)
}
