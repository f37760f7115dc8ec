//! Ctrl-C on `run --wait`: stop the app's tasks, and say how to go on.

use crate::client::Client;
use crate::exit::Exit;
use crate::{output, progress};
use anyhow::Result;
use scalebox_model::AppId;
use scalebox_protocol::ask;
use signal_hook::consts::SIGINT;
use signal_hook::iterator::Signals;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Holds a Ctrl-C back until there is an app to stop. A second one ends the command at once.
pub struct Interrupts(Signals);

impl Interrupts {
    pub fn catch() -> Result<Self> {
        signal_hook::flag::register_conditional_shutdown(SIGINT, Exit::INTERRUPTED.0.into(), PRESSED.clone())?;
        signal_hook::flag::register(SIGINT, PRESSED.clone())?;
        Ok(Self(Signals::new([SIGINT])?))
    }

    pub fn stop_app_on_one(mut self, app: AppId, has_output: bool, mut client: Client) {
        scalebox_outside::start_thread(move || {
            self.0.forever().next();
            let stopped = stop_tasks(app, &mut client);
            progress::suspend(|| {
                match stopped {
                    Ok(()) => output::note(format_args!("\n{}", how_to_resume(app, has_output))),
                    Err(error) => output::note(format_args!("error: app {app} may still run: {error:#}")),
                }
                std::process::exit(Exit::INTERRUPTED.0.into())
            })
        });
    }
}

/// After a Ctrl-C this never returns: the thread that handles it ends the command. The same key press also ends the
/// programs at both ends of our pipes, and neither must be mistaken for a normal end.
pub fn give_way() {
    while PRESSED.load(Ordering::SeqCst) {
        std::thread::park();
    }
}

pub fn stop_tasks(app: AppId, client: &mut Client) -> Result<()> {
    client.call(ask::InterruptApp { app })?;
    let mut seen = None;
    loop {
        let progress = client.call(ask::Watch { app, seen })?;
        if progress.modules.iter().all(|module| module.tasks.running == 0) {
            return Ok(());
        }
        seen = Some(progress.version);
    }
}

pub fn how_to_resume(app: AppId, has_output: bool) -> String {
    let output = if has_output { format!("\n  scalebox app output --app-id {app}") } else { String::new() };
    format!(
        "interrupted: app {app} is paused, and its tasks are stopped. To go on:\n  \
         scalebox app resume --app-id {app}\n  scalebox app wait --app-id {app}{output}"
    )
}
