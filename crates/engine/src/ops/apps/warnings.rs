//! What a module that has just been submitted will wait for.

use crate::policy::services;
use crate::state::State;
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;

pub(super) fn unmatched_patterns(state: &State, id: ModuleId) -> Vec<String> {
    let module = &state.module(id).live;
    let (name, cluster) = (&module.spec.name, &module.spec.cluster);
    let hosts: Vec<_> =
        state.hosts().iter().filter(|(id, _)| state.is_in(cluster, **id)).map(|(_, host)| &host.name).collect();
    if state.has_backend(cluster) {
        return Vec::new();
    }
    if state.is_elastic(id) && hosts.is_empty() {
        return vec![format!("module {name}: cluster {cluster} has no host yet, so its tasks will wait for one")];
    }
    let rules = module.spec.slots.rules.iter().zip(&module.patterns.hosts);
    rules
        .filter(|(rule, pattern)| rule.pattern != HEAD_HOST && !hosts.iter().any(|host| pattern.matches(host)))
        .map(|(rule, _)| {
            format!("module {name}: the slot pattern `{}` matches no host of cluster {cluster} yet", rule.pattern)
        })
        .collect()
}

/// The hosts that the module's `slots` or cluster name, whether or not it fits there.
pub(crate) fn possible_hosts(state: &State, id: ModuleId) -> Vec<HostId> {
    let module = &state.module(id).live;
    let is_candidate = |host: &HostId| match module.spec.slots.rules.is_empty() {
        true => state.is_in(&module.spec.cluster, *host),
        false => module.slots.by_host.contains_key(host),
    };
    state.hosts().keys().copied().filter(is_candidate).collect()
}

/// Warnings for a module that has just been submitted.
pub(super) fn misfits(state: &State, id: ModuleId) -> Vec<String> {
    let module = &state.module(id).live;
    let (name, needs) = (&module.spec.name, &module.spec.needs);
    let hosts = possible_hosts(state, id);
    let is_hopeless = !hosts.is_empty() && !hosts.iter().any(|host| state.may_host(id, *host));
    let no_fit = is_hopeless.then(|| state.cell().explain_among(state.shape(id), hosts)).flatten();
    let unknown = needs.avoid.iter().filter(|avoided| state.avoided(id, avoided).is_empty());
    let unknown =
        unknown.map(|avoided| format!("module {name}: it avoids `{avoided}`, but no app has such a module yet"));
    let is_set = |label: &str| {
        label == HOST_LABEL || state.hosts().keys().any(|host| state.labels_of(*host).contains_key(label))
    };
    let unset = needs.prefer.keys().filter(|label| !is_set(label));
    let unset = unset.map(|label| format!("module {name}: `prefer` names the label `{label}`, which no host has yet"));
    let no_fit = no_fit.map(|no_fit| format!("module {name} will wait for a host that fits: {no_fit}"));
    no_fit.or_else(|| too_many_replicas(state, id)).into_iter().chain(unknown).chain(unset).collect()
}

fn too_many_replicas(state: &State, id: ModuleId) -> Option<String> {
    let spec = &state.module(id).live.spec;
    let wanted = spec.service.as_ref().filter(|_| !state.has_backend(&spec.cluster))?.replicas;
    let most = services::most_replicas(state, id);
    let text =
        || format!("module {}: the present hosts can never hold more than {most} of its {wanted} replicas", spec.name);
    (1..u64::from(wanted)).contains(&most).then(text)
}
