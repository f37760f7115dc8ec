//! What a new task asks for in place of its module's settings.

use crate::policy::{gangs, sizes};
use crate::state::{State, Task, TaskState, requested};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};

/// Refuses a request that cannot be read, or that could never run whatever hosts there are.
pub(super) fn request_of(
    state: &State,
    id: ModuleId,
    body: &Text,
    headers: &Headers,
    fields: &Fields,
) -> Result<TaskRequest, Refusal> {
    let refuse = |cause: String| RefusalKind::Invalid.because(format!("task `{:.200}`: {cause}", body.to_string()));
    let spec = &state.module(id).live.spec;
    let request = state.read_request(id, headers, fields).map_err(refuse)?;
    if request.is_default() {
        return Ok(request);
    }
    let resources = requested(spec, &request);
    let is_bounded = !state.is_elastic(id) || spec.slots.unclaimed.is_some() || spec.needs.max_per_host.is_some();
    if resources.is_empty() && !is_bounded {
        return Err(refuse("it would claim nothing, so nothing would bound how many run at once".into()));
    }
    if spec.needs.pin && !resources.contains_key(CPU) {
        return Err(refuse(format!("module {} has `pin`, which needs a `slot_req.cpu` above 0", spec.name)));
    }
    let members = state.members(id, &request);
    if members > 1 && (spec.launch.resident.is_some() || spec.slots.unclaimed.is_some()) {
        return Err(refuse("a gang cannot run in a `resident` module, or under --slots".into()));
    }
    for (name, amount) in resources.iter().map(|(name, amount)| (name, Amount(amount.0 * members))) {
        if let Some(limit) = state.quota_limit(id, name).filter(|limit| amount > *limit) {
            let project = state.project_of(id);
            return Err(refuse(format!(
                "it asks for {amount} {name}, which is above the quota of project {project}: {limit}"
            )));
        }
    }
    Ok(request)
}

/// Names the first of these new tasks whose request no present host could meet.
pub(super) fn misfit_warning(state: &State, tasks: &[Task]) -> Option<String> {
    let mut seen = std::collections::BTreeSet::new();
    let asking = tasks.iter().filter(|task| task.state == TaskState::Ready && state.is_mixed(task.module));
    asking.filter(|task| seen.insert((task.module, &task.lane.request))).find_map(|task| {
        let size = state.sizes(task.module)?.get(&task.lane.request)?;
        let cluster = &state.module(task.module).live.spec.cluster;
        if !sizes::is_hopeless(state, task.module, size) || state.has_backend(cluster) {
            return None;
        }
        let hosts = sizes::present_hosts(state, task.module).filter(|host| state.host_status(*host) == HostStatus::Up);
        let why = match gangs::most_members(state, task.module, size) {
            0 => Wait::NoFit(state.cell().explain_among(size.shape(), hosts).filter(|it| !it.rejections.is_empty())?),
            most => Wait::GangTooLarge { members: size.members, most },
        };
        Some(format!("task {} (`{:.60}`) will wait for a host that fits: {why}", task.id, task.body.to_string()))
    })
}
