//! Telling a submitter what the running server cannot pass on to its tasks.
//!
//! A server has the limits of whichever command started it, and without privileges it can only lower them.

use crate::context::Context;
use crate::output;
use anyhow::Result;
use rustix::process::{Pid, getpriority_process};
use rustix::thread::{CapabilitySet, sched_getaffinity};
use scalebox_agent::ULIMITS;
use scalebox_model::Submitter;
use scalebox_protocol::{Home, ask};

/// The lowest niceness is this, less `RLIMIT_NICE`.
const NICE_LIMIT_BASE: i64 = 20;

pub fn warn_of_server_limits(submitter: &Submitter, context: &mut Context) -> Result<()> {
    if context.client.in_task() {
        return Ok(());
    }
    let server = context.client.call(ask::Status)?.server;
    // Another home's server may be on another machine, where the process id means something else.
    let is_here = std::path::Path::new(&server.home) == Home::from_env()?.0;
    let differences = is_here.then(|| differences(submitter, server.pid)).flatten().unwrap_or_default();
    if !differences.is_empty() {
        output::note(format_args!(
            "warning: the server was started with {}, and its tasks cannot have this shell's. After \
             `scalebox server stop`, the next command starts a server like itself, and the app goes on",
            differences.join(" and ")
        ));
    }
    Ok(())
}

/// None if the server's process cannot be looked at.
fn differences(submitter: &Submitter, server: u32) -> Option<Vec<String>> {
    let (own, pid) = (submitter.process.as_ref()?, Some(Pid::from_raw(server.try_into().ok()?)?));
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{server}/{file}")).ok();
    let (status, limits) = (read("status")?, read("limits")?);
    let capabilities = u64::from_str_radix(words_after(&status, "CapEff:").next()?, 16).ok()?;
    let may = |capability| CapabilitySet::from_bits_retain(capabilities).contains(capability);
    let hard_limit = |label| words_after(&limits, label).nth(1)?.parse::<u64>().ok();
    let mut found = Vec::new();

    let niceness = getpriority_process(pid).ok()?;
    let nice_limit = submitter.ulimits.get("nice")?.iter().copied().chain(hard_limit("Max nice priority")).min();
    let may_reach = nice_limit.is_none_or(|limit| NICE_LIMIT_BASE - i64::from(own.niceness) <= limit as i64);
    if niceness > own.niceness && !may_reach && !may(CapabilitySet::SYS_NICE) {
        found.push(format!("niceness {niceness}"));
    }
    // Tasks may move to other cores, but the host has counted only these.
    let cores = sched_getaffinity(pid).ok()?;
    if own.cores.iter().any(|&core| !cores.is_set(core)) {
        found.push(format!("the CPU set {}", words_after(&status, "Cpus_allowed_list:").next()?));
    }
    let group: u32 = words_after(&status, "Gid:").nth(1)?.parse().ok()?;
    let groups: Vec<u32> = words_after(&status, "Groups:").filter_map(|id| id.parse().ok()).collect();
    if group != own.group && !may(CapabilitySet::SETGID) {
        found.push(format!("group {group}"));
    } else if let Some(lacking) = own.groups.iter().find(|id| **id != group && !groups.contains(id))
        && !may(CapabilitySet::SETGID)
    {
        found.push(format!("no membership of group {lacking}"));
    }
    for (_, name, label) in ULIMITS.into_iter().filter(|_| !may(CapabilitySet::SYS_RESOURCE)) {
        let wanted = submitter.ulimits.get(name)?.unwrap_or(u64::MAX);
        found.extend(
            hard_limit(label).filter(|hard| *hard < wanted).map(|hard| format!("a hard {name} limit of {hard}")),
        );
    }
    Some(found)
}

fn words_after<'a>(text: &'a str, label: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    text.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default().split_whitespace()
}
