//! The command of `run -- CMD` and `parallel`, whose placeholders are filled from each task.

use super::spawn::variable;
use crate::wire::RunnerConfig;
use scalebox_model::{JOB_NUMBER, JOB_VARIABLES, LineCommand, Run};
use scalebox_protocol::Assignment;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;

pub struct JobLine {
    command: LineCommand,
    /// `{%}`
    slot: String,
}

impl JobLine {
    pub fn of(config: &RunnerConfig) -> Option<Self> {
        let (Some(Run::Argv(argv)), Some(syntax)) = (&config.run, &config.line) else { return None };
        Some(Self { command: LineCommand::new(argv, syntax.clone()), slot: (config.seq + 1).to_string() })
    }

    /// `check` may refuse each value that goes into the command.
    pub fn argv(
        &self,
        task: &Assignment,
        check: impl Fn(&[u8]) -> Result<(), String>,
    ) -> Result<Vec<OsString>, String> {
        let number = task.headers.get(JOB_NUMBER).map(String::as_str);
        let argv = self.command.argv(&task.body.0, number, &self.slot, check)?;
        Ok(argv.into_iter().map(OsString::from_vec).collect())
    }

    pub fn variables<'a>(&'a self, task: &'a Assignment) -> impl Iterator<Item = CString> {
        let values = task.headers.get(JOB_NUMBER).into_iter().flat_map(|number| [number, &self.slot]);
        JOB_VARIABLES.into_iter().zip(values).filter_map(|(name, value)| variable(name.as_ref(), value.as_ref()).ok())
    }
}
