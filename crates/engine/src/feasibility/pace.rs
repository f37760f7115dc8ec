//! The rule that keeps new work from a slow host once its peers would finish that work sooner.

use super::Gate;
use crate::state::{Candidate, Lane, Micros, SECOND, SlowHost, State, in_seconds};
use scalebox_model::*;

/// A slow host is held only while the others get on with the app: they must start a task within this many usual times.
const PATIENCE_FACTOR: u64 = 3;
const LEAST_PATIENCE: Micros = 2 * SECOND;

pub(super) fn pace_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    match holding_verdict(state, candidate.host, candidate.module) {
        Some(slow) if !lane.target.is_bound() => Err(slow_host_wait(state, candidate.host, slow)),
        _ => Ok(()),
    }
}

pub(super) fn holding_verdict(state: &State, host: HostId, module: ModuleId) -> Option<&SlowHost> {
    let holds =
        |slow: &&SlowHost| slow.is_held && leads_to(state, module, slow.module) && state.now() < hold_ends(state, slow);
    state.slowness(state.module(module).app, host).find(holds)
}

pub(crate) fn slow_host_wait(state: &State, host: HostId, slow: &SlowHost) -> Wait {
    Wait::SlowHost {
        host: state.host(host).name.clone(),
        module: state.module(slow.module).live.spec.name.clone(),
        seconds: in_seconds(slow.here),
        usual: in_seconds(slow.usual),
    }
}

/// Whether a task of this module, by where it runs, decides where one of `later` does.
fn leads_to(state: &State, module: ModuleId, later: ModuleId) -> bool {
    let [own, theirs] = [module, later].map(|module| &state.module(module).live);
    let shares_pod = own.spec.routing.pod_id.is_some() && own.spec.routing.pod_id == theirs.spec.routing.pod_id;
    let heads_it = state.role(module) == Some(VtaskRole::Head) && state.role(later).is_some();
    module == later || heads_it || shares_pod && own.stage < theirs.stage
}

pub(super) fn hold_ends(state: &State, slow: &SlowHost) -> Micros {
    let app = &state.app(state.module(slow.module).app).live;
    app.last_served.max(app.last_new_lane) + (slow.usual * PATIENCE_FACTOR).max(LEAST_PATIENCE)
}
