//! The threads that wait for input, the server and signals, so that one loop can act on whichever comes first.

use super::command::Job;
use crate::client::Client;
use anyhow::Result;
use scalebox_model::AppId;
use scalebox_outside::start_thread;
use scalebox_protocol::{Progress, ResultCursor, ask};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, sync_channel};
use std::time::Duration;

const JOBS_READ_AHEAD: usize = 512;
/// After a signal, how long the jobs get to stop and their last outputs to leave.
const WINDING_UP: Duration = Duration::from_secs(8);

pub enum Event {
    /// There is another job or the input has ended, or a signal has come.
    Wake,
    TasksEnded,
    Progress(Box<Progress>),
    Failed(anyhow::Error),
}

pub fn read_jobs(
    jobs: impl Iterator<Item = Result<Job>> + Send + 'static,
    events: Sender<Event>,
) -> Receiver<Result<Job>> {
    let (sender, receiver) = sync_channel(JOBS_READ_AHEAD);
    start_thread(move || {
        let _loop_has_ended =
            jobs.map(|job| sender.send(job).ok().and(events.send(Event::Wake).ok())).collect::<Option<()>>();
        drop(sender);
        let _ = events.send(Event::Wake);
    });
    receiver
}

fn repeat(events: Sender<Event>, mut next: impl FnMut() -> Result<Option<Event>> + Send + 'static) {
    start_thread(move || {
        while let Some(event) = next().unwrap_or_else(|error| Some(Event::Failed(error))) {
            let is_last = matches!(event, Event::Failed(_));
            if events.send(event).is_err() || is_last {
                break;
            }
        }
    });
}

/// The client is always in a call, so after a restart of the server it opens the app's input stream again at once.
/// `pause` lets results gather, since each read of them makes the server commit.
pub fn await_results(app: AppId, mut client: Client, pause: Duration, events: Sender<Event>) {
    let mut cursor = ResultCursor::default();
    repeat(events, move || {
        if cursor.after > 0 {
            std::thread::sleep(pause);
        }
        cursor = client.call(ask::Results { app, cursor })?.next;
        Ok(Some(Event::TasksEnded))
    });
}

pub fn watch(app: AppId, mut client: Client, events: Sender<Event>) {
    let (mut seen, mut is_over) = (None, false);
    repeat(events, move || {
        if is_over {
            return Ok(None);
        }
        let progress = client.call(ask::Watch { app, seen })?;
        (seen, is_over) = (Some(progress.version), progress.settled);
        Ok(Some(Event::Progress(progress.into())))
    });
}

/// Ctrl-C, TERM or a closed terminal. The command ends by that signal: once it has stopped its jobs, at a second one,
/// or when its output stays blocked.
pub struct Interruption(Arc<AtomicUsize>);

impl Interruption {
    pub fn catch(events: Sender<Event>) -> Result<Self> {
        let (caught, wanted) = (Arc::<AtomicUsize>::default(), [SIGINT, SIGTERM, SIGHUP]);
        let wanted: Vec<_> =
            wanted.into_iter().filter(|signal| !crate::commands::suspend::is_ignored(*signal)).collect();
        for &signal in &wanted {
            signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)?;
        }
        let mut signals = Signals::new(wanted)?;
        start_thread(move || {
            for (count, signal) in signals.forever().enumerate() {
                let _ = events.send(Event::Wake);
                start_thread(move || {
                    std::thread::sleep(if count == 0 { WINDING_UP } else { Duration::ZERO });
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                });
            }
        });
        Ok(Self(caught))
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::SeqCst) != 0
    }

    /// A shell stops a loop only if its command has died of the signal.
    pub fn obey(&self) -> Result<()> {
        match self.0.load(Ordering::SeqCst) {
            0 => Ok(()),
            signal => Ok(signal_hook::low_level::emulate_default_handler(signal as i32)?),
        }
    }
}
