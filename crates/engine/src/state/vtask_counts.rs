//! Counts of an app's vtasks, kept as each vtask is written, so that no question about them has to read them all.

use super::{State, Stored, Vtask};
use scalebox_model::*;
use scalebox_protocol::VtaskSpace;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// How many vtasks a [`Tally`] can name.
pub(crate) const VTASKS_NAMED: usize = 10;

/// The vtasks that hold their permits. They are counted again at a restart.
#[derive(Default)]
pub(crate) struct RunningVtasks {
    pub by_permit: BTreeMap<String, u64>,
    /// By the hosts that may hold their data.
    pub by_host: BTreeMap<HostId, u64>,
    /// Those with no open or unsuccessful member, which wait for a task in the tail module.
    pub idle: BTreeSet<VtaskId>,
    /// Those that have been retried, and wait to get their disk space back.
    pub awaiting_space: BTreeSet<VtaskId>,
    pub moving: BTreeSet<VtaskId>,
}

/// The vtasks that have ended badly with no open or unsuccessful member to show for it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoppedVtasks {
    pub failed: Tally,
    pub cancelled: Tally,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub count: u64,
    pub examples: BTreeSet<VtaskId>,
}

/// What one vtask adds to the counts.
#[derive(Default, PartialEq)]
pub(crate) enum Counted {
    #[default]
    Nowhere,
    Running {
        permit: Option<String>,
        hosts: Vec<HostId>,
        is_idle: bool,
        awaits_space: bool,
        is_moving: bool,
    },
    Failed,
    Cancelled,
}

impl Counted {
    pub(super) fn of(vtask: &Vtask) -> Self {
        let is_idle = vtask.open == 0 && vtask.unsuccessful == 0;
        match vtask.status {
            VtaskStatus::Running => Self::Running {
                permit: vtask.permit.clone(),
                hosts: vtask.hosts.keys().copied().collect(),
                is_idle,
                awaits_space: vtask.space == VtaskSpace::Resuming,
                is_moving: vtask.moving.is_some(),
            },
            VtaskStatus::Failed if is_idle => Self::Failed,
            // One with no head has been replaced by another.
            VtaskStatus::Cancelled if is_idle && vtask.head.is_some() => Self::Cancelled,
            _ => Self::Nowhere,
        }
    }
}

fn count_under<K: Ord + Clone>(counts: &mut BTreeMap<K, u64>, key: K, delta: i64) {
    match counts.get(&key).map_or(0, |count| *count).strict_add_signed(delta) {
        0 => counts.remove(&key),
        count => counts.insert(key, count),
    };
}

impl State {
    pub(super) fn count_vtask(&mut self, vtask: &Vtask, counted: Counted, delta: i64) {
        match counted {
            Counted::Nowhere => {}
            Counted::Running { permit, hosts, is_idle, awaits_space, is_moving } => {
                let running = &mut self.catalog.apps.live(&vtask.app).running_vtasks;
                permit.into_iter().for_each(|permit| count_under(&mut running.by_permit, permit, delta));
                hosts.into_iter().for_each(|host| count_under(&mut running.by_host, host, delta));
                super::keep(&mut running.idle, vtask.id, is_idle && delta > 0);
                super::keep(&mut running.awaiting_space, vtask.id, awaits_space && delta > 0);
                super::keep(&mut running.moving, vtask.id, is_moving && delta > 0);
            }
            Counted::Failed | Counted::Cancelled => {
                let stopped = self.catalog.apps.edit(&vtask.app).stopped_vtasks.get_or_insert_default();
                let tally = if counted == Counted::Failed { &mut stopped.failed } else { &mut stopped.cancelled };
                tally.count = tally.count.strict_add_signed(delta);
                let is_named = delta > 0 && tally.examples.len() < VTASKS_NAMED;
                super::keep(&mut tally.examples, vtask.id, is_named);
            }
        }
    }

    pub(super) fn rebuild_vtasks(&mut self, id: AppId) -> Stored<()> {
        if self.module_with_role(id, VtaskRole::Head).is_none() {
            return Ok(());
        }
        let mut statuses = vec![VtaskStatus::Running, VtaskStatus::Waiting];
        if self.app(id).stopped_vtasks.is_none() {
            self.catalog.apps.edit(&id).stopped_vtasks = Some(StoppedVtasks::default());
            statuses.extend([VtaskStatus::Failed, VtaskStatus::Cancelled]);
        }
        for status in statuses {
            let mut after = VtaskId(0);
            loop {
                let page = self.store.vtasks_after(id, status, after, self.rows_per_turn)?;
                let Some(last) = page.last() else { break };
                after = last.id;
                for vtask in page {
                    self.count_vtask(&vtask, Counted::of(&vtask), 1);
                    if status == VtaskStatus::Waiting && vtask.awaiting_permit > 0 {
                        self.set_resuming(vtask.head_module, &vtask.permit, vtask.id, true);
                    }
                }
            }
        }
        Ok(())
    }
}
