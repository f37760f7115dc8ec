//! `plan` and `simulate`, which need no server but for `plan --live`.

use crate::context::Context;
use crate::exit::Exit;
use crate::listing::Format;
use crate::output;
use anyhow::Result;
use scalebox_capacity::{Answer, plan, simulate};

pub fn plan(args: &plan::Args, context: &mut Context) -> Result<()> {
    let (json, started) = (matches!(context.format(), Format::Json), std::time::Instant::now());
    print(if args.live {
        plan::run_on(&super::live::workload(context)?, args, json, started)?
    } else {
        plan::run(args, json)?
    })
}

pub fn simulate(args: &simulate::Args, context: &Context) -> Result<()> {
    print(simulate::run(args, matches!(context.format(), Format::Json))?)
}

fn print(answer: Answer) -> Result<()> {
    answer.notes.iter().for_each(output::note);
    output::write(answer.text.as_bytes())?;
    let Some(failure) = answer.failure else { return Ok(()) };
    output::note(failure);
    Err(Exit::FAILED.into())
}
