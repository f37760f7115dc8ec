//! `node_progress_gap`: no host runs far ahead of the slowest in its group.

use super::Gate;
use crate::state::{Candidate, State};
use scalebox_model::*;

pub(super) fn progress_gate(state: &State, candidate: Candidate) -> Gate {
    let module = &state.module(candidate.module).live;
    let Some((count, _)) = module.progress.get(&candidate.host) else { return Ok(()) };
    for (rule, (_, gap)) in module.patterns.progress.iter().enumerate() {
        if let Some((least, slowest)) = slowest_peer(state, candidate.module, candidate.host, rule)
            && count.saturating_sub(least) >= *gap
        {
            let name = |host: &HostId| state.host(*host).name.clone();
            let ahead = count.saturating_sub(least);
            return Err(Wait::ProgressGap { host: name(&candidate.host), slowest: name(&slowest), ahead, gap: *gap });
        }
    }
    Ok(())
}

/// The other host of the group with the lowest count. A host that is unfit for work holds nobody back.
pub(crate) fn slowest_peer(state: &State, module: ModuleId, host: HostId, rule: usize) -> Option<(i64, HostId)> {
    let progress = &state.module(module).live.progress;
    let group = progress.get(&host)?.1[rule].as_ref()?;
    let takes_work = |host: &HostId| {
        super::host_health(state, *host, module).can_be_waited_for() && !state.are_slots_off(module, *host)
    };
    let peers = progress.iter().filter(|(other, (_, groups))| **other != host && groups[rule].as_ref() == Some(group));
    peers.filter(|(other, _)| takes_work(other)).map(|(other, (count, _))| (*count, *other)).min()
}
