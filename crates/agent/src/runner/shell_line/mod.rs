//! A `run:` shell line: the options that make it stop at a failure, and the traps that say where.

mod and_lists;
mod blame;
mod lists;
mod syntax;
mod trap_pipe;

pub use and_lists::check_and_lists;
pub use lists::{LISTS_VARIABLE, ShellLists, quoted};

use blame::ShellSource;
use scalebox_model::{Cause, Outcome, opts_out_of_strictness, strict_line, strict_options};
use std::ffi::CString;
use std::io;
use std::os::fd::RawFd;
use std::path::Path;
use syntax::{Command, End, has_word};
use trap_pipe::{Event, TrapPipe, write_record};

/// Holds the options and traps. A shell's messages and `ps` then show little but the user's own text.
const PRELUDE_VARIABLE: &str = "SCALEBOX_PRELUDE";
/// This goes on the user's first line, so that the shell's line numbers are the user's.
pub const RUN_PRELUDE: &str = r#"eval "$SCALEBOX_PRELUDE"; "#;
const TRAIL_FILE: &str = "trail";
/// After these `sh` allows no other command, or would take one for a function's body.
const CONTINUING_WORDS: [&str; 9] = ["then", "elif", "else", "fi", "do", "done", "in", "{", "}"];

pub struct ShellLine {
    /// The text for `-c`.
    pub code: String,
    pub prelude: Option<CString>,
    /// None for a line that has opted out.
    source: Option<ShellSource>,
    trap_pipe: Option<TrapPipe>,
}

impl ShellLine {
    /// Only the options, for a line whose failure needs no explanation.
    pub fn untraced(line: &str, shell: &Path) -> Self {
        let code = match is_one_command(line) && !opts_out_of_strictness(line) {
            // After `&&` even bash 4 replaces itself with the command, instead of starting one more process.
            true => format!("{} && {line}", strict_options(is_bash(shell))),
            false => strict_line(line, is_bash(shell)),
        };
        Self { code, prelude: None, source: None, trap_pipe: None }
    }

    /// `name` is the shell's `$0`.
    pub fn new(line: &str, shell: &Path, name: &str, slot_dir: &Path) -> io::Result<Self> {
        let source = (!opts_out_of_strictness(line)).then(|| ShellSource::new(line, name));
        // A trap would keep the shell from replacing itself, and a lone command needs none to be named.
        if source.is_none() || is_one_command(line) {
            return Ok(Self { source, ..Self::untraced(line, shell) });
        }
        let trap_pipe = slot_dir.join(TRAIL_FILE);
        let options = strict_options(is_bash(shell));
        let prelude = [
            format!("{PRELUDE_VARIABLE}=unset {PRELUDE_VARIABLE}; {options}; _scalebox_trail=").as_bytes(),
            &shlex::bytes::try_quote(trap_pipe.as_os_str().as_encoded_bytes()).map_err(io::Error::other)?,
            traps(line, is_bash(shell)).as_bytes(),
        ]
        .concat();
        Ok(Self {
            code: RUN_PRELUDE.to_owned() + &if is_bash(shell) { line.into() } else { with_line_numbers(line) },
            prelude: Some(CString::new(prelude)?),
            source,
            trap_pipe: Some(TrapPipe::open(&trap_pipe)?),
        })
    }

    /// Call [`Self::read_trap_pipe`] when this is readable, or the shell may wait for room.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.trap_pipe.as_ref().map(TrapPipe::descriptor)
    }

    pub fn read_trap_pipe(&mut self) {
        self.trap_pipe.iter_mut().for_each(TrapPipe::read);
    }

    /// Call it after each run. Gives the outcome with the failed command named, if a command has failed.
    pub fn failure(&mut self, outcome: Outcome, stderr: &[u8]) -> Option<(Outcome, String)> {
        let (records, source) =
            (self.trap_pipe.as_mut().map(TrapPipe::take).unwrap_or_default(), self.source.as_ref()?);
        match outcome.cause {
            _ if outcome.is_success() => {
                let (code, message) = source.unnoticed_failure(&records)?;
                Some((Outcome { cause: Cause::Background, code }, message))
            }
            Cause::Exit | Cause::Signal => Some((outcome, source.explain(outcome, &records, stderr)?)),
            _ => None,
        }
    }
}

pub fn is_bash(shell: &Path) -> bool {
    shell.ends_with("bash")
}

fn substitutes_processes(text: &str) -> bool {
    text.contains("<(") || text.contains(">(")
}

fn is_one_command(line: &str) -> bool {
    matches!(syntax::commands(line).as_deref(), Some([only @ Command { end: End::Line | End::Semicolon, .. }])
        if !only.text(line).starts_with('(') && !substitutes_processes(line))
}

fn sends_signals(line: &str) -> bool {
    ["kill", "pkill", "killall"].iter().any(|word| has_word(line, word))
}

/// Whether the line starts jobs with `&` and shows no interest in how they end.
fn forgets_jobs(line: &str) -> bool {
    syntax::commands(line).is_some_and(|all| all.iter().any(|command| command.end == End::Background))
        && !["wait", "disown", "coproc"].iter().any(|word| has_word(line, word))
        && !sends_signals(line)
        && !substitutes_processes(line)
}

/// A shell collects a job that ends before it does, so only the shell can tell of that job's failure.
fn traps(line: &str, is_bash: bool) -> String {
    let forgets_jobs = forgets_jobs(line);
    // Neither `set -x` nor `set -e` may notice a trap.
    let trap = |body: &str, condition: &str| format!("; trap '{{ {body}; }} 2>/dev/null || :' {condition}");
    let record = |event, line| format!(r#"{} >>"$_scalebox_trail""#, write_record(event, line, is_bash));
    let on_success = if forgets_jobs { check_jobs(is_bash, &record(Event::Job, "")) } else { String::new() };
    let on_failure = record(Event::Exit, "${_scalebox_line-}");
    let mut traps = String::new();
    // With an EXIT trap bash catches TERM, and a job that it has only just forked may then swallow that signal.
    let may_signal_a_job = sends_signals(line) && line.replace("&&", "").replace(">&", "").contains('&');
    if !(is_bash && may_signal_a_job) {
        traps += &trap(&format!("case $? in 0) {on_success};; *) {on_failure};; esac"), "EXIT");
    }
    if is_bash {
        traps += "; set -E";
        traps += &trap(&format!("case $- in *e*) {};; esac", record(Event::Error, "$LINENO")), "ERR");
    }
    if is_bash && forgets_jobs {
        traps += &trap(r#": "${_scalebox_jobs[${!:-0}]=}" "$_""#, "DEBUG");
    }
    traps
}

/// The commands that run `report` for each job that has failed. `sh` knows only of the last job.
///
/// A job that ends between the check and the shell's exit is missed, so one that fails at once is given time to.
fn check_jobs(is_bash: bool, report: &str) -> String {
    let earlier = if is_bash { r#""${!_scalebox_jobs[@]}""# } else { "" };
    let pause = "if kill -0 $!; then sleep 0.02 || :; fi";
    let check = format!(r#"kill -0 "$_scalebox_job" || wait "$_scalebox_job" || {report}"#);
    format!(r#"if [ -n "${{!-}}" ]; then {pause}; for _scalebox_job in {earlier} "$!"; do {check}; done; fi"#)
}

/// `sh` has no ERR trap, so each line notes its own number. A text that could tell the difference stays as it is.
fn with_line_numbers(line: &str) -> String {
    let commands = syntax::commands(line).filter(|_| !line.contains("$?") && !line.contains("${?")).unwrap_or_default();
    let mut numbered = line.to_owned();
    for (index, command) in commands.iter().enumerate().rev() {
        let (before, text) = line.split_at(command.span.start);
        let follows_a_whole_command = commands[..index].last().is_none_or(|previous| {
            let names_function = previous.text(line).replace(' ', "").ends_with("()");
            matches!(previous.end, End::Line | End::Semicolon | End::Background) && !names_function
        });
        let starts_line = before.rsplit('\n').next().is_some_and(|indent| indent.trim().is_empty());
        let first_word = text.split(|c: char| c.is_whitespace() || ";&|<>(".contains(c)).next().unwrap_or_default();
        if starts_line && follows_a_whole_command && !CONTINUING_WORDS.contains(&first_word) {
            numbered.insert_str(before.len(), &format!("_scalebox_line={}; ", before.matches('\n').count() + 1));
        }
    }
    numbered
}
