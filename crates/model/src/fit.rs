//! Why a request fits no host, with the numbers that decided it.

use crate::{Amount, AppId};
use serde::{Deserialize, Serialize};
use std::fmt;

const HOLDERS_NAMED: usize = 6;

/// Why one host refuses one request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Rejection {
    #[error("it takes no new work")]
    Closed,
    #[error("require: {label} must be {}, and is {}", .wanted.join(" or "), .found.as_deref().unwrap_or("not set"))]
    Require { label: String, wanted: Vec<String>, found: Option<String> },
    #[error("spread: it has no {label} label")]
    NoSpreadLabel { label: String },
    #[error("spread: {label} {value} already has one of {group}")]
    Spread { group: String, label: String, value: String },
    #[error("max_per_host: it has {present} of {group}, and the limit is {limit}")]
    MaxPerHost { group: String, present: u32, limit: u32 },
    #[error("avoid: it runs {group}")]
    Avoid { group: String },
    #[error("avoid: it runs work that avoids {group}")]
    Avoided { group: String },
    #[error("{}", list(.0))]
    TooSmall(Vec<Shortfall>),
    #[error("{}", list(.0))]
    Short(Vec<Shortfall>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shortfall {
    pub resource: String,
    pub needed: Amount,
    /// For `gpu`: the whole devices that are free or, with none, the largest free share of one.
    pub free: Amount,
    pub capacity: Amount,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, needed, free, capacity } = self;
        if needed > capacity {
            write!(f, "needs {needed} {resource}, has {capacity} in all")
        } else {
            write!(f, "needs {needed} {resource}, has {free} free of {capacity}")
        }
    }
}

fn list(shortfalls: &[Shortfall]) -> String {
    shortfalls.iter().map(Shortfall::to_string).collect::<Vec<_>>().join(" and ")
}

/// Hosts that refuse for the same reason. Where their numbers differ, `reason` has those of the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectedHosts {
    /// The first few, nearest miss first.
    pub hosts: Vec<String>,
    pub count: usize,
    pub reason: Rejection,
}

/// A module's slots on one host, which keep what a request lacks there even while they are idle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub host: String,
    pub app_id: AppId,
    pub module: String,
    pub slots: usize,
    /// Otherwise they are declared slots.
    pub are_replicas: bool,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, app_id, module, slots, are_replicas } = self;
        let kind = if *are_replicas { "replica" } else { "declared slot" };
        write!(f, "{} of module {module} of app {app_id} on {host}", crate::counted(*slots as u64, kind))
    }
}

/// Why no host takes a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NoFit {
    /// No present host could take it even when empty.
    pub never: bool,
    /// The hosts that pass its constraints have enough free between them, but no single one has.
    pub fragmentation: bool,
    /// The first host of the first entry is the nearest miss.
    pub rejections: Vec<RejectedHosts>,
    /// Of the hosts that `rejections` names, on those where the end of tasks would not make room.
    pub holders: Vec<Holder>,
}

impl fmt::Display for NoFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.rejections.is_empty(), self.never) {
            (true, _) => "no fit: there is no host",
            (false, true) => "no fit, and never on the present hosts",
            (false, false) => "no fit, not now",
        })?;
        if self.fragmentation {
            f.write_str("; fragmentation: the hosts have enough free in total, but no single one has")?;
        }
        for (index, RejectedHosts { hosts, count, reason }) in self.rejections.iter().enumerate() {
            write!(f, "; {}{}", if index == 0 { "nearest miss " } else { "" }, hosts.join(", "))?;
            if *count > hosts.len() {
                write!(f, " and {} more", count - hosts.len())?;
            }
            write!(f, ": {reason}")?;
        }
        for (index, holder) in self.holders.iter().take(HOLDERS_NAMED).enumerate() {
            write!(f, "{} {holder}", if index == 0 { "; the room is kept, busy or idle, by" } else { "," })?;
        }
        if self.holders.len() > HOLDERS_NAMED {
            write!(f, " and {} more", self.holders.len() - HOLDERS_NAMED)?;
        }
        Ok(())
    }
}
