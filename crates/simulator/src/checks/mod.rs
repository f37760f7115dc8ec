//! The checker. It knows what clients and agents have seen, and what queries and the store show, and nothing of how
//! the engine decides.

mod audit;
mod backfill;
mod end;
mod fairness;
mod gangs;
mod ledger;
mod outputs;
mod placement;
mod snapshot;
mod waiting;
mod wakeups;

pub(crate) use end::difference;
pub(crate) use ledger::{Ledger, TALLY};
pub(crate) use placement::check_host;
pub(crate) use snapshot::Snapshot;
pub(crate) use waiting::Waits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// What was acknowledged is in the store, and no id is used twice.
    Durable,
    /// Tasks, counters and queue items are exactly those of a run with no faults.
    Once,
    /// Only a success that an agent reported counts, and none of a signalled attempt or of one that lacked its data.
    Fenced,
    /// At the end, each task has used the last results of all that it depends on.
    Fresh,
    /// A `rerun: never` script runs again only when a person asks.
    NeverRerun,
    /// A task fails only when its retries are spent, and is cancelled only when a person asks.
    Justified,
    /// No attempt, slot, permit, directory, file, record, job or agent outlives its use.
    NoLeak,
    /// Stored counts match the rows.
    Counts,
    VtaskLimit,
    /// An output has one attempt at a time, and each is told whether an earlier one may have written it.
    Outputs,
    /// No host, device or quota is overdrawn, no constraint is broken, and services have their replicas.
    Placed,
    /// No member of a gang starts before all are ready, and no gang succeeds unless all of its members have.
    WholeGang,
    /// No task that starts where room is held puts off the holder's expected start.
    Backfill,
    /// Whatever waits has a reason in `explain`.
    Explained,
    /// Nothing that could run stays waiting, and all work ends once faults stop.
    WorkEnds,
    /// After a commit, waking everything leases no task, and starts, stops or preempts no slot.
    Woken,
    /// Equal apps that compete for CPUs get comparable shares.
    Fair,
    /// No task waits for long beside an idle host, and no app is passed over for long.
    BoundedWait,
    /// A cluster has no more jobs than `max_nodes`.
    MaxNodes,
    /// An app that lacks lines of an input stream shows that stream as open or broken.
    WholeInput,
    /// Every request gets an answer of the right kind.
    Answers,
    NoPanic,
}

#[derive(Debug)]
pub struct Violation {
    pub check: Check,
    pub detail: String,
}

pub(crate) type Checked<T = ()> = Result<T, Violation>;

impl Check {
    pub(crate) fn violated(self, detail: impl Into<String>) -> Violation {
        Violation { check: self, detail: detail.into() }
    }
}

impl From<scalebox_engine::StoreError> for Violation {
    fn from(error: scalebox_engine::StoreError) -> Self {
        Check::NoPanic.violated(format!("the store fails: {error}"))
    }
}

macro_rules! ensure {
    ($holds:expr, $check:expr, $($detail:tt)+) => {
        match $holds {
            true => {}
            false => return Err($check.violated(format!($($detail)+))),
        }
    };
}
pub(crate) use ensure;
