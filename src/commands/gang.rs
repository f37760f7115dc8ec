//! `gang`: commands that one member of a gang runs in another's slot.

use super::example;
use crate::client::Client;
use crate::context::{Context, variable};
use anyhow::{Context as _, Result, ensure};
use scalebox_model::Text;
use scalebox_protocol::{RemoteCommand, RequestId, ask};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

/// How long a member waits for its commands after member 0 has ended. A launcher's daemons end a moment after it.
const LAST_COMMANDS: Duration = Duration::from_secs(2);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a shell command in a member's slot, as `ssh` would on its host, and exit with its code
    #[command(after_help = example!("for member in $(cat $GANG_HOSTFILE); do scalebox gang exec $member hostname; done"))]
    Exec {
        /// A line of $GANG_HOSTFILE
        member: String,
        /// Joined by spaces, these are one line for `sh -c`
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "WORD")]
        words: Vec<OsString>,
    },
    /// What a member runs under `gang_start: first`, unless it is member 0
    #[command(hide = true)]
    Serve,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        ensure!(context.client.in_task(), "this is only for a task with `gang` and `gang_start: first`");
        match self {
            Self::Exec { member, words } => exec(&mut context.client, member, words.join(" ".as_ref())),
            Self::Serve => serve(&mut context.client),
        }
    }
}

fn shell(line: OsString) -> std::process::Command {
    let mut command = std::process::Command::new("/bin/sh");
    command.arg("-c").arg(line).stdin(Stdio::null());
    command
}

fn exec(client: &mut Client, name: String, line: OsString) -> Result<()> {
    let names = variable::<String>("GANG_HOSTFILE")?.and_then(|path| std::fs::read_to_string(path).ok());
    if names.is_some_and(|names| names.lines().next() == Some(&name)) {
        return Err(shell(line).exec()).context("cannot start /bin/sh");
    }
    let code = client.call(ask::RunInMember { name, line: Text(line.into_vec()) })?;
    std::process::exit(code as i32)
}

/// The exit code of each command that the member has been given, once it has one.
type Codes = (Mutex<BTreeMap<RequestId, Option<i64>>>, Condvar);

fn serve(client: &mut Client) -> Result<()> {
    let codes = Arc::new(Codes::default());
    let lock = || codes.0.lock().expect("no thread panics with the lock");
    while let Some(RemoteCommand { id, line }) = client.call(ask::NextCommand)? {
        // A server that has started again gives a command anew.
        let known = lock().get(&id).copied();
        match known {
            Some(Some(code)) => client.call(ask::CommandEnded { id, code })?,
            Some(None) => {}
            None => {
                lock().insert(id, None);
                let (mut client, codes) = (client.sibling(), codes.clone());
                scalebox_outside::start_thread(move || run(&mut client, id, line, &codes));
            }
        }
    }
    drop(codes.1.wait_timeout_while(lock(), LAST_COMMANDS, |codes| codes.values().any(Option::is_none)));
    Ok(())
}

fn run(client: &mut Client, id: RequestId, line: Text, codes: &Codes) {
    let code = match shell(OsString::from_vec(line.0)).status() {
        Ok(status) => status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1).into(),
        Err(error) => {
            crate::output::note(format_args!("cannot start /bin/sh: {error}"));
            127
        }
    };
    codes.0.lock().expect("no thread panics with the lock").insert(id, Some(code));
    codes.1.notify_all();
    // It is refused only once the gang has ended.
    let _ = client.call(ask::CommandEnded { id, code });
}
