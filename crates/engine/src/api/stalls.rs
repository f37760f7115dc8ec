//! Whether an app's waiting work will start with no one's help.

use super::size_reasons;
use crate::ops::apps::warnings;
use crate::ops::vtasks::evacuation;
use crate::policy::{growth, preemption, sizes};
use crate::state::{Membership, State, Stored, Timer};
use scalebox_model::*;
use scalebox_protocol::Waiting;

/// Nothing runs, and nothing that waits will be admitted by itself.
pub(super) fn is_stalled(state: &State, id: AppId, waiting: &[Waiting]) -> Stored<bool> {
    let entries = || waiting.iter().filter(|entry| entry.tasks > 0);
    if !nothing_runs(state, id) || entries().next().is_none() || entries().any(|entry| will_pass(state, entry)) {
        return Ok(false);
    }
    let lacks_room = entries().any(|entry| {
        matches!(
            entry.reason,
            Wait::NoFit(NoFit { never: false, .. }) | Wait::GangNoFit { .. } | Wait::OtherRequests { .. }
        )
    });
    Ok(!(lacks_room && expects_room(state, id)? || expects_move(state, id)?))
}

/// The modules in which no task can start with no one's help, even if none has come to them yet.
pub(super) fn stuck_modules(state: &State, app: AppId, waiting: &[Waiting]) -> Vec<String> {
    let is_stuck = |id: &&ModuleId| {
        let module = state.module(**id);
        let (spec, slots) = (&module.live.spec, &module.live.slots);
        let is_broken = |slot: &SlotId| {
            state.slot(*slot).is_off || state.slot(*slot).error.is_some() && !state.recovers_by_itself(*slot)
        };
        let could_serve = |host: &HostId| {
            let own = state.slots_on_host(**id, *host);
            let has_broken_down = if state.is_elastic(**id) {
                slots.running.is_empty() && own.iter().any(is_broken)
            } else {
                !own.is_empty() && own.iter().all(is_broken)
            };
            state.host(*host).membership == Membership::Joined && state.may_host(**id, *host) && !has_broken_down
        };
        let never_fits = |entry: &Waiting| {
            entry.module.as_ref() == Some(&spec.name) && matches!(entry.reason, Wait::NoFit(NoFit { never: true, .. }))
        };
        let lacks_hosts =
            || !state.has_backend(&spec.cluster) && !warnings::possible_hosts(state, **id).iter().any(could_serve);
        module.paused || waiting.iter().any(never_fits) || lacks_hosts()
    };
    state.app(app).modules.iter().filter(is_stuck).map(|id| state.module(*id).live.spec.name.clone()).collect()
}

/// A task that `check.sh` is being asked about once more does not count as running.
pub(super) fn nothing_runs(state: &State, id: AppId) -> bool {
    let app = state.app(id);
    let being_checked: usize = app.live.checking.iter().map(|slot| state.slot(*slot).live.queue.len()).sum();
    state.is_read_only() || app.live.leased_tasks <= being_checked as u64 && !state.has_work_in_pieces(id)
}

pub(super) fn will_pass(state: &State, entry: &Waiting) -> bool {
    match entry.reason {
        // That depends on what is in the way.
        Wait::NoFit(_) => false,
        // The next probe is one of the waiting tasks.
        Wait::Quarantined { .. } => true,
        Wait::LaterStage { ref reason, .. } => matches!(**reason, Wait::Quarantined { .. } | Wait::Suspected { .. }),
        // Running tasks of other apps give back what they have reserved.
        Wait::DirQuota { reserved_bytes: 1.., .. } | Wait::FreeSpace { reserved_bytes: 1.., .. } => {
            let hosts = state.hosts().values().filter(|host| entry.hosts.contains(&host.name));
            let mut slots = hosts.flat_map(|host| &host.live.slots);
            slots.any(|slot| state.slot(*slot).live.has_attempts() && state.app_of_slot(*slot) != entry.app_id)
        }
        ref reason => reason.passes_by_itself(),
    }
}

/// Whether a vtask is about to leave a host that stays shut.
fn expects_move(state: &State, app: AppId) -> Stored<bool> {
    let stages = state.app(app).modules.iter().filter(|module| state.role(**module).is_some());
    for slot in stages.flat_map(|stage| state.module(*stage).live.slots.by_index.values()) {
        let is_watched = state.timers().is_set(Timer::SlotShut(*slot));
        if is_watched && !evacuation::stranded_at(state, *slot)?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether slots that will end by themselves are all that is in the way of one of the app's modules.
fn expects_room(state: &State, app: AppId) -> Stored<bool> {
    for id in state.waiters().lines_of(app).flat_map(|line| line.modules_of(app)) {
        if state.waiters().holds(id) > 0 {
            return Ok(true);
        }
        if let Some(of_module) = state.sizes(id) {
            for lane in size_reasons::lanes_to_explain(state, id) {
                let size = of_module.get(&lane.request).expect("a lane's request is indexed");
                if sizes::fits_after(state, id, lane, size, |slot| {
                    state.slot(slot).module == id || will_end(state, slot, id)
                })? {
                    return Ok(true);
                }
            }
            continue;
        }
        for &host in state.hosts().keys() {
            let ending = || Vec::from_iter(state.claimants(host).filter(|slot| will_end(state, *slot, id)));
            if growth::is_crowded_out(state, id, host)? && preemption::fits_without(state, id, host, &ending()) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Another app's declared slots end once that app has done its work, or has been idle for long enough.
fn will_end(state: &State, slot: SlotId, waiter: ModuleId) -> bool {
    let (module, app) = (state.slot(slot).module, state.app_of_slot(slot));
    let is_getting_there = || !nothing_runs(state, app) || state.timers().is_set(Timer::ModuleIdle(module));
    module != waiter && state.is_passing(slot)
        || app != state.module(waiter).app && !state.must_stay_up(slot) && is_getting_there()
}
