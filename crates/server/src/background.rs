//! Starting a server in the background, and how that server reports to the command that started it.

use crate::lock_file::AlreadyLocked;
use anyhow::{Context, bail};
use scalebox_protocol::{Home, connect_unix, private_file};
use std::io::{Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

const READY: &str = "ready";
const LOCKED: &str = "taken: ";
/// How long a server that holds the home may take to start listening, or to leave.
const TIMEOUT: Duration = Duration::from_secs(45);

/// Returns once a server, whoever started it, takes connections.
pub fn start_in_background(home: &Home) -> anyhow::Result<()> {
    home.create().with_context(|| format!("cannot create {}", home.0.display()))?;
    // Commands that start at once take turns on this lock, so all but the first find a server running.
    let turn = private_file()
        .open(home.0.join("start.lock"))
        .with_context(|| format!("cannot write in {}", home.0.display()))?;
    turn.lock().with_context(|| format!("cannot lock a file in {}", home.0.display()))?;
    let (started, mut pause) = (Instant::now(), Duration::from_millis(5));
    while connect_unix(&home.server_socket()).is_err() {
        let mut child = crate::own_binary(home, &["server", "start", "--background"])?
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a server")?;
        let mut report = String::new();
        child.stdout.take().expect("it was piped").read_to_string(&mut report)?;
        // With no room for the thread, a server that ends stays a zombie until this process does.
        let _ = std::thread::Builder::new().spawn(move || child.wait());
        match report.strip_prefix(LOCKED) {
            None if report == READY => break,
            None if report.is_empty() => bail!("the server ended as it started; see {}", home.log().display()),
            None => bail!("{report}"),
            Some(holder) if started.elapsed() > TIMEOUT => bail!("{holder}, but it takes no connections"),
            Some(_) => std::thread::sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(500));
    }
    Ok(())
}

/// Closes the descriptors inherited from the starter, so that a pipeline which the starter was part of can end.
pub(crate) fn detach() {
    let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<i32> = descriptors.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: this runs before the process has opened anything that it still uses.
        unsafe { libc::close(descriptor) };
    }
}

/// Tells the starter whether the server is up, and closes the pipe that the starter waits on.
pub(crate) fn report<T>(started: &anyhow::Result<T>) {
    let report = match started {
        Ok(_) => READY.into(),
        Err(error) => match error.downcast_ref::<AlreadyLocked>() {
            Some(locked) if locked.is_on_this_machine => format!("{LOCKED}{locked}"),
            _ => format!("{error:#}"),
        },
    };
    let mut stdout = std::io::stdout();
    let _starter_has_gone = stdout.write_all(report.as_bytes()).and_then(|()| stdout.flush());
    let _ = rustix::stdio::dup2_stdout(std::io::stderr());
}
