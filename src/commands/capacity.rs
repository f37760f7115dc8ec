//! `plan` and `simulate`, which need no server.

use crate::context::Context;
use crate::exit::Exit;
use crate::listing::Format;
use crate::output;
use anyhow::Result;
use scalebox_capacity::{Answer, plan, simulate};

pub fn plan(args: &plan::Args, context: &Context) -> Result<()> {
    print(plan::run(args, matches!(context.format(), Format::Json))?)
}

pub fn simulate(args: &simulate::Args, context: &Context) -> Result<()> {
    print(simulate::run(args, matches!(context.format(), Format::Json))?)
}

fn print(answer: Answer) -> Result<()> {
    output::write(answer.text.as_bytes())?;
    let Some(failure) = answer.failure else { return Ok(()) };
    output::note(failure);
    Err(Exit::FAILED.into())
}
