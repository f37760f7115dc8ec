//! Answers capacity questions offline: the `simulate` and `plan` commands, and the CSV files that they share.

mod columns;
pub mod export;
mod packing;
pub mod plan;
mod problem;
mod read;
pub mod simulate;

use scalebox_model::HostId;
use scalebox_placement::{Cell, Host, Policy, Request};
use std::sync::Arc;

/// Hosts and requests, from two files or from a live cluster.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub hosts: Vec<Host>,
    pub items: Vec<Item>,
}

/// One row of the requests file, or one member of a row that is a gang.
#[derive(Clone, Debug, Default)]
pub struct Item {
    pub name: String,
    /// Equal requests should share one allocation, so that they are compiled once.
    pub request: Arc<Request>,
    /// Where it is now, as a position in [`Workload::hosts`].
    pub host: Option<usize>,
    pub arrive_ms: Option<u64>,
    /// With none it never ends.
    pub run_ms: Option<u64>,
    /// Its `task_max_seconds`, which is all that the scheduler knows of its length.
    pub limit_ms: Option<u64>,
    /// A gang's members follow each other. This many come before it, and this many after.
    pub rank: usize,
    pub later_members: usize,
}

impl Workload {
    /// All the members of the item's gang, or the item alone.
    fn gang_of(&self, item: usize) -> std::ops::Range<usize> {
        item - self.items[item].rank..item + self.items[item].later_members + 1
    }

    /// The first item of each row.
    fn rows(&self) -> impl Iterator<Item = usize> {
        (0..self.items.len()).filter(|item| self.items[*item].rank == 0)
    }
}

/// Where an item went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// A position in [`Workload::hosts`].
    pub host: usize,
    pub devices: Vec<u32>,
}

/// What a command has to say.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// For standard output.
    pub text: String,
    /// For standard error: the columns that were passed over.
    pub notes: Vec<String>,
    /// For standard error, with exit code 1.
    pub failure: Option<String>,
}

/// An empty cell in which each host's id is its position.
fn cell_of(hosts: &[Host], policy: Policy) -> Cell {
    let mut cell = Cell::new(policy);
    (0..).zip(hosts).for_each(|(id, host)| cell.set_host(HostId(id), host.clone()));
    cell
}
