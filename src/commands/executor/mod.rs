//! `executor`: the commands behind Python's `Executor`.
//!
//! `executor serve` lives as long as one `Executor`. It takes pickled calls from the *driver*, which is the user's
//! program, makes tasks of them, and hands their results back. Python only pickles and keeps the futures.

mod app;
mod calls;
mod frames;
mod session;

use super::example;
use crate::context::Context;
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_model::Text;
use scalebox_protocol::{TRANSFER_BYTES, ask};
use std::io::Read;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run the calls that come on standard input, which is a socket
    #[command(after_help = example!("scalebox executor serve '{\"worker\":[\"python3\",\"worker.py\"]}'"))]
    Serve { settings: String },
    /// Keep standard input as a blob of the app
    #[command(after_help = example!("scalebox executor put --app-id 3 c0ffee < value"))]
    Put { name: String },
    /// Print a blob
    #[command(after_help = example!("scalebox executor get --app-id 3 c0ffee > value"))]
    Get { name: String },
    /// Delete a blob
    #[command(after_help = example!("scalebox executor delete --app-id 3 c0ffee"))]
    Delete { name: String },
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Serve { settings } => {
                session::serve(&serde_json::from_str(&settings).context("the settings are not valid")?, context)
            }
            Self::Put { name } => in_pieces(context, |context, app, offset| {
                let mut bytes = Vec::with_capacity(TRANSFER_BYTES);
                let length = std::io::stdin().take(TRANSFER_BYTES as u64).read_to_end(&mut bytes)?;
                context.client.call(ask::WriteBlob { app, name: name.clone(), offset, bytes: Text(bytes) })?;
                Ok(length)
            }),
            Self::Get { name } => in_pieces(context, |context, app, offset| {
                let bytes = context.client.call(ask::ReadBlob { app, name: name.clone(), offset })?.0;
                output::write(&bytes).map(|()| bytes.len())
            }),
            Self::Delete { name } => {
                let app = context.app()?;
                context.client.call(ask::DeleteBlob { app, name })
            }
        }
    }
}

/// `move_piece` gives the length of the piece at an offset.
fn in_pieces(
    context: &mut Context,
    move_piece: impl Fn(&mut Context, scalebox_model::AppId, u64) -> Result<usize>,
) -> Result<()> {
    let (app, mut offset) = (context.app()?, 0);
    while move_piece(context, app, offset)? == TRANSFER_BYTES {
        offset += TRANSFER_BYTES as u64;
    }
    Ok(())
}
