//! One run of an outside command, which may hang.

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

/// How much of a command's complaint, or of a log, is passed on.
const WORDS_BYTES: u64 = 2_000;

/// Gives its standard output. The error of a command that fails is what it said itself.
pub fn run(command: &mut Command, mut input: impl Read + Send + 'static, patience: Duration) -> anyhow::Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    // Not pipes, which a shared ssh connection keeps open after the command has ended.
    let (mut stdout, mut stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::piped()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    // SAFETY: setsid is async-signal-safe. With no terminal, nothing can ask for a password or be hit by Ctrl-C.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let (group, mut stdin) = (Pid::from_child(&child), child.stdin.take().expect("it was piped"));
    std::thread::spawn(move || io::copy(&mut input, &mut stdin));
    let (ended, end) = channel();
    std::thread::spawn(move || ended.send(child.wait()));
    let Ok(status) = end.recv_timeout(patience) else {
        let _has_just_ended = kill_process_group(group, Signal::KILL);
        bail!("{name} gave no answer in {} s", patience.as_secs());
    };
    match (status?, last_words(&mut stderr)?) {
        (status, _) if status.success() => {
            let mut bytes = Vec::new();
            stdout.rewind().and_then(|()| stdout.read_to_end(&mut bytes))?;
            Ok(String::from_utf8_lossy(&bytes).into())
        }
        (status, words) if words.is_empty() => bail!("{name} ended with {status}"),
        (_, words) => bail!("{words}"),
    }
}

/// The end of the file, on one line.
pub fn last_words(file: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(WORDS_BYTES)))?;
    file.take(WORDS_BYTES).read_to_end(&mut bytes)?;
    Ok(one_line(&String::from_utf8_lossy(&bytes)))
}

/// Without the rows of `@` that ssh puts around a warning.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| word.chars().any(|c| c != '@')).collect::<Vec<_>>().join(" ")
}
