//! The agent: one event loop between the server and this host's runners.

mod ceiling;
mod cleaner;
mod code;
mod dialer;
mod dispatch;
mod images;
mod jobs;
mod launcher;
mod memory;
mod outbox;
mod results;
mod shutdown;
mod slots;
mod spares;
mod syncer;
mod uplink;
mod usage;

use crate::cores::Cores;
use crate::gates::Gates;
use crate::machine::Machine;
use crate::memory::MemoryGuard;
use crate::options::Options;
use crate::slot_dir::clear_all_slots;
use anyhow::ensure;
use jobs::{JobResult, Jobs};
use launcher::EventSource;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use outbox::Urgency;
use scalebox_model::{MEMORY, RunnerId, SlotId};
use scalebox_protocol::FromAgent;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Instant;

const SERVER: Token = Token(0);
const JOBS: Token = Token(1);
const SIGNALS: Token = Token(2);
const FILE_CHANGES: Token = Token(3);
const FIRST_SLOT: Token = Token(4);

struct Agent {
    machine: Machine,
    registry: Registry,
    jobs: Jobs,
    dialer: dialer::Dialer,
    connection: Option<uplink::Connection>,
    outbox: outbox::Outbox,
    slots: BTreeMap<RunnerId, slots::Slot>,
    /// Slots that may have a task to pass on or a message to write.
    dirty_slots: BTreeSet<RunnerId>,
    /// Launchers that ended before their runner connected: when to give up on each, and whether that was put off once.
    silent_launchers: BTreeMap<RunnerId, (Instant, bool)>,
    early_deaths: HashMap<SlotId, u32>,
    launches: u64,
    spares: spares::Spares,
    code_was_abandoned: bool,
    gates: Gates,
    sampler: usage::Sampler,
    memory_guard: MemoryGuard,
    cores: Cores,
    cleaner: cleaner::Cleaner,
    syncer: syncer::Syncer,
    /// The successes that the current read from a runner has brought.
    successes: Vec<(syncer::Finished, Option<syncer::SuccessfulRun>)>,
    ceiling: Option<ceiling::Ceiling>,
    code: code::CodeStore,
    images: images::Images,
    shutdown: Option<shutdown::Shutdown>,
    lifetime: Option<shutdown::Lifetime>,
    leaves_when_forgotten: bool,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let Some(machine) = Machine::acquire(options)? else {
        // The server starts `h0`'s agent whenever none is connected, so a second one exits with no error.
        let home = options.home.0.display();
        ensure!(options.join.is_none(), "another agent is running in {home}; give each agent its own SCALEBOX_HOME");
        return Ok(());
    };
    clear_all_slots(&machine);
    std::fs::create_dir_all(machine.own_dir("slots"))?;
    let poll = Poll::new()?;
    let (jobs, done) = Jobs::new(poll.registry(), JOBS)?;
    let mut agent = Agent::new(options, machine, poll.registry().try_clone()?, jobs)?;
    let result = agent.serve(poll, &done);
    agent.slots.clear();
    clear_all_slots(&agent.machine);
    agent.code.remove_temporary();
    result.or_else(|error| if error.is::<shutdown::Unneeded>() { Ok(()) } else { Err(error) })
}

fn listen_for_signals(registry: &Registry) -> std::io::Result<mio::net::UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    let mut reader = mio::net::UnixStream::from_std(reader);
    registry.register(&mut reader, SIGNALS, Interest::READABLE)?;
    for signal in [libc::SIGTERM, libc::SIGINT] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}

impl Agent {
    fn new(options: &Options, machine: Machine, registry: Registry, jobs: Jobs) -> std::io::Result<Self> {
        let (measurer, guard) = (jobs.clone(), jobs.clone());
        Ok(Self {
            registry,
            dialer: dialer::Dialer::new(options, jobs.clone()),
            connection: None,
            outbox: outbox::Outbox::default(),
            slots: BTreeMap::new(),
            dirty_slots: BTreeSet::new(),
            silent_launchers: BTreeMap::new(),
            early_deaths: HashMap::new(),
            launches: 0,
            spares: spares::Spares::default(),
            code_was_abandoned: false,
            gates: Gates::new(machine.apps_dir(), machine.own_dir("reservations"), move |job| {
                measurer.start(|| JobResult::Measured(Box::new(job())))
            }),
            cleaner: cleaner::Cleaner::new(jobs.clone(), machine.apps_dir())?,
            syncer: syncer::Syncer::new(&machine, jobs.clone())?,
            successes: Vec::new(),
            ceiling: None,
            code: code::CodeStore::new(machine.own_dir("code"), jobs.clone()),
            images: images::Images::new(machine.own_dir("images"), jobs.clone()),
            sampler: usage::Sampler::default(),
            memory_guard: MemoryGuard::start(machine.offers(MEMORY), move |reading| {
                guard.deliver(JobResult::MemoryRead(reading))
            })?,
            cores: Cores::find(),
            shutdown: None,
            lifetime: options.time_limit.map(shutdown::Lifetime::new),
            leaves_when_forgotten: options.leaves_when_forgotten,
            machine,
            jobs,
        })
    }

    fn serve(&mut self, mut poll: Poll, done: &mpsc::Receiver<JobResult>) -> anyhow::Result<()> {
        let mut signals = listen_for_signals(&self.registry)?;
        let mut events = Events::with_capacity(256);
        while !self.may_exit() {
            let timeout = self.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
            crate::events::wait(&mut poll, &mut events, timeout)?;
            for event in &events {
                match event.token() {
                    SERVER => self.read_server()?,
                    JOBS => done.try_iter().try_for_each(|done| self.job_done(done))?,
                    SIGNALS => {
                        while signals.read(&mut [0]).is_ok() {
                            self.on_signal();
                        }
                    }
                    FILE_CHANGES => self.gates.files_changed(),
                    token => {
                        let (runner, source) = EventSource::of(token);
                        self.on_slot_event(runner, source);
                    }
                }
            }
            self.do_what_is_due(Instant::now())?;
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        let has_work = (!self.dirty_slots.is_empty() || self.code_was_abandoned).then(Instant::now);
        let launchers = self.silent_launchers.values().map(|(time, _)| *time).min();
        let shutdown = self.shutdown_deadline();
        [
            has_work,
            self.uplink_deadline(),
            self.gates.deadline(),
            self.sampler.deadline(),
            self.syncer.deadline(),
            self.spares.deadline(),
            launchers,
            shutdown,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn do_what_is_due(&mut self, now: Instant) -> anyhow::Result<()> {
        self.expire_launchers(now);
        self.spares.expire(now, &self.jobs);
        self.measure_if_due(now);
        if std::mem::take(&mut self.code_was_abandoned) {
            self.prepare_all();
        }
        self.serve_slots();
        if self.gates.deadline().is_some_and(|deadline| deadline <= now) {
            for news in self.gates.review() {
                self.outbox.send(news, Urgency::Now);
            }
        }
        self.syncer.do_what_is_due(Instant::now());
        self.deliver_synced();
        self.advance_shutdown(now);
        self.serve_uplink(now)
    }

    fn job_done(&mut self, done: JobResult) -> anyhow::Result<()> {
        match done {
            JobResult::Dialled(result) => {
                if let Some((link, own_address)) = self.dialer.dialled(result)? {
                    if self.machine.address.is_empty() {
                        self.machine.address = own_address.to_string();
                    }
                    self.send_hello(link)?;
                }
            }
            JobResult::ServerRestarted(result) => self.dialer.restarted(result),
            JobResult::Unpacked(key, copy) => self.code_arrived(key, copy),
            JobResult::ImageFetched(key, result) => {
                self.images.fetched(key, result);
                self.prepare_all();
            }
            JobResult::Measured(measurement) => {
                if let Some(descriptor) = measurement.descriptor() {
                    self.registry.register(&mut SourceFd(&descriptor), FILE_CHANGES, Interest::READABLE)?;
                }
                self.gates.measured(*measurement);
                self.wake_held_slots();
            }
            JobResult::Cleaned(id, cleanup) => {
                self.cleaner.cleaned(id, &cleanup);
                self.outbox.send(FromAgent::Cleaned(id), Urgency::Soon);
                self.gates.cleaned(&cleanup);
                self.wake_held_slots();
            }
            JobResult::Synced(device, result) => self.syncer.synced(device, result),
            JobResult::Sampled(sample) => self.sampled(*sample),
            JobResult::MemoryRead(reading) => self.on_memory_reading(reading),
            JobResult::Swept(runner, status, engine) => self.swept(runner, status, engine),
        }
        Ok(())
    }
}
