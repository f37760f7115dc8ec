//! The person who comes back when all has gone quiet, does what `explain` advises, and retries what has failed.
//!
//! The checks come first, so that no advice can cover up work that the engine should have started by itself.

use crate::agent::Alarm;
use crate::checks::{Check, Checked, Snapshot, ensure};
use crate::network::{Event, HOST_TIMEOUT};
use crate::world::World;
use scalebox_engine::{MILLISECOND, Micros, SECOND, TaskState};
use scalebox_model::*;
use scalebox_protocol::*;

const LOOK_PAUSE: Micros = 100 * MILLISECOND;
/// Longer than the host timeout, a retry delay, and the pause of a slot or of `check.sh`.
const PATIENCE: Micros = 3 * HOST_TIMEOUT;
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
        let is_steady = self.agents.iter().all(|agent| agent.is_connected() || !agent.is_alive());
        let silence = self.net.now - self.net.last_activity;
        ensure!(silence < LONGEST_SILENCE, Check::WorkEnds, "nothing has happened for {} s", silence / SECOND);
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
            && self.agents.iter().all(|agent| agent.is_alive());
        let is_timed = waits().any(|wait| matches!(wait, Wait::RetryDelay { .. }));
        if !is_whole && (silence < PATIENCE || is_timed) {
            self.operator.next_look = self.net.last_activity + PATIENCE;
            return Ok(());
        }
        for snapshot in &snapshots {
            self.audit_app(snapshot)?;
            self.check_quiet(snapshot, snapshots.iter().any(Snapshot::keeps_room))?;
        }
        self.operator.is_done = is_whole;
        if is_whole { Ok(()) } else { self.intervene(&snapshots) }
    }

    fn intervene(&mut self, snapshots: &[Snapshot]) -> Checked {
        self.operator.visits += 1;
        self.net.count("the operator steps in");
        self.storm.mend();
        let mut has_helped = false;
        for number in (0..self.agents.len()).filter(|number| !self.agents[*number].is_alive()) {
            self.net.after(0, Event::Agent(number, Alarm::Boot));
            has_helped = true;
        }
        for snapshot in snapshots {
            self.net.note(format_args!("the operator sees {snapshot}"));
            let app = &self.apps[snapshot.number];
            let lacks_starts = app.starts_acknowledged < app.plan.starts.len();
            if lacks_starts && !snapshot.status.has_ended() {
                self.add_all_starts(snapshot.number);
            }
            let remedies = remedies(snapshot, self.net.rng.bool());
            has_helped |= lacks_starts || !remedies.is_empty();
            remedies.into_iter().for_each(|change| self.ask(snapshot.number, change));
        }
        if has_helped && self.operator.visits < MOST_VISITS {
            return Ok(());
        }
        snapshots.iter().filter(|snapshot| snapshot.has_ended()).try_for_each(|done| self.check_result(done))?;
        let state: Vec<_> = snapshots.iter().map(Snapshot::to_string).collect();
        Err(Check::WorkEnds.violated(format!("nothing helps: {}", state.join("; "))))
    }
}

/// A failed vtask is retried either as a whole or through its members.
fn remedies(snapshot: &Snapshot, retries_whole_vtasks: bool) -> Vec<Change> {
    let app = snapshot.id;
    let reviver = Some(crate::workloads::submitter().into());
    let resume = Change::SetAppStatus { app, status: AppStatus::Running, result: None, reviver };
    if snapshot.status != AppStatus::Running {
        return vec![resume];
    }
    let mut remedies = Vec::new();
    for waiting in &snapshot.waiting {
        remedies.extend(match &waiting.reason {
            Wait::MaxFailures { .. } | Wait::Initial => Some(resume.clone()),
            Wait::HostDrained { host } => Some(Change::Host { host: host.clone(), change: HostChange::Undrain }),
            Wait::SlotError { .. } => {
                Some(Change::RecoverSlots { app: Some(app), module: None, slot: None, host: None })
            }
            _ => None,
        });
    }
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
    remedies.dedup();
    remedies
}
