//! How an error becomes a message and an exit code.

use crate::output::{self, PipeClosed};
use scalebox_protocol::{Refusal, RefusalKind};
use std::process::ExitCode;

/// Ends the command with this code. What there was to say has been said.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("exit code {0}")]
pub struct Exit(pub u8);

impl Exit {
    pub const FAILED: Self = Self(1);
    pub const NOT_FOUND: Self = Self(2);
    pub const TIMED_OUT: Self = Self(124);
    pub const INTERRUPTED: Self = Self(130);
    pub const OUTPUT_UNREAD: Self = Self(141);
}

pub fn not_found(message: impl Into<String>) -> anyhow::Error {
    RefusalKind::NotFound.because(message).into()
}

/// Ends a command that has printed all that it could, with 1 if that is not the whole.
pub fn incomplete(gaps: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
    let said = gaps.into_iter().inspect(|gap| output::tell("incomplete", gap)).count();
    if said > 0 { Err(Exit::FAILED.into()) } else { Ok(()) }
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    if error.is::<PipeClosed>() {
        return ExitCode::SUCCESS;
    }
    if let Some(Exit(code)) = error.downcast_ref() {
        return ExitCode::from(*code);
    }
    output::tell("error", format_args!("{error:#}"));
    let missing = error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.kind == RefusalKind::NotFound);
    ExitCode::from(if missing { Exit::NOT_FOUND.0 } else { Exit::FAILED.0 })
}
