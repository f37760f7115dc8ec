//! Setting a project's quota, and refusing what could never run under it.

use crate::feasibility::amount;
use crate::state::{Handled, State, add_to, requested};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};
use std::collections::BTreeMap;

pub(crate) fn set_quota(state: &mut State, project: String, changes: BTreeMap<String, Option<Amount>>) -> Handled<()> {
    let invalid = |message: String| RefusalKind::Invalid.because(message);
    if project.is_empty() || project.len() > limits::NAME_BYTES {
        return Err(invalid(format!("a project's name has 1 to {} bytes", limits::NAME_BYTES)).into());
    }
    let present = state.quotas().get(&project).map(|limits| Resources::clone(limits));
    if changes.is_empty() && present.is_none() {
        return Err(RefusalKind::NotFound.because(format!("project {project} has no quota")).into());
    }
    let mut quota = present.filter(|_| !changes.is_empty()).unwrap_or_default();
    for (name, limit) in changes {
        limit.map_or_else(|| check_resource_name(&name), |_| check_limited_resource(state, &name)).map_err(invalid)?;
        quota.remove(&name);
        quota.extend(limit.map(|limit| (name, limit)));
    }
    if quota.len() > limits::NAMES_PER_REQUEST {
        return Err(invalid(format!("a quota is past the limit of {} names", limits::NAMES_PER_REQUEST)).into());
    }
    state.set_quota_limits(&project, quota);
    Ok(())
}

/// A quota on a mistyped name would limit nothing.
fn check_limited_resource(state: &State, name: &str) -> Result<(), String> {
    check_resource(name)?;
    let offered = state.hosts().values().flat_map(|host| host.live.capacity.keys()).map(String::as_str);
    match near_miss(name, offered).filter(|_| meant_resource(name).is_none()) {
        Some(meant) => Err(format!("no host has the resource `{name}`; did you mean `{meant}`?")),
        None => Ok(()),
    }
}

/// Refuses an app with a module that could not have even one slot.
pub(crate) fn check_quota(state: &State, spec: &AppSpec) -> Result<(), Refusal> {
    let project = spec.project_name();
    let Some(quota) = state.quotas().get(project) else { return Ok(()) };
    for module in &spec.modules {
        let (mut request, members) = (Resources::new(), module.needs.gang.unwrap_or(1));
        add_to(&mut request, &requested(module, &TaskRequest::default()), members.into());
        if let Some((name, limit)) = quota.iter().find(|(name, limit)| amount(&request, name) > limit.0) {
            return Err(RefusalKind::Invalid.because(format!(
                "module {} asks for {} {name} a {}, which is above the quota of project {project}: {limit}",
                module.name,
                request[name],
                if members > 1 { "gang" } else { "slot" }
            )));
        }
    }
    Ok(())
}
