//! The person who comes back when all has gone quiet, does what `explain` advises, and retries what has failed.
//!
//! The checks come first, so that no advice can cover up work that the engine should have started by itself.

use crate::agent::{Agent, Alarm};
use crate::checks::{Check, Checked, Snapshot, ensure};
use crate::network::{Event, HOST_TIMEOUT};
use crate::world::World;
use scalebox_engine::{MILLISECOND, Micros, SECOND, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::*;

const LOOK_PAUSE: Micros = 100 * MILLISECOND;
/// Longer than the host timeout, a retry delay, and the pause of a slot or of `check.sh`.
const PATIENCE: Micros = 3 * HOST_TIMEOUT;
/// Longer than a vtask waits at a shut disk gate before it moves.
const SHUT_GATE_PATIENCE: Micros = 12 * SECOND;
const LONGEST_SILENCE: Micros = 30 * SECOND;
const MOST_VISITS: u32 = 40;

#[derive(Default)]
pub struct Operator {
    pub is_done: bool,
    visits: u32,
    next_look: Micros,
}

impl World {
    pub fn look(&mut self) -> Checked {
        // The pause drifts, or every look could fall while the answer to some heartbeat lingers.
        self.net.after(LOOK_PAUSE + self.net.now / 7 % 3_000, Event::Look);
        if self.operator.is_done {
            return Ok(());
        }
        self.check_waits()?;
        let is_steady = self.agents.iter().all(|agent| agent.is_connected() || !agent.is_alive());
        let silence = self.net.now - self.net.last_activity;
        if silence > LONGEST_SILENCE + self.longest_provision_pause() {
            let state = if self.server.is_at_rest() { describe(&self.snapshots()?) } else { String::new() };
            return Err(Check::WorkEnds.violated(format!("nothing has happened for {} s: {state}", silence / SECOND)));
        }
        if !(self.net.is_quiet() && is_steady && self.server.is_at_rest() && !self.server.is_stopping) {
            return Ok(());
        }
        if silence < LOOK_PAUSE || self.net.now < self.operator.next_look {
            return Ok(());
        }
        ensure!(self.asks.iter().all(|ask| ask.is_answered), Check::Answers, "a request has no answer");
        let snapshots = self.snapshots()?;
        let waits = || snapshots.iter().flat_map(|snapshot| &snapshot.waiting).map(|waiting| &waiting.reason);
        let is_whole = snapshots.iter().all(|snapshot| self.apps[snapshot.number].is_whole(snapshot))
            && self.agents.iter().all(|agent| agent.is_alive() || agent.is_in_job());
        let is_timed = waits().any(|wait| {
            matches!(wait, Wait::RetryDelay { .. } | Wait::Shortage { .. } | Wait::Outbox { error: Some(_), .. })
                || matches!(wait, Wait::Elsewhere { .. } | Wait::Suspected { .. })
        });
        // Work that fits nowhere but in a quarantined or slow place gets that at the verdict's deadline.
        let is_timed = is_timed
            || waits().any(|wait| matches!(wait, Wait::Quarantined { .. } | Wait::SlowHost { .. }))
                && waits().any(|wait| matches!(wait, Wait::GangNoFit { .. } | Wait::NoFit(_) | Wait::RoomHeld));
        let may_move = silence < SHUT_GATE_PATIENCE && waits().any(|wait| matches!(wait, Wait::DirQuota { .. }));
        // The server learns that a job's agent has died only when its host times out.
        let may_miss_a_death = self.agents.iter().any(Agent::has_left_for_good);
        if silence < PATIENCE && (!is_whole || may_miss_a_death) || !is_whole && (is_timed || may_move) {
            self.operator.next_look = self.net.last_activity + PATIENCE;
            return Ok(());
        }
        let is_room_kept = snapshots.iter().any(Snapshot::keeps_room);
        for snapshot in &snapshots {
            self.audit_app(snapshot)?;
            self.check_quiet(snapshot, is_room_kept)?;
        }
        self.operator.is_done = is_whole;
        if is_whole { Ok(()) } else { self.intervene(&snapshots) }
    }

    fn intervene(&mut self, snapshots: &[Snapshot]) -> Checked {
        self.storm.mend();
        let mut has_helped = false;
        for number in 0..self.agents.len() {
            if self.agents[number].disk.fills_at.take().is_some() {
                self.with_agent(number, |agent, around| agent.proceed(around))?;
                has_helped = true;
            }
            if self.agents[number].awaits_operator() {
                self.net.after(0, Event::Agent(number, Alarm::Boot));
                has_helped = true;
            }
        }
        if let Some(change) = self.cluster_remedy()? {
            self.ask(0, change);
            has_helped = true;
        }
        let awaits_host = self.agents.iter().any(Agent::awaits_server) || snapshots.iter().any(Snapshot::awaits_host);
        let hosts_return = has_helped || awaits_host;
        for snapshot in snapshots {
            self.net.note(format_args!("the operator sees {snapshot}"));
            let lacks_starts = self.apps[snapshot.number].lacks_starts(snapshot);
            if lacks_starts && !snapshot.status.has_ended() {
                self.add_all_starts(snapshot.number, false);
            }
            let mut remedies = remedies(snapshot);
            // A restore keeps the `rerun: never` tasks that came after the backup, but not what they built on. So they
            // are retried stage by stage, once all else has been done.
            let may_go_on = lacks_starts || hosts_return || !remedies.is_empty() || snapshot.has_open_input();
            match (self.ledger.has_restored, snapshot.status) {
                (false, AppStatus::Running) => remedies.extend(retries(snapshot, self.net.rng.bool())),
                (true, AppStatus::Running) if !may_go_on => remedies.extend(first_retries(snapshot)),
                _ => {}
            }
            has_helped |= lacks_starts || !remedies.is_empty();
            remedies.into_iter().for_each(|change| self.ask(snapshot.number, change));
        }
        if !has_helped && (awaits_host || snapshots.iter().any(Snapshot::has_open_input)) {
            // The engine's own pauses are long, and the limit on silence bounds them.
            self.operator.next_look = self.net.now + (self.net.now - self.net.last_activity) / 2;
            return Ok(());
        }
        self.operator.visits += 1;
        self.net.count("the operator steps in");
        if has_helped && self.operator.visits < MOST_VISITS {
            return Ok(());
        }
        snapshots.iter().filter(|snapshot| snapshot.has_ended()).try_for_each(|done| self.check_result(done))?;
        Err(Check::WorkEnds.violated(format!("nothing helps: {}", describe(snapshots))))
    }
}

fn describe(snapshots: &[Snapshot]) -> String {
    let unfinished = snapshots.iter().filter(|snapshot| !snapshot.has_ended() || !snapshot.waiting.is_empty());
    unfinished.map(Snapshot::to_string).collect::<Vec<_>>().join("; ")
}

/// What `explain` advises.
fn remedies(snapshot: &Snapshot) -> Vec<Change> {
    let app = snapshot.id;
    let reviver = Some(crate::workloads::submitter().into());
    let resume = Change::SetAppStatus { app, status: AppStatus::Running, result: None, reviver };
    if snapshot.status != AppStatus::Running {
        return vec![resume];
    }
    let mut remedies = Vec::new();
    for waiting in &snapshot.waiting {
        let reason = if let Wait::LaterStage { reason, .. } = &waiting.reason { reason } else { &waiting.reason };
        remedies.extend(match reason {
            Wait::MaxFailures { .. } | Wait::Initial => Some(resume.clone()),
            Wait::HostDrained { host } => Some(Change::Host { host: host.clone(), change: HostChange::Undrain }),
            Wait::SlotOff { slot } => Some(Change::SwitchSlot { slot: *slot, is_off: false }),
            Wait::SlotError { .. } => {
                Some(Change::RecoverSlots { app: Some(app), module: None, slot: None, host: None })
            }
            _ => None,
        });
    }
    remedies.dedup();
    remedies
}

/// A failed vtask is retried either as a whole or through its members.
fn retries(snapshot: &Snapshot, retries_whole_vtasks: bool) -> Vec<Change> {
    let (app, mut remedies) = (snapshot.id, Vec::new());
    for vtask in &snapshot.vtasks {
        let has_stopped = matches!(vtask.status, VtaskStatus::Failed | VtaskStatus::Cancelled) && vtask.head.is_some();
        if has_stopped && (retries_whole_vtasks || vtask.unsuccessful == 0) {
            remedies.push(Change::RetryVtask(vtask.id));
        }
    }
    for state in [TaskState::Failed, TaskState::Cancelled] {
        if snapshot.tasks.iter().any(|task| task.state == state) {
            let filter = TaskFilter { app, status: state.status(), ..TaskFilter::default() };
            remedies.push(Change::RetryTasks(TaskSelection::Matching(filter)));
        }
    }
    remedies
}

/// The vtasks that have stopped, or else the unsuccessful tasks of the earliest stage that has any.
fn first_retries(snapshot: &Snapshot) -> Vec<Change> {
    let mut of_vtasks = retries(snapshot, true);
    let comes_back = |task: &Task| task.lineage().is_some_and(|lineage| lineage.cancelled_with_upstream);
    // A vtask whose members were only cancelled with a task outside it comes back with that task.
    let follows = |id| {
        let mut unsuccessful = snapshot.members(id).filter(|task| task.state.is_unsuccessful()).peekable();
        unsuccessful.peek().is_some() && unsuccessful.all(comes_back)
    };
    of_vtasks.retain(|change| matches!(change, Change::RetryVtask(id) if !follows(*id)));
    if !of_vtasks.is_empty() {
        return of_vtasks;
    }
    let unsuccessful = || snapshot.tasks.iter().filter(|task| task.state.is_unsuccessful() && !comes_back(task));
    let earliest = unsuccessful().map(|task| snapshot.stage_of(task)).min();
    let first = unsuccessful().filter(|task| Some(snapshot.stage_of(task)) == earliest);
    first.map(|task| Change::RetryTasks(TaskSelection::One(task.id))).collect()
}
