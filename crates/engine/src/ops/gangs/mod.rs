//! Gangs: tasks that take several slots at once, as one attempt.

pub(crate) mod commands;
pub(crate) mod end;
pub(crate) mod start;
