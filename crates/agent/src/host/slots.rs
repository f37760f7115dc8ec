//! A slot's life on this host: getting its code and image, starting its runner, and clearing up after it.

use super::Agent;
use super::ceiling::Ceiling;
use super::code::{CodeCopy, CodeKey};
use super::dispatch::{Held, InRunner};
use super::launcher::{EventSource, Launcher, LauncherOutput};
use super::outbox::Urgency;
use super::spares::Traits;
use crate::cgroups::{OomKills, memory_reason};
use crate::container::{EngineUnavailable, Image};
use crate::launch::{Launch, Recipe};
use crate::processes::Mark;
use crate::slot_dir::SlotDir;
use crate::wire::ToRunner;
use anyhow::Context;
use scalebox_model::{Amount, AttemptId, Cause, RunnerId, SlotImage};
use scalebox_outside::{ends_in_shortage, names_shortage};
use scalebox_protocol::{FromAgent, SlotEnd, SlotSpec};
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A launcher's output ends a moment before its exit can be seen.
const EXIT_DELAY: Duration = Duration::from_millis(20);
/// How long a runner may take to connect after a launch command that left its container running in the background.
const DETACHED_TIMEOUT: Duration = Duration::from_secs(30);
/// A slot that is killed this often in a row before it is up has failed.
const EARLY_DEATHS: u32 = 5;

enum Phase {
    /// The slot waits for its code or image.
    Preparing,
    Launched(Box<Launcher>),
    Sweeping(LauncherOutput),
    /// The slot has ended, and the server has not been told yet.
    Ended,
}

pub struct Slot {
    pub recipe: Recipe,
    code: Option<Rc<CodeCopy>>,
    /// Set once its container has been launched.
    image: Option<SlotImage>,
    phase: Phase,
    /// Set from the slot's launch until its processes are gone.
    pub mark: Option<Mark>,
    /// Kills for memory that the runner has not reported. The kernel may kill the runner itself.
    pub oom_kills: Option<OomKills>,
    killed_for_memory: Option<Cause>,
    pub is_up: bool,
    pub is_stopping: bool,
    /// How many slots the host had launched when this one was told to stop.
    launches_at_stop: Option<u64>,
    /// Why the slot ends, as soon as that is known.
    pub end: Option<SlotEnd>,
    pub held: VecDeque<Held>,
    pub in_runner: BTreeMap<AttemptId, InRunner>,
}

impl Slot {
    fn new(recipe: Recipe) -> Self {
        Self {
            recipe,
            code: None,
            image: None,
            phase: Phase::Preparing,
            mark: None,
            oom_kills: None,
            killed_for_memory: None,
            is_up: false,
            is_stopping: false,
            launches_at_stop: None,
            end: None,
            held: VecDeque::new(),
            in_runner: BTreeMap::new(),
        }
    }

    pub fn launcher(&mut self) -> Option<&mut Launcher> {
        if let Phase::Launched(launcher) = &mut self.phase { Some(launcher) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    pub fn is_busy(&self) -> bool {
        !self.in_runner.is_empty() || self.recipe.spec.service.is_some()
    }

    pub fn started(&self) -> impl Iterator<Item = AttemptId> {
        self.in_runner.iter().filter(|(_, state)| state.has_started).map(|(&attempt, _)| attempt)
    }

    pub fn waiting(&self) -> impl Iterator<Item = AttemptId> {
        let in_runner = self.in_runner.iter().filter(|(_, state)| !state.has_started).map(|(&attempt, _)| attempt);
        self.held.iter().flat_map(|held| &held.tasks).map(|task| task.attempt).chain(in_runner)
    }
}

/// A full disk or a container engine that does not answer may recover, so neither fails the slot.
pub fn slot_end_for(error: &anyhow::Error) -> SlotEnd {
    let kind = error.downcast_ref().map(std::io::Error::kind);
    let may_pass =
        matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) || error.is::<EngineUnavailable>();
    (if may_pass { SlotEnd::HostUnready } else { SlotEnd::Failed })(format!("{error:#}"))
}

impl Agent {
    pub(super) fn start_slot(&mut self, mut spec: SlotSpec) {
        let runner = spec.runner;
        if self.slots.contains_key(&runner) || self.shutdown.is_some() {
            return;
        }
        spec.parameters.insert("scratch_dir".into(), self.machine.scratch_dir().to_string_lossy().into());
        match Recipe::new(spec) {
            Ok(recipe) => {
                self.slots.insert(runner, Slot::new(recipe));
                self.prepare(runner);
            }
            Err(error) => {
                self.outbox.send(FromAgent::SlotEnded(runner, SlotEnd::Failed(format!("{error:#}"))), Urgency::Now)
            }
        }
    }

    pub(super) fn prepare_all(&mut self) {
        self.slots.keys().copied().collect::<Vec<_>>().into_iter().for_each(|runner| self.prepare(runner));
    }

    /// The server hands out the devices of a deleted app's slots at once, though those may still be in their grace.
    /// A borrowed device is counted with its lender, unless the borrower is being stopped and may outlast that.
    fn awaits_devices(&self, runner: RunnerId) -> bool {
        let grant = self.slots.get(&runner).map(|slot| &slot.recipe.spec.grant);
        let Some(grant) = grant.filter(|grant| !grant.is_borrowed) else { return false };
        let counts = |slot: &Slot| slot.mark.is_some() && (slot.is_stopping || !slot.recipe.spec.grant.is_borrowed);
        grant.devices.iter().any(|device| {
            let has_it = |slot: &&Slot| counts(slot) && slot.recipe.spec.grant.devices.contains(device);
            let taken: u64 =
                self.slots.values().filter(has_it).map(|slot| slot.recipe.spec.grant.device_share().0).sum();
            taken + grant.device_share().0 > Amount::ONE.0
        })
    }

    /// Launches the slot if all that it needs is here, and else asks for what is missing.
    pub(super) fn prepare(&mut self, runner: RunnerId) {
        let may_launch = self.is_connected() && !self.awaits_devices(runner);
        let Some(slot) = self.slots.get_mut(&runner) else { return };
        if !matches!(slot.phase, Phase::Preparing) || !may_launch {
            return;
        }
        let spec = &slot.recipe.spec;
        if let (Some(key), Some(code), None) = (CodeKey::of(spec), &spec.launch.code, &slot.code) {
            slot.code = self.code.find(key, code.path.as_ref());
            if slot.code.is_none() {
                if self.code.want(key, runner) {
                    self.outbox.send(FromAgent::FetchCode(runner), Urgency::Now);
                }
                return;
            }
        }
        let image = match slot.recipe.image() {
            Some((engine, name)) => self.images.get(spec.app, engine, name, slot.recipe.needs_controllers()),
            None => Some(Ok(Image::default())),
        };
        let Some(image) = image else { return };
        if let Some(ceiling) = self.ceiling.as_ref().filter(|ceiling| self.launched_slots() >= ceiling.slots()) {
            return self.end_slot(runner, SlotEnd::Shortage(ceiling.reason.clone()));
        }
        if let Err(end) = image.and_then(|image| self.launch(runner, &image).map_err(|error| slot_end_for(&error))) {
            self.end_slot(runner, end);
        }
    }

    fn launched_slots(&self) -> usize {
        self.slots.values().filter(|slot| slot.mark.is_some()).count()
    }

    pub(super) fn lower_ceiling(&mut self, reason: &str) {
        let launched = self.launched_slots();
        Ceiling::lower(&mut self.ceiling, launched, reason);
    }

    pub(super) fn code_arrived(&mut self, key: CodeKey, copy: Result<CodeCopy, String>) {
        let copy = self.code.unpacked(key, copy);
        let waits = |slot: &Slot| slot.code.is_none() && CodeKey::of(&slot.recipe.spec) == Some(key);
        let waiting: Vec<_> = self.slots.iter().filter(|(_, slot)| waits(slot)).map(|(&runner, _)| runner).collect();
        for runner in waiting {
            match &copy {
                Ok(_) => self.prepare(runner),
                Err(cause) => self.end_slot(runner, SlotEnd::Failed(format!("code_path cannot be had: {cause}"))),
            }
        }
    }

    fn launch(&mut self, runner: RunnerId, image: &Image) -> anyhow::Result<()> {
        self.launches += 1;
        let lender = self.slots[&runner].recipe.spec.submitter.container.as_ref().map(|view| view.runner);
        let work_dir_of = |lender| Some(self.slots.get_mut(&lender)?.launcher()?.dir.work_dir());
        let lent = lender.map(work_dir_of).map(|dir| dir.context("the task that started the app has ended"));
        let slot = self.slots.get_mut(&runner).expect("it was just prepared");
        slot.recipe.lent_work_dir = lent.transpose()?;
        let (recipe, spec) = (&slot.recipe, &slot.recipe.spec);
        let record = recipe.slot_record(&self.machine, self.machine.mark.for_slot(self.launches));
        let spare = Traits::of(recipe, &record).and_then(|traits| self.spares.take(&traits));
        let dir = match &spare {
            Some(spare) => spare.dir.clone(),
            None => SlotDir::create(&self.machine, &self.launches.to_string(), record)
                .context("cannot make the slot's directory")?,
        };
        let mark = dir.mark();
        let code = slot.code.as_ref().map(|code| code.path.as_path());
        let Launch { command, mut config, limits } = match recipe.launch(&self.machine, &dir, code, image) {
            Ok(launch) => launch,
            Err(error) => {
                spare.map_or_else(|| dir.discard(), |spare| spare.dismiss(&self.jobs));
                return Err(error);
            }
        };
        slot.oom_kills = OomKills::watch_in(&config.resource_limits.cgroups, config.resource_limits.best_effort);
        let submitters_cores = recipe.process_attributes().map(|process| &process.cores[..]);
        config.resource_limits.cores = self.cores.admit(mark, spec.grant.pinned_cores, submitters_cores);
        let launcher = match spare {
            Some(spare) => spare.reassign(runner, config, &self.registry, &self.jobs),
            None => Launcher::start(runner, command, config, dir, &self.registry),
        };
        let launcher = launcher.inspect_err(|_| self.cores.release(mark))?;
        self.dirty_slots.insert(runner);
        (slot.phase, slot.mark) = (Phase::Launched(Box::new(launcher)), Some(mark));
        slot.image = slot.recipe.image().map(|(_, name)| SlotImage { name: name.into(), digest: image.digest.clone() });
        self.announce_image(runner);
        self.start_measuring();
        self.gates.add(runner, limits);
        Ok(())
    }

    pub(super) fn announce_image(&mut self, runner: RunnerId) {
        if let Some(image) = self.slots[&runner].image.clone() {
            self.outbox.send(FromAgent::SlotImage(runner, image), Urgency::Soon);
        }
    }

    pub(super) fn on_slot_event(&mut self, runner: RunnerId, source: EventSource) {
        let Some(launcher) = self.slots.get_mut(&runner).and_then(Slot::launcher) else { return };
        match source {
            EventSource::Listener => match launcher.accept(&self.registry) {
                Ok(()) => self.read_runner(runner),
                Err(error) => self.end_slot(runner, SlotEnd::Failed(format!("cannot listen to the runner: {error}"))),
            },
            EventSource::Link => self.read_runner(runner),
            EventSource::Output => {
                if launcher.output.read() && launcher.link.is_none() {
                    self.silent_launchers.insert(runner, (Instant::now() + EXIT_DELAY, false));
                }
            }
        }
    }

    /// Gives up on slots whose launcher has ended before their runner connected.
    pub(super) fn expire_launchers(&mut self, now: Instant) {
        let expired: Vec<_> = self.silent_launchers.extract_if(.., |_, (time, _)| *time <= now).collect();
        for (runner, (_, was_extended)) in expired {
            let Some(slot) = self.slots.get_mut(&runner) else { continue };
            let may_detach = slot.recipe.image().is_some() && !was_extended;
            let Some(launcher) = slot.launcher().filter(|launcher| launcher.link.is_none()) else { continue };
            if may_detach && launcher.has_exited_well() {
                self.silent_launchers.insert(runner, (now + DETACHED_TIMEOUT, true));
            } else {
                self.sweep(runner);
            }
        }
    }

    pub(super) fn stop_slot(&mut self, runner: RunnerId) {
        self.give_back_held(runner, |_| true);
        let Some(slot) = self.slots.get_mut(&runner) else { return };
        slot.is_stopping = true;
        slot.launches_at_stop.get_or_insert(self.launches);
        if slot.launcher().is_some_and(|launcher| launcher.link.is_some()) {
            self.tell_runner(runner, &ToRunner::End);
        } else {
            self.end_slot(runner, SlotEnd::Stopped);
        }
    }

    /// Ends a slot with no help from its runner.
    pub(super) fn end_slot(&mut self, runner: RunnerId, end: SlotEnd) {
        if let Some(slot) = self.slots.get_mut(&runner) {
            slot.end.get_or_insert(end);
            self.sweep_with(runner, false);
        }
    }

    /// Clears away a slot whose runner has gone, or never connected.
    pub(super) fn sweep(&mut self, runner: RunnerId) {
        let slot = self.slots.get_mut(&runner).expect("the caller has seen it");
        let has_said_goodbye = slot.end.is_some();
        slot.killed_for_memory = slot.oom_kills.as_ref().filter(|_| !has_said_goodbye).and_then(OomKills::peek);
        self.sweep_with(runner, has_said_goodbye);
    }

    /// Ends a slot whose runner could serve another. The runner is kept only while the host replaces slots by new ones.
    pub(super) fn vacate(&mut self, runner: RunnerId) {
        let slot = self.slots.get_mut(&runner).expect("its link was just read");
        let is_replaced = slot.launches_at_stop.is_some_and(|launches| launches < self.launches);
        let is_wanted = *slot.end.get_or_insert(SlotEnd::Stopped) == SlotEnd::Stopped && is_replaced;
        match std::mem::replace(&mut slot.phase, Phase::Ended) {
            Phase::Launched(launcher)
                if is_wanted
                    && self.ceiling.is_none()
                    && let Some(traits) = Traits::of(&slot.recipe, &launcher.dir.record)
                    && launcher.dir.is_as_new() =>
            {
                slot.mark = None;
                self.spares.keep(traits, *launcher);
                self.release_slot(runner);
            }
            phase => {
                slot.phase = phase;
                self.sweep(runner);
            }
        }
    }

    fn sweep_with(&mut self, runner: RunnerId, has_said_goodbye: bool) {
        let slot = self.slots.get_mut(&runner).expect("the caller has seen it");
        match std::mem::replace(&mut slot.phase, Phase::Ended) {
            Phase::Launched(launcher) => slot.phase = Phase::Sweeping(launcher.sweep(&self.jobs, has_said_goodbye)),
            Phase::Preparing => {
                self.report_end(runner);
                // Other slots may have been waiting for code that was requested for this one.
                self.code.abandon(|asker| asker == runner);
                self.code_was_abandoned = true;
            }
            later => slot.phase = later,
        }
    }

    pub(super) fn swept(
        &mut self,
        runner: RunnerId,
        status: Option<ExitStatus>,
        engine: Result<(), EngineUnavailable>,
    ) {
        let launched = self.launched_slots();
        let slot = self.slots.get_mut(&runner).expect("a slot stays until it is swept");
        let Phase::Sweeping(mut output) = std::mem::replace(&mut slot.phase, Phase::Ended) else { return };
        slot.mark.take().into_iter().for_each(|mark| self.cores.release(mark));
        if engine.is_err() {
            self.images.forget_answers();
        }
        if slot.end.is_none() {
            let reason = slot.killed_for_memory.and_then(memory_reason);
            let description = reason.map_or_else(|| output.describe_end(status), Into::into);
            let was_killed =
                status.is_some_and(|status| status.signal() == Some(libc::SIGKILL) || status.code() == Some(137));
            let mut may_try_again = || {
                let deaths = self.early_deaths.entry(slot.recipe.spec.slot).or_default();
                *deaths = (*deaths + 1) % EARLY_DEATHS;
                *deaths > 0
            };
            slot.end = Some(match slot.is_up || (was_killed && may_try_again()) {
                true => SlotEnd::Died(format!("the slot's runner died: {description}")),
                // A container engine's client needs many threads, and reports a shortage of them in its own words.
                false if names_shortage(&description) => {
                    Ceiling::lower(&mut self.ceiling, launched, &description);
                    SlotEnd::Shortage(description)
                }
                false if let Err(away) = engine => slot_end_for(&away.into()),
                false => SlotEnd::Failed(format!("the slot could not start: {description}")),
            });
        }
        if let Some(cause) = slot.killed_for_memory {
            self.report_oom_kill(runner, cause);
        }
        self.release_slot(runner);
    }

    /// Call it once none of the slot's processes is left.
    fn release_slot(&mut self, runner: RunnerId) {
        self.gates.remove(runner);
        self.memory_guard.remove_slot(runner);
        self.outbox.forget_calls_of(runner);
        let had_devices = !self.slots[&runner].recipe.spec.grant.devices.is_empty();
        self.report_end(runner);
        self.begin_cleanups();
        if had_devices {
            self.prepare_all();
        }
    }

    /// An ended slot stays while its results wait for the disk. It also stays while the server is away, so that the
    /// next `Hello` lists what it had started.
    pub(super) fn report_end(&mut self, runner: RunnerId) {
        let is_over = self.slots.get(&runner).is_some_and(Slot::has_ended) && self.syncer.is_done_with(runner);
        if !is_over || !self.is_connected() {
            return;
        }
        let end = match self.slots.remove(&runner).and_then(|slot| slot.end).expect("an ended slot has its reason") {
            SlotEnd::Failed(reason) | SlotEnd::HostUnready(reason) if ends_in_shortage(&reason) => {
                self.lower_ceiling(&reason);
                SlotEnd::Shortage(reason)
            }
            end => end,
        };
        self.syncer.forget_slot(runner);
        self.outbox.send(FromAgent::SlotEnded(runner, end), Urgency::Now);
    }
}
