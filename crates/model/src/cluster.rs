//! Clusters and hosts as a cluster file declares them.

use crate::needs::meant_resource;
use crate::words;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterSpec {
    pub name: String,
    pub label: Option<String>,
    /// Flattened, under their main spellings: `data_root`, `uname`, `port` and any other.
    pub parameters: BTreeMap<String, String>,
    pub hosts: Vec<HostSpec>,
    pub backend: Option<crate::SlurmSpec>,
}

impl ClusterSpec {
    /// A cluster with no head of its own, or that declares `h0`, uses the server's.
    pub fn own_head(&self) -> Option<&HostSpec> {
        let declares_h0 = self.hosts.iter().any(|host| host.name == crate::HEAD_HOST);
        self.hosts.iter().find(|host| host.is_head && !declares_h0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostSpec {
    /// The short name.
    pub name: String,
    pub address: Option<String>,
    pub is_head: bool,
    pub label: Option<String>,
    /// Flattened: `uname`, `port`, `default_runtime`, `total.cpu` and any other.
    pub parameters: BTreeMap<String, String>,
}

words! {
    pub enum HostStatus {
        /// A cluster file names it, and no agent has joined as it yet.
        Declared = "declared",
        Up = "up",
        /// Its connection is down, and the host timeout has not passed.
        Away = "away",
        Lost = "lost",
    }
}

words! {
    pub enum Role {
        Admin = "admin",
        ReadOnly = "read-only",
        Agent = "agent",
        Remote = "remote",
    }
}

/// Host and cluster names go into semaphore names, paths and `short.cluster`, so they hold no separator of those.
pub fn check_host_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if name.is_empty() || name.len() > 63 || !name.chars().all(allowed) {
        return Err(format!("`{name}` is not a valid name: use 1 to 63 letters, digits, `-` and `_`"));
    }
    Ok(())
}

/// A warning for a name that is close to one that placement reads. Any name may be a parameter of the user's own.
pub fn doubt_host_parameter(name: &str) -> Option<String> {
    let meant = match name.split_once('.') {
        None => format!("total.{}", meant_resource(name)?),
        Some((prefix, rest)) => match prefix.to_lowercase().trim_end_matches('s') {
            "label" => format!("label.{rest}"),
            "total" | "resource" => format!("total.{}", meant_resource(rest).unwrap_or(rest)),
            "used" => format!("used.{}", meant_resource(rest).unwrap_or(rest)),
            _ => return None,
        },
    };
    (meant != name).then(|| format!("`{name}` is taken as a name of your own; did you mean `{meant}`?"))
}

/// Refuses a `total.*` or `used.*` that is no amount. An empty one is being removed.
pub fn check_host_parameter(name: &str, value: &str) -> Result<(), String> {
    if matches!(name.split_once('.'), Some(("total" | "used", _))) && !value.is_empty() {
        value.parse::<crate::Amount>().map_err(|cause| format!("bad {name}: {cause}"))?;
    }
    Ok(())
}
