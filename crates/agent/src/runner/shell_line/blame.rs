//! Puts into words which command of a shell line has failed.

use super::syntax::{Command, End, commands};
use super::trap_pipe::{Event, TrapRecord};
use crate::runner::phrases::{ending, listed, quoted};
use scalebox_model::Outcome;

const BROKEN_PIPE: i32 = Outcome::signal(libc::SIGPIPE).code;
const BROKEN_PIPE_ADVICE: &str = ": the stage after it stopped reading, as `head` does. If that is meant, write the \
    stage as `{ COMMAND || [ $? = 141 ]; }`, or put `set +o pipefail` before the pipeline";

pub struct ShellSource {
    text: String,
    /// The shell's `$0`, with which its complaints start.
    name: String,
    /// Empty where the text's structure is not certain.
    commands: Vec<Command>,
}

impl ShellSource {
    pub fn new(text: &str, name: &str) -> Self {
        Self { text: text.into(), name: name.into(), commands: commands(text).unwrap_or_default() }
    }

    /// Names the command at which a shell has failed.
    pub fn explain(&self, outcome: Outcome, records: &[TrapRecord], stderr: &[u8]) -> Option<String> {
        let ended = ending(outcome);
        if let Some(record) = fatal_error(records, outcome.code) {
            return Some(self.describe(record, record.line));
        }
        let exit = records.iter().rfind(|record| record.event == Event::Exit && !record.is_in_subshell);
        let is_asked_for = exit.is_some_and(|record| record.command.starts_with("exit"));
        if let Some((line, complaint)) = self.complaint(stderr).filter(|_| !is_asked_for) {
            return Some(format!("line {line}: {} {ended}: {complaint}", quoted(self.line(line)?)));
        }
        match (exit, &self.commands[..]) {
            (Some(record), _) if !record.command.is_empty() => Some(self.describe(record, self.line_with(record))),
            (Some(TrapRecord { line: Some(line), .. }), _) => {
                Some(format!("line {line}: {} {ended}", quoted(self.line(*line)?)))
            }
            (_, [only]) => Some(format!("{} {ended}", self.cite(only))),
            _ if !self.text.trim_end().contains('\n') => Some(format!("line 1: {} {ended}", quoted(&self.text))),
            _ => None,
        }
    }

    /// For a shell that has succeeded: the code and the name of a job or a `>(…)` that failed while it ran.
    pub fn unnoticed_failure(&self, records: &[TrapRecord]) -> Option<(i32, String)> {
        let mut errors = records.iter().filter(|record| record.event == Event::Error && record.is_in_subshell);
        let Some(job) = records.iter().find(|record| record.event == Event::Job) else {
            let is_output = |text: &str| text.contains(">(") && !text.contains("<(");
            let error = errors.find(|error| error.line.and_then(|line| self.line(line)).is_some_and(is_output))?;
            return Some((error.code, format!("{}, in a process substitution", self.describe(error, error.line))));
        };
        let what = match errors.rfind(|error| error.code == job.code) {
            Some(error) => self.describe(error, error.line),
            None => {
                let jobs = self.commands.iter().filter(|command| command.end == End::Background);
                format!("{} {}", listed(jobs.map(|job| self.cite(job)), " or "), ending(Outcome::exit(job.code)))
            }
        };
        Some((job.code, format!("{what}, in the background")))
    }

    fn describe(&self, record: &TrapRecord, line: Option<usize>) -> String {
        // These are bash's names for the `-c` text, in its different versions.
        let is_own = ["", "main", "environment", &self.name].contains(&record.file.as_str());
        let place = match line {
            Some(line) if is_own => format!("line {line}: "),
            Some(line) => format!("line {line} of {}: ", record.file),
            None => String::new(),
        };
        let (what, code) = match failed_stage(record) {
            Some(stage) => (self.stage(line.filter(|_| is_own), stage, record), record.stages[stage]),
            None => (quoted(&record.command), record.code),
        };
        match code {
            BROKEN_PIPE if record.stages.len() > 1 || record.command.contains('|') => {
                format!("{place}{what} was ended by SIGPIPE (code {code}){BROKEN_PIPE_ADVICE}")
            }
            _ => format!("{place}{what} {}", ending(Outcome::exit(code))),
        }
    }

    /// Bash gives the codes of all stages but the text of only one, so the others are looked up in the source.
    fn stage(&self, line: Option<usize>, stage: usize, record: &TrapRecord) -> String {
        let count = record.stages.len();
        let position = format!("stage {} of {count}", stage + 1);
        let mut pipelines = self.commands.split_inclusive(|command| command.end != End::Pipe).filter(|stages| {
            let lines = self.line_at(stages[0].span.start)..=self.line_at(stages[stages.len() - 1].span.end);
            stages.len() == count && line.is_some_and(|line| lines.contains(&line))
        });
        match (pipelines.next(), pipelines.next(), line.and_then(|line| self.line(line))) {
            (Some(stages), None, _) => format!("{} ({position})", quoted(stages[stage].text(&self.text))),
            (.., Some(text)) => format!("{position} of the pipeline in {}", quoted(text)),
            _ => format!("{position} of the pipeline with {}", quoted(&record.command)),
        }
    }

    /// What the shell itself said last, as for an unset variable or a syntax error, which no trap is told.
    fn complaint(&self, stderr: &[u8]) -> Option<(usize, String)> {
        let parse = |text: &str| {
            let rest = text.strip_prefix(&self.name)?.strip_prefix(": ")?;
            let (line, complaint) = rest.trim_start_matches("-c: ").trim_start_matches("line ").split_once(": ")?;
            Some((line.parse().ok()?, complaint.to_owned()))
        };
        // After a syntax error, bash repeats the line.
        String::from_utf8_lossy(stderr).lines().rev().map_while(parse).find(|(_, text)| !text.starts_with('`'))
    }

    /// An EXIT trap is not told the line.
    fn line_with(&self, record: &TrapRecord) -> Option<usize> {
        if !self.text.trim_end().contains('\n') {
            return Some(1);
        }
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        let command = squeezed(&record.command);
        let mut found = (1..).zip(self.text.lines()).filter(|(_, text)| squeezed(text).contains(&command));
        found.next().filter(|_| found.next().is_none()).map(|(line, _)| line)
    }

    fn cite(&self, command: &Command) -> String {
        format!("line {}: {}", self.line_at(command.span.start), quoted(command.text(&self.text)))
    }

    fn line(&self, number: usize) -> Option<&str> {
        self.text.lines().nth(number.checked_sub(1)?)
    }

    fn line_at(&self, offset: usize) -> usize {
        self.text[..offset].matches('\n').count() + 1
    }
}

/// The error that ended the shell, or the one in a subshell that led to it.
fn fatal_error(records: &[TrapRecord], code: i32) -> Option<&TrapRecord> {
    let errors: Vec<_> = records.iter().filter(|record| record.event == Event::Error).collect();
    let mut at = errors.iter().position(|error| !error.is_in_subshell && error.code == code)?;
    let has_subshells = |error: &TrapRecord| error.stages.len() > 1 || error.command.starts_with('(');
    while at > 0 && has_subshells(errors[at]) && errors[at - 1].code == code {
        at -= 1;
    }
    // After a failed redirection of a loop or a group, bash still shows the command before it.
    let error = errors[at];
    (error.stages.contains(&code) || error.command.starts_with("[[") || error.command.starts_with("(("))
        .then_some(error)
}

/// The first stage of a pipeline that failed, since the later ones then lacked input. A broken pipe is only the result
/// of another stage's end.
fn failed_stage(record: &TrapRecord) -> Option<usize> {
    let stages = Some(&record.stages).filter(|stages| stages.len() > 1 && stages.contains(&record.code))?;
    let by_itself = stages.iter().position(|code| ![0, BROKEN_PIPE].contains(code));
    by_itself.or_else(|| stages.iter().rposition(|code| *code != 0))
}
