//! One run of an outside command, which may hang, and the threads that wait for such things.

mod file_system;
mod shortage;
mod ssh;

pub use file_system::is_on_network;
pub use shortage::{Threads, ends_in_shortage, names_shortage, outwait_shortage, start_thread};
pub use ssh::SSH_OPTIONS;

use anyhow::{Context, bail};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::channel;
use std::thread::Builder;
use std::time::Duration;

/// How much of a command's complaint, or of a log, is passed on.
const TAIL_BYTES: u64 = 2_000;

/// Gives its standard output. The error of a command that fails is what it said itself.
pub fn run(command: &mut Command, mut input: impl Read + Send + 'static, timeout: Duration) -> anyhow::Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    // Not pipes, which a shared ssh connection keeps open after the command has ended, and not on a disk that may be full.
    let (mut stdout, mut stderr) = (in_memory("stdout")?, in_memory("stderr")?);
    command.stdin(Stdio::piped()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    // SAFETY: setsid is async-signal-safe. With no terminal, nothing can ask for a password or be hit by Ctrl-C.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    // The threads come first, so that a host with no room for them leaves no command running.
    let ((give_stdin, stdin), (give_child, child)) = (channel::<ChildStdin>(), channel::<Child>());
    let (ended, end) = channel();
    let started = Builder::new()
        .spawn(move || stdin.recv().map(|mut stdin| io::copy(&mut input, &mut stdin)))
        .and_then(|_| Builder::new().spawn(move || child.recv().map(|mut child| ended.send(child.wait()))))
        .and_then(|_| command.spawn());
    let mut child = started.with_context(|| format!("cannot run {name}"))?;
    let (group, stdin) = (Pid::from_child(&child), child.stdin.take().expect("it was piped"));
    let _the_threads_wait_for_these = (give_stdin.send(stdin), give_child.send(child));
    let Ok(status) = end.recv_timeout(timeout) else {
        let _has_just_ended = kill_process_group(group, Signal::KILL);
        bail!("{name} gave no answer in {} s", timeout.as_secs());
    };
    let status = status?;
    if status.success() {
        let mut bytes = Vec::new();
        stdout.rewind().and_then(|()| stdout.read_to_end(&mut bytes))?;
        return Ok(String::from_utf8_lossy(&bytes).into());
    }
    let printed = file_tail(&mut stdout)?;
    let message = match file_tail(&mut stderr)? {
        words if !words.is_empty() => words,
        _ if printed.is_empty() => format!("{name} ended with {status}"),
        _ => format!("{name} ended with {status}: {printed}"),
    };
    bail!(Failure { message, printed })
}

/// The error of a command that has ended badly.
#[derive(Debug)]
pub struct Failure {
    message: String,
    /// The end of its standard output, which the message leaves out if there is a complaint.
    printed: String,
}

impl Failure {
    /// Whether the command has said these words, on either stream.
    pub fn says(&self, words: &str) -> bool {
        let words = one_line(words);
        self.message.contains(&words) || self.printed.contains(&words)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// Linux before 3.17 has no such files, and gets a temporary one.
fn in_memory(name: &str) -> io::Result<File> {
    match memfd_create(name, MemfdFlags::CLOEXEC) {
        Err(Errno::NOSYS) => tempfile::tempfile(),
        made => Ok(made?.into()),
    }
}

/// The end of a program's complaint, on one line.
pub fn output_tail(output: &[u8]) -> String {
    one_line(&String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL_BYTES as usize)..]))
}

pub fn file_tail(file: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(output_tail(&bytes))
}

/// Without the rows of `@` that ssh puts around a warning.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| word.chars().any(|c| c != '@')).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(line: &str, timeout: Duration) -> Result<String, String> {
        run(Command::new("sh").args(["-c", line]), &b"input"[..], timeout).map_err(|error| error.to_string())
    }

    #[test]
    fn a_command_gives_its_output_or_its_complaint_or_is_given_up() {
        assert_eq!(shell("cat; echo noise >&2", Duration::MAX).unwrap(), "input");
        assert_eq!(shell("printf '@@@\\nno\\nroute' >&2; exit 3", Duration::MAX).unwrap_err(), "no route");
        assert_eq!(shell("echo no; exit 3", Duration::MAX).unwrap_err(), "sh ended with exit status: 3: no");
        assert_eq!(shell("exit 3", Duration::MAX).unwrap_err(), "sh ended with exit status: 3");
        assert_eq!(shell("sleep 600", Duration::ZERO).unwrap_err(), "sh gave no answer in 0 s");
    }
}
