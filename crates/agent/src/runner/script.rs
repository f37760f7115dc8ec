//! Runs a file as people save it: with no run bit, no `#!` line, a BOM or CRLF line ends.

use super::spawn::Spawner;
use crate::files::{find_program, is_executable};
use scalebox_model::{is_utf16, limits, without_bom};
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const HEAD_BYTES: u64 = 512;
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "ksh", "zsh"];

/// A program that is started many times. While it can be executed as it is, it is looked up and read only once.
pub struct Script {
    name: OsString,
    executable: Option<PathBuf>,
}

/// The shell for `run:` lines and for scripts that name no interpreter.
pub fn shell(search_path: &OsStr) -> PathBuf {
    find_program("bash".as_ref(), search_path).unwrap_or_else(|| "/bin/sh".into())
}

impl Script {
    pub fn new(name: impl Into<OsString>) -> Self {
        Self { name: name.into(), executable: None }
    }

    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// The error says why it cannot start, in the user's terms.
    pub fn start(
        &mut self,
        spawner: &Spawner,
        search_path: &OsStr,
        arguments: &[&OsStr],
        variables: &[CString],
    ) -> Result<libc::pid_t, String> {
        let argv = [&[self.name.as_os_str()], arguments].concat();
        if let Some(Ok(pid)) = self.executable.as_ref().map(|path| spawner.spawn(path.as_os_str(), &argv, variables)) {
            return Ok(pid);
        }
        self.executable = None;
        let cannot = |cause: String| format!("cannot start {}: {cause}", self.name.display());
        let path = find_program(&self.name, search_path).ok_or_else(|| cannot("not found on PATH".into()))?;
        let Some(words) = interpreter_words(&path, search_path).map_err(cannot)? else {
            let pid = spawner.spawn(path.as_os_str(), &argv, variables).map_err(|error| cannot(explain(&error)))?;
            self.executable = Some(path);
            return Ok(pid);
        };
        let argv: Vec<&OsStr> = words.iter().map(OsString::as_os_str).chain(arguments.iter().copied()).collect();
        spawner.spawn(argv[0], &argv, variables).map_err(|error| cannot(format!("{}: {error}", argv[0].display())))
    }
}

fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOENT) => "the loader that it was built for is not found here".into(),
        Some(libc::ENOEXEC) => "it is neither a script nor a program for this machine".into(),
        _ => error.to_string(),
    }
}

fn read_start(path: &Path, bytes: u64) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    File::open(path)?.take(bytes).read_to_end(&mut text).map(|_| text)
}

/// The command that runs the file, or None if the kernel can execute it as it is.
fn interpreter_words(path: &Path, search_path: &OsStr) -> Result<Option<Vec<OsString>>, String> {
    let head = match read_start(path, HEAD_BYTES) {
        Ok(head) => head,
        Err(_) if is_executable(path) => return Ok(None),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let dangling = |target: PathBuf| format!("it is a link to {}, which is not found here", target.display());
            return Err(path.read_link().map_or("not found: no such file".into(), dangling));
        }
        Err(error) => return Err(error.to_string()),
    };
    if is_utf16(&head) {
        return Err("it is UTF-16 text; save it as UTF-8".into());
    }
    let first_line = without_bom(&head).split(|&byte| byte == b'\n').next().unwrap_or_default();
    if first_line.contains(&0) {
        let cause = "it is not executable: it has no run bit (`chmod +x` sets it), or its file system is noexec";
        return if is_executable(path) { Ok(None) } else { Err(cause.into()) };
    }
    let named = shebang_words(first_line);
    if let Some(interpreter) = named.first().filter(|interpreter| !Path::new(interpreter).exists()) {
        return Err(format!("its #! line names {}, which is not found here", interpreter.display()));
    }
    let is_shell = named.is_empty() || named.iter().any(|word| names_shell(word));
    let has_crlf = first_line.ends_with(b"\r") || (is_shell && head.windows(2).any(|pair| pair == b"\r\n"));
    let is_clean = !has_crlf && without_bom(&head) == head;
    if is_clean && !named.is_empty() && is_executable(path) {
        return Ok(None);
    }
    let mut words = if named.is_empty() { vec![shell(search_path).into()] } else { named };
    if !is_clean && is_shell {
        words.extend(["-c".into(), cleaned_text(path)?]);
    }
    words.push(path.into());
    Ok(Some(words))
}

/// As the kernel reads the line: a program, and all the rest as one argument.
fn shebang_words(line: &[u8]) -> Vec<OsString> {
    let command = line.strip_prefix(b"#!").unwrap_or_default().trim_ascii();
    let words = command.splitn(2, u8::is_ascii_whitespace).map(<[u8]>::trim_ascii).filter(|word| !word.is_empty());
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}

fn names_shell(word: &OsStr) -> bool {
    word.as_bytes().split(|byte| b"/ ".contains(byte)).any(|part| SHELLS.iter().any(|shell| shell.as_bytes() == part))
}

/// A shell takes CR for part of a word, so it gets the clean text with `-c`, which keeps `$0` but not `BASH_SOURCE`.
fn cleaned_text(path: &Path) -> Result<OsString, String> {
    let text = read_start(path, limits::BODY_BYTES as u64).map_err(|error| error.to_string())?;
    if text.len() == limits::BODY_BYTES || text.windows(11).any(|word| word == b"BASH_SOURCE") {
        return Err("it has CRLF line ends or a BOM, which a shell cannot read; `dos2unix` removes them".into());
    }
    let lines = without_bom(&text).split(|&byte| byte == b'\n');
    let lines: Vec<_> = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line)).collect();
    Ok(OsString::from_vec(lines.join(&b'\n')))
}
