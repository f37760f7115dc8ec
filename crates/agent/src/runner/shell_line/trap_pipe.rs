//! The named pipe through which a shell line's traps tell the runner what has failed.

use rustix::fs::{CWD, Mode, OFlags};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;

/// A line may outlive any number of failed subshells. Only the last records matter.
const KEPT_BYTES: usize = 64 << 10;

/// The pipe has a name, so that the script inherits no descriptor.
pub struct TrapPipe {
    pipe: OwnedFd,
    written: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Event {
    /// A command has failed under `set -e`.
    #[default]
    Error,
    /// The shell ends with a code other than 0.
    Exit,
    /// The shell ends with 0, though a command that it started with `&` has failed.
    Job,
}

/// What a trap has seen. `sh` gives only the code and the line.
#[derive(Default)]
pub struct TrapRecord {
    pub event: Event,
    pub code: i32,
    pub line: Option<usize>,
    pub is_in_subshell: bool,
    /// The codes of the last pipeline's stages.
    pub stages: Vec<i32>,
    pub file: String,
    pub command: String,
}

/// The shell command that writes a record. The last argument leaves `$_` as it was.
pub fn write_record(event: Event, line: &str, is_bash: bool) -> String {
    let rest = r#""$BASH_SUBSHELL" "${PIPESTATUS[*]/%/ }" "${BASH_SOURCE-}" "$BASH_COMMAND" "$_""#;
    let format = r"%s\037%s\037%s\037%s\037%s\037%s\037%.500s\000%.0s";
    format!(r#"printf "{format}" {} "$?" "{line}" {}"#, event as u8, if is_bash { rest } else { "" })
}

impl TrapRecord {
    fn parse(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.splitn(7, '\x1f').collect();
        let [event, code, line, depth, stages, file, command] = fields[..] else { return None };
        Some(Self {
            event: [Event::Error, Event::Exit, Event::Job].into_iter().find(|it| event.parse() == Ok(*it as u8))?,
            code: code.parse().ok()?,
            line: line.parse().ok(),
            is_in_subshell: !matches!(depth, "" | "0"),
            // The script's `IFS`, whatever it is, stands between the codes.
            stages: stages.split(|c: char| !c.is_ascii_digit()).filter_map(|code| code.parse().ok()).collect(),
            file: file.into(),
            command: command.into(),
        })
    }
}

impl TrapPipe {
    pub fn open(path: &Path) -> io::Result<Self> {
        // The runner's last slot may have had one.
        let _ = std::fs::remove_file(path);
        rustix::fs::mkfifoat(CWD, path, Mode::empty())?;
        // The tasks' umask must not keep them from writing.
        rustix::fs::chmod(path, Mode::RUSR | Mode::WUSR)?;
        let pipe = rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { pipe, written: Vec::new() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.pipe.as_raw_fd()
    }

    pub fn read(&mut self) {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut buffer) {
            self.written.extend(&buffer[..length]);
            self.written.drain(..self.written.len().saturating_sub(KEPT_BYTES));
        }
    }

    pub fn take(&mut self) -> Vec<TrapRecord> {
        self.read();
        String::from_utf8_lossy(&std::mem::take(&mut self.written)).split('\0').filter_map(TrapRecord::parse).collect()
    }
}
