//! The loop of `executor serve`. Threads wait for the driver, for results and for changes of the app.

use super::app::{App, Earlier, End, Settings};
use super::calls::{Calls, Task};
use super::frames::{Answers, FromDriver, ToDriver, items, push_item};
use crate::client::Client;
use crate::context::Context;
use crate::output;
use crate::progress::Stalls;
use anyhow::{Context as _, Result, bail, ensure};
use scalebox_model::{AppId, Cause, NewTask, TaskId, TaskStatus, Text};
use scalebox_outside::start_thread;
use scalebox_protocol::{Counts, Progress, Refusal, RefusalKind, ResultCursor, TaskFilter, TaskResult, ask};
use std::collections::BTreeSet;
use std::io::{BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
const FRAMES_PER_EVENT: usize = 4_096;
const TASKS_PER_REQUEST: usize = 1_000;
const SHOWN_STDERR_LINES: usize = 20;
/// A host that has not given a task back by then may have started it.
const RECALL_TIME: Duration = Duration::from_secs(2);
const UNWRITABLE_PAUSE: Duration = Duration::from_millis(500);

enum Event {
    Driver(Vec<FromDriver>),
    DriverGone,
    Results(Vec<TaskResult>),
    Progress(Progress),
    Failed(anyhow::Error),
}

struct Session {
    app: App,
    client: Client,
    calls: Calls,
    earlier: Earlier,
    driver: UnixStream,
    /// Frames for the driver that have gathered in this turn.
    frames: Vec<u8>,
    stalls: Stalls,
    /// How many cancelled tasks it knows of.
    cancelled: u64,
}

/// The driver learns of an error from a frame, so that it can raise it.
pub fn serve(settings: &Settings, context: &mut Context) -> Result<()> {
    // A thread of its own writes, since the driver's reader may be in a callback that waits for this loop.
    let ((frames, unwritten), (alive, ended)) = (channel::<Vec<u8>>(), channel::<()>());
    start_thread(move || {
        let _driver_has_gone = unwritten.iter().try_for_each(|bytes| output::write(&bytes));
        drop(alive);
    });
    if let Err(error) = open_and_run(settings, context, &frames) {
        let mut last = Vec::new();
        ToDriver::Broken.write(0, format!("{error:#}").as_bytes(), &mut last);
        let _ = frames.send(last);
    }
    drop(frames);
    let _ = ended.recv();
    Ok(())
}

fn open_and_run(settings: &Settings, context: &mut Context, frames: &Sender<Vec<u8>>) -> Result<()> {
    let driver = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let earlier = Earlier::take_over(settings, &mut context.client)?;
    let app = App::create(settings, context)?;
    let (id, (sender, events)) = (app.id, channel());
    let (client, mut of_results) = (context.client.sibling(), context.client.sibling());
    // The watcher always waits for an answer, so it opens the input again as soon as a server is back.
    let (mut of_watcher, from_driver) = (std::mem::replace(&mut context.client, client.sibling()), driver.try_clone()?);
    listen(&sender, move |events| read_driver(from_driver, events));
    listen(&sender, move |events| read_results(id, &mut of_results, events));
    listen(&sender, move |events| watch(id, &mut of_watcher, events));

    let calls = Calls::new(settings.lets_calls_share_tasks());
    let mut session =
        Session { app, client, calls, earlier, driver, frames: Vec::new(), stalls: Stalls::default(), cancelled: 0 };
    ToDriver::Opened.write(0, &serde_json::to_vec(&session.app)?, &mut session.frames);
    let end = session.run(&events, frames);
    let _ = frames.send(session.frames);
    session.app.end(end?, &mut session.client)
}

fn listen(events: &Sender<Event>, source: impl FnOnce(&Sender<Event>) -> Result<()> + Send + 'static) {
    let events = events.clone();
    start_thread(move || {
        if let Err(error) = source(&events) {
            let _ = events.send(Event::Failed(error));
        }
    });
}

fn read_driver(driver: UnixStream, events: &Sender<Event>) -> Result<()> {
    let (mut driver, mut frames) = (BufReader::with_capacity(256 << 10, driver), Vec::new());
    while let Ok(frame) = FromDriver::read(&mut driver) {
        frames.push(frame);
        if driver.buffer().is_empty() || frames.len() >= FRAMES_PER_EVENT {
            events.send(Event::Driver(std::mem::take(&mut frames)))?;
        }
    }
    Ok(events.send(Event::DriverGone)?)
}

fn read_results(app: AppId, client: &mut Client, events: &Sender<Event>) -> Result<()> {
    let mut cursor = ResultCursor::default();
    loop {
        let page = client.call(ask::Results { app, cursor })?;
        cursor = page.next;
        events.send(Event::Results(page.results))?;
    }
}

fn watch(app: AppId, client: &mut Client, events: &Sender<Event>) -> Result<()> {
    let mut seen = None;
    loop {
        let progress = client.call(ask::Watch { app, seen })?;
        let status = progress.status;
        ensure!(
            !status.has_ended(),
            "app {app} is {status}: a command or a new executor of the same name has ended it"
        );
        seen = Some(progress.version);
        events.send(Event::Progress(progress))?;
    }
}

impl Session {
    fn run(&mut self, events: &Receiver<Event>, frames: &Sender<Vec<u8>>) -> Result<End> {
        let mut next_tick = Instant::now() + TICK;
        loop {
            if !self.frames.is_empty() {
                // A driver that has gone shows on its socket.
                let _ = frames.send(std::mem::take(&mut self.frames));
            }
            let has_added = self.add_tasks()?;
            let first = if !self.calls.has_waiting() {
                let first = events.recv().ok();
                next_tick = Instant::now() + TICK;
                first
            } else if has_added {
                None
            } else {
                events.recv_timeout(next_tick.saturating_duration_since(Instant::now())).ok()
            };
            for event in first.into_iter().chain(events.try_iter()).collect::<Vec<_>>() {
                if let Some(end) = self.handle(event)? {
                    return Ok(end);
                }
            }
            if Instant::now() >= next_tick {
                self.calls.tick();
                next_tick = Instant::now() + TICK;
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<Option<End>> {
        match event {
            Event::Driver(frames) => {
                for frame in frames {
                    match frame {
                        FromDriver::Call(number, bytes) => self.take_call(number, &bytes)?,
                        FromDriver::Withdraw(question, calls) => self.withdraw(question, calls)?,
                        FromDriver::FindStarted(question, calls) => self.find_started(question, calls)?,
                        FromDriver::Echo => ToDriver::Echo.write(0, b"", &mut self.frames),
                        FromDriver::Finish => return Ok(Some(End::Finished)),
                        FromDriver::Abort => return Ok(Some(End::Aborted)),
                    }
                }
            }
            Event::DriverGone => return Ok(Some(End::DriverGone)),
            Event::Results(results) => results.into_iter().for_each(|result| self.take_result(result)),
            Event::Progress(progress) => self.take_progress(&progress)?,
            Event::Failed(error) => return Err(error),
        }
        Ok(None)
    }

    fn take_call(&mut self, number: u64, bytes: &[u8]) -> Result<()> {
        let [name, function, digest, arguments] = items(bytes).collect::<Vec<_>>()[..] else {
            bail!("a call is garbled; the Python package and the scalebox command must be of one release")
        };
        let key = self.earlier.next_key(digest);
        match self.earlier.take(&key) {
            Some((app, answer)) => {
                let mut both = Vec::new();
                push_item(app.to_string().as_bytes(), &mut both);
                push_item(&answer, &mut both);
                ToDriver::EarlierAnswer.write(number, &both, &mut self.frames);
            }
            None => self.calls.push(number, name, function, &key, arguments),
        }
        Ok(())
    }

    /// Says whether there were any. While the server's disk is full it waits, as running tasks do.
    fn add_tasks(&mut self) -> Result<bool> {
        let tasks = self.calls.next_tasks();
        if tasks.is_empty() {
            return Ok(false);
        }
        let mut has_complained = false;
        let added = loop {
            let new = tasks.iter().map(|task| NewTask { body: Text(task.body()), ..NewTask::default() }).collect();
            match self.client.call(ask::AddTasks { app: self.app.id, tasks: new, direct: true }) {
                Err(error) if error.downcast_ref().is_some_and(|no: &Refusal| no.kind == RefusalKind::Unwritable) => {
                    if !std::mem::replace(&mut has_complained, true) {
                        output::note(format_args!("scalebox: calls wait, since {error}"));
                    }
                    std::thread::sleep(UNWRITABLE_PAUSE);
                }
                added => break added?,
            }
        };
        self.calls.note_added(added.first.context("the server has added no task")?, tasks);
        Ok(true)
    }

    fn take_result(&mut self, ended: TaskResult) {
        let Some(mut task) = self.calls.remove_task(ended.task) else { return };
        // A worker may have answered, and its task have failed all the same, as when its files could not be synced.
        let answers = ended.result.as_deref().filter(|_| ended.outcome.cause == Cause::Exit).and_then(Answers::read);
        match answers {
            Some(answers) => {
                let count = answers.each().count().min(task.0.len());
                task.note_time(answers.micros(), count);
                for (call, (_, answer)) in task.0.drain(..count).zip(answers.each()) {
                    ToDriver::Answer.write(call.number, answer, &mut self.frames);
                }
                self.calls.put_back(task.0);
            }
            None if task.0.len() > 1 => self.calls.put_back_singly(task),
            None => {
                let kind = if ended.outcome.cause == Cause::Timeout { ToDriver::TimedOut } else { ToDriver::Crashed };
                kind.write(task.0[0].number, describe_failure(&ended).as_bytes(), &mut self.frames);
            }
        }
    }

    fn take_progress(&mut self, progress: &Progress) -> Result<()> {
        self.calls.set_slots(progress.modules.iter().map(|module| module.slots_on as usize).sum());
        for stall in self.stalls.news(progress) {
            ToDriver::Note.write(0, format!("stalled: {stall}").as_bytes(), &mut self.frames);
        }
        let cancelled = progress.modules.iter().map(|module| module.tasks).sum::<Counts>().cancelled;
        if cancelled > self.cancelled {
            self.cancelled = cancelled;
            self.find_tasks_cancelled_by_hand()?;
        }
        Ok(())
    }

    fn find_tasks_cancelled_by_hand(&mut self) -> Result<()> {
        for Task(calls) in self.tasks_with(TaskStatus::Cancelled)?.iter().filter_map(|id| self.calls.remove_task(*id)) {
            calls.iter().for_each(|call| ToDriver::Cancelled.write(call.number, b"", &mut self.frames));
        }
        Ok(())
    }

    fn tasks_with(&mut self, status: TaskStatus) -> Result<Vec<TaskId>> {
        let filter = TaskFilter { app: self.app.id, status: Some(status), ..TaskFilter::default() };
        let (mut ids, mut next) = (Vec::new(), Some(TaskId(0)));
        while let Some(after) = next {
            let page =
                self.client.call(ask::TaskPage { filter: filter.clone(), after, limit: TASKS_PER_REQUEST as u32 })?;
            ids.extend(page.tasks.iter().map(|task| task.id));
            next = page.next;
        }
        Ok(ids)
    }

    fn withdraw(&mut self, question: u64, calls: Vec<u64>) -> Result<()> {
        // As in the standard pools, the calls for which a worker is free count as started.
        self.add_tasks()?;
        let (mut withdrawn, sent): (Vec<_>, Vec<_>) =
            calls.into_iter().partition(|call| self.calls.remove_waiting(*call));
        let tasks = sent.iter().filter_map(|call| self.calls.task_of(*call)).collect();
        let unwanted = BTreeSet::from_iter(sent);
        for id in self.withdraw_tasks(tasks)? {
            let calls = self.calls.remove_task(id).into_iter().flat_map(|task| task.0);
            let (gone, kept): (Vec<_>, Vec<_>) = calls.partition(|call| unwanted.contains(&call.number));
            withdrawn.extend(gone.iter().map(|call| call.number));
            self.calls.put_back(kept);
            self.cancelled += 1;
        }
        withdrawn.iter().for_each(|call| ToDriver::Cancelled.write(*call, b"", &mut self.frames));
        if question != 0 {
            self.reply(question, &withdrawn);
        }
        Ok(())
    }

    /// A task that a worker holds ahead must come back from its host first, so the request is repeated while any is held.
    fn withdraw_tasks(&mut self, mut tasks: BTreeSet<TaskId>) -> Result<Vec<TaskId>> {
        let (app, deadline, mut withdrawn) = (self.app.id, Instant::now() + RECALL_TIME, Vec::new());
        let mut pause = Duration::ZERO;
        while !tasks.is_empty() {
            let held = self.tasks_with(TaskStatus::Queued)?;
            // Last first, or the workers would start the tasks that follow each piece.
            for piece in Vec::from_iter(tasks.iter().copied()).rchunks(TASKS_PER_REQUEST) {
                let gone = self.client.call(ask::WithdrawTasks { app, tasks: piece.into() })?;
                gone.iter().for_each(|id| _ = tasks.remove(id));
                withdrawn.extend(gone);
            }
            if !held.iter().any(|id| tasks.contains(id)) || Instant::now() >= deadline {
                break;
            }
            std::thread::sleep(pause);
            pause += Duration::from_millis(1);
        }
        Ok(withdrawn)
    }

    fn find_started(&mut self, question: u64, calls: Vec<u64>) -> Result<()> {
        let mut started = Vec::new();
        for call in calls {
            let Some(task) = self.calls.task_of(call) else { continue };
            if self.client.call(ask::Task(task))?.0.attempts > 0 {
                started.push(call);
            }
        }
        self.reply(question, &started);
        Ok(())
    }

    fn reply(&mut self, question: u64, calls: &[u64]) {
        let mut frame = Vec::new();
        ToDriver::Reply.write(question, &Vec::from_iter(calls.iter().flat_map(|call| call.to_le_bytes())), &mut frame);
        let _driver_has_gone = self.driver.write_all(&frame);
    }
}

fn describe_failure(ended: &TaskResult) -> String {
    let TaskResult { task, outcome, host, message, stderr, .. } = ended;
    let place = format!("task {task} on {host}");
    let mut text = match outcome.cause {
        Cause::Timeout => format!("the call ran past the executor's timeout, and its worker was stopped ({place})"),
        Cause::Exit | Cause::BadAnswer => format!("the worker exited during the call ({place}, code {})", outcome.code),
        Cause::Signal => format!("the worker was killed by signal {} during the call ({place})", outcome.code - 128),
        Cause::OutOfMemory => format!("the worker ran out of memory during the call ({place}); mem_gb sets its limit"),
        cause => format!("the call failed ({place}, {cause}): {}", message.as_deref().unwrap_or("no reason is known")),
    };
    let stderr = stderr.to_string();
    let lines: Vec<_> = stderr.lines().collect();
    let last_lines = &lines[lines.len().saturating_sub(SHOWN_STDERR_LINES)..];
    text.extend(last_lines.iter().map(|line| format!("\n  | {}", output::excerpt(line))));
    text
}
