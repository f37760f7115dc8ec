//! Ctrl-Z on a command that sees an app through: the app starts no task until the command goes on.

use crate::client::Client;
use crate::output;
use anyhow::Result;
use scalebox_model::AppId;
use scalebox_protocol::ask;
use signal_hook::consts::{SIGCONT, SIGTSTP};
use signal_hook::iterator::Signals;
use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A server that does not answer must not keep the user from the shell.
const SERVER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Foreground {
    /// Pause the app while Ctrl-Z has suspended this command, as `run --wait` does
    #[arg(long)]
    foreground: bool,
}

impl Foreground {
    pub fn during<T>(&self, app: AppId, client: &mut Client, wait: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
        match self.foreground {
            true => Suspends::catch()?.pause_app_during(app, client, wait),
            false => wait(client),
        }
    }
}

/// Holds a Ctrl-Z back until there is an app to pause.
pub struct Suspends {
    signals: Signals,
    has_continued: Arc<AtomicBool>,
}

struct Pause {
    app: AppId,
    client: Client,
    is_on: bool,
}

impl Suspends {
    pub fn catch() -> Result<Self> {
        let has_continued = Arc::default();
        signal_hook::flag::register(SIGCONT, Arc::clone(&has_continued))?;
        Ok(Self {
            signals: Signals::new(if is_ignored(SIGTSTP) { &[][..] } else { &[SIGTSTP, SIGCONT] })?,
            has_continued,
        })
    }

    pub fn pause_app_during<T>(
        mut self,
        app: AppId,
        client: &mut Client,
        wait: impl FnOnce(&mut Client) -> Result<T>,
    ) -> Result<T> {
        let pause = Arc::new(Mutex::new(Pause { app, client: client.sibling(), is_on: false }));
        let shared = Arc::clone(&pause);
        scalebox_outside::start_thread(move || {
            for signal in self.signals.forever() {
                let mut pause = shared.lock().expect("no holder panics");
                // Where no shell can type `fg`, the kernel does not stop the command, and a second Ctrl-Z goes on.
                if signal == SIGCONT || pause.is_on {
                    pause.set(false);
                    continue;
                }
                self.has_continued.store(false, Ordering::SeqCst);
                pause.set(true);
                if !self.has_continued.load(Ordering::SeqCst) {
                    stop_this_process();
                }
            }
        });
        let waited = wait(client);
        // The wait may end as soon as the command goes on, before the thread has seen that signal.
        pause.lock().expect("no holder panics").set(false);
        waited
    }
}

impl Pause {
    fn set(&mut self, suspended: bool) {
        if std::mem::replace(&mut self.is_on, suspended) == suspended {
            return;
        }
        let app = self.app;
        let deadline = suspended.then(|| Instant::now() + SERVER_TIMEOUT);
        let changed = self.client.call_until(ask::SuspendApp { app, suspended }, deadline);
        match changed {
            Err(error) if !suspended => output::note(format_args!("error: app {app} may still be paused: {error:#}")),
            // The reader of a pipe is stopped too, so a write to it could block.
            _ if !suspended || !io::stderr().is_terminal() => {}
            Ok(_) => output::note(format_args!("\napp {app} starts no task until `fg` or `scalebox app resume {app}`")),
            Err(error) => output::note(format_args!("\nerror: app {app} may still run: {error:#}")),
        }
    }
}

/// Stops as Ctrl-Z would have with no handler, and returns when the process goes on.
fn stop_this_process() {
    // SAFETY: all zeros is the default action, with no flags and an empty mask.
    let handler = swap_action(SIGTSTP, Some(&unsafe { std::mem::zeroed() }));
    let _ = signal_hook::low_level::raise(SIGTSTP);
    swap_action(SIGTSTP, Some(&handler));
}

/// Whoever started the command may want a signal to have no effect, as `nohup` does.
pub fn is_ignored(signal: i32) -> bool {
    swap_action(signal, None).sa_sigaction == libc::SIG_IGN
}

/// Gives the signal's action, and sets a new one if there is one.
fn swap_action(signal: i32, new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: both pointers are valid or null, and `new` is the default action or one that was installed before.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(signal, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut old);
        old
    }
}
