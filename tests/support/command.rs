//! One call of a program: its arguments, variables and input, and what came of it.

use super::Process;
use serde_json::Value;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

#[must_use = "a call does nothing until it is run"]
pub struct Call {
    command: Command,
    input: Vec<u8>,
    input_is_file: bool,
}

#[derive(Debug)]
pub struct Ended {
    /// 128 + N after signal N.
    pub code: i32,
    pub stdout: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr: String,
}

impl Call {
    pub(super) fn new(command: Command) -> Self {
        Self { command, input: Vec::new(), input_is_file: false }
    }

    /// A further argument, exactly as it is.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// Standard input, through a pipe. Without it, standard input is empty.
    pub fn stdin(mut self, input: impl AsRef<[u8]>) -> Self {
        self.input = input.as_ref().into();
        self
    }

    /// Standard input, as a regular file.
    pub fn stdin_file(self, input: impl AsRef<[u8]>) -> Self {
        Self { input_is_file: true, ..self.stdin(input) }
    }

    /// For what the other methods do not cover, such as another user.
    pub fn configure(mut self, configure: impl FnOnce(&mut Command)) -> Self {
        configure(&mut self.command);
        self
    }

    /// Starts it with standard input open, for [`Process::send`].
    pub fn spawn(self) -> Process {
        Process::start(self.command, Stdio::piped())
    }

    #[track_caller]
    pub fn run(self) -> Ended {
        if self.input_is_file {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&self.input).and_then(|()| file.rewind()).unwrap();
            return Process::start(self.command, file.into()).wait();
        }
        let (reader, mut writer) = std::io::pipe().unwrap();
        // The command need not read it all.
        std::thread::spawn(move || writer.write_all(&self.input));
        Process::start(self.command, reader.into()).wait()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Ended {
        let shown = show(&self.command);
        let ended = self.run();
        assert_eq!(ended.code, code, "{shown}\n--- stdout\n{}\n--- stderr\n{}", ended.stdout, ended.stderr);
        ended
    }

    /// Standard output of a command that must succeed.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }

    /// Standard error of a command that must exit with `code`.
    #[track_caller]
    pub fn fails(self, code: i32) -> String {
        self.exits(code).stderr
    }

    /// The lines of standard output, each a JSON value.
    #[track_caller]
    pub fn rows(self) -> Vec<Value> {
        self.ok().lines().map(parse_json).collect()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        parse_json(&self.ok())
    }

    /// The id that a successful `run` prints.
    #[track_caller]
    pub fn app_id(self) -> u64 {
        self.exits(0).app_id()
    }
}

impl Ended {
    /// From standard output, or from standard error after `run --wait -- CMD`.
    #[track_caller]
    pub fn app_id(&self) -> u64 {
        app_id_in(&self.stderr).or_else(|| app_id_in(&self.stdout)).unwrap_or_else(|| panic!("no app id in {self:?}"))
    }
}

pub(super) fn app_id_in(text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix("{\"app_id\":")?.strip_suffix('}')?.parse().ok())
}

pub(super) fn show(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy().chars().take(200).collect()).collect::<Vec<String>>().join(" ")
}

#[track_caller]
fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("not JSON ({error}): {text}"))
}
