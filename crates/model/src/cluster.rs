//! Clusters and hosts as a cluster file declares them.

use crate::{Amount, CPU, GPU, MEMORY, meant_resource, near_miss, words};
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
    pub backend: Option<crate::BackendSpec>,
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

/// The parameters that are read from a host, else from its cluster.
const SHARED_PARAMETERS: [&str; 4] = ["uname", "port", "agent_dir", "default_runtime"];

/// The `total.*`, `used.*` or `label.*` parameter that `name` is, or is a slip for.
fn meant_placement_parameter(name: &str, value: &str) -> Option<String> {
    let of_resource = |kind: &str, resource| format!("{kind}.{}", meant_resource(resource).unwrap_or(resource));
    let Some((prefix, rest)) = name.split_once('.') else {
        let usual = ["total", "used"].map(|kind| [CPU, MEMORY, GPU].map(|resource| of_resource(kind, resource)));
        let close = near_miss(name, usual.iter().flatten().map(String::as_str)).map(String::from);
        return close.or_else(|| Some(of_resource("total", meant_resource(name)?)));
    };
    let kinds = ["total", "used", "label", "resource"];
    // `local.dir` and `user.id` are close to these too, but name no resource.
    match near_miss(prefix, kinds).unwrap_or(prefix) {
        "label" => Some(format!("label.{rest}")),
        "total" | "resource" if prefix == "total" || value.parse::<Amount>().is_ok() => {
            Some(of_resource("total", rest))
        }
        "used" if prefix == "used" || meant_resource(rest).is_some() => Some(of_resource("used", rest)),
        _ => None,
    }
}

fn slip(name: &str, meant: &str) -> String {
    format!("unknown parameter `{name}`; did you mean `{meant}`?")
}

/// Any name may be a parameter of the user's own, but for a slip for one that is read. An empty value removes it.
pub fn check_host_parameter(name: &str, value: &str) -> Result<(), String> {
    if value.is_empty() {
        return Ok(());
    }
    if name == "ip_addr" {
        return Err("`ip_addr` is no parameter: in a cluster file it stands beside a host's `parameters`".into());
    }
    let meant = meant_placement_parameter(name, value).or(near_miss(name, SHARED_PARAMETERS).map(String::from));
    if let Some(meant) = meant.filter(|meant| meant != name) {
        return Err(slip(name, &meant));
    }
    if matches!(name.split_once('.'), Some(("total" | "used", _))) {
        value.parse::<Amount>().map_err(|cause| format!("bad {name}: {cause}"))?;
    }
    Ok(())
}

/// The same for a cluster, from which placement reads nothing.
pub fn check_cluster_parameter(name: &str, value: &str) -> Result<(), String> {
    if let Some(meant) = meant_placement_parameter(name, value) {
        return Err(format!("`{name}` does nothing on a cluster: set `{meant}` in each host's `parameters`"));
    }
    let known = SHARED_PARAMETERS.into_iter().chain(["data_root", "base_data_dir"]);
    near_miss(name, known).map_or(Ok(()), |meant| Err(slip(name, meant)))
}
