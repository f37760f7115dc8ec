//! Applying a file's `clusters` section, and what that replaces.

use super::host_changes::check_amounts;
use super::hosts;
use crate::ops::provision::pools;
use crate::state::{HEAD, Handled, Membership, State, Stored};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;
use std::collections::{BTreeMap, BTreeSet};

type Values = BTreeMap<String, String>;

fn differences(owner: &str, old: &Values, new: &Values) -> Vec<String> {
    let shown = |values: &Values, name| values.get(name).map_or("unset".into(), |value| format!("`{value}`"));
    let names: BTreeSet<_> = old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).collect();
    names
        .into_iter()
        .map(|name| format!("{name} of {owner} from {} to {}", shown(old, name), shown(new, name)))
        .collect()
}

pub(crate) fn create_clusters(
    state: &mut State,
    clusters: Vec<ClusterSpec>,
    only_if_idle: bool,
) -> Handled<Vec<String>> {
    let mut replaced = Vec::new();
    for spec in &clusters {
        for name in spec.hosts.iter().map(|host| &host.name).chain([&spec.name]) {
            check_host_name(name).map_err(|message| RefusalKind::Invalid.because(message))?;
        }
        spec.hosts.iter().try_for_each(|host| check_amounts(&host.parameters))?;
        pools::check_system_may_change(state, spec)?;
        let of_hosts = spec.hosts.iter().filter_map(|host| host_changes(state, &spec.name, host));
        for (changes, user) in cluster_changes(state, spec).into_iter().chain(of_hosts) {
            if let Some(app) = user.filter(|_| only_if_idle && !changes.is_empty()) {
                let why = format!(
                    "the file would change {}, while app {app} has unfinished work there. Wait for that app, or \
                         make the change with `scalebox cluster create FILE`",
                    changes.join(", and ")
                );
                return Err(RefusalKind::Invalid.because(why).into());
            }
            replaced.extend(changes.iter().map(|change| format!("changed {change}")));
        }
    }
    clusters.into_iter().try_for_each(|spec| create_cluster(state, spec))?;
    Ok(replaced)
}

/// What would change, and an app that would notice. None for a new cluster.
fn cluster_changes(state: &State, spec: &ClusterSpec) -> Option<(Vec<String>, Option<AppId>)> {
    let (known, user) = (state.cluster_spec(&spec.name), app_at_work(state, |cluster| cluster == spec.name));
    if known.is_none() && user.is_none() && state.hosts().values().all(|host| host.cluster != spec.name) {
        return None;
    }
    let (mut old, new) = (cluster_values(state, known.unwrap_or(&ClusterSpec::default())), cluster_values(state, spec));
    let hosts = known.iter().flat_map(|known| &known.hosts);
    let dropped = hosts.filter(|host| spec.hosts.iter().all(|kept| kept.name != host.name));
    old.extend(dropped.map(|host| (format!("hosts.{}", host.name), "declared".into())));
    Some((differences(&format!("cluster {}", spec.name), &old, &new), user))
}

fn cluster_values(state: &State, spec: &ClusterSpec) -> Values {
    let mut values = spec.parameters.clone();
    values.entry("data_root".into()).or_insert_with(|| state.config().default_data_root.clone());
    values.insert("head".into(), spec.own_head().map_or(HEAD_HOST, |host| &host.name).into());
    if let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(&spec.backend) {
        let set = fields.into_iter().filter(|(_, value)| !value.is_null());
        values.extend(set.map(|(name, value)| (format!("backend.{name}"), value.to_string())));
    }
    values
}

/// The same for a host, which keeps the values that the file does not name. `h0` serves several clusters.
fn host_changes(state: &State, cluster: &str, spec: &HostSpec) -> Option<(Vec<String>, Option<AppId>)> {
    let id = if spec.name == HEAD_HOST { HEAD } else { state.host_named(cluster, &spec.name)? };
    let declared = state.cluster_spec(cluster).and_then(|known| known.hosts.iter().find(|host| host.name == spec.name));
    let address = declared.and_then(|host| host.address.clone()).or(state.host(id).address.clone());
    let mut old = state.host(id).parameters.clone();
    old.extend(address.map(|address| ("ip_addr".into(), address)));
    let mut new = old.clone();
    new.extend(spec.parameters.clone());
    new.extend(spec.address.clone().map(|address| ("ip_addr".into(), address)));
    let user = app_at_work(state, |cluster| state.is_in(cluster, id) || state.head_of(cluster) == id);
    Some((differences(&format!("host {}", spec.name), &old, &new), user))
}

/// An app that runs tasks or will, with a module in a cluster that `matters`.
fn app_at_work(state: &State, matters: impl Fn(&str) -> bool) -> Option<AppId> {
    let mut apps = state.apps().iter().filter(|(_, app)| match app.status {
        AppStatus::Finished | AppStatus::Cancelled => app.live.leased_tasks > 0,
        _ => app.live.open_tasks > 0 || !app.open_inputs.is_empty(),
    });
    apps.find(|(_, app)| app.live.spec.modules.iter().any(|module| matters(&module.cluster))).map(|(id, _)| *id)
}

fn create_cluster(state: &mut State, spec: ClusterSpec) -> Stored<()> {
    state.put_cluster(spec.clone());
    pools::declare_pool(state, &spec.name);
    let mut hosts = vec![HEAD];
    for declared in spec.hosts {
        let known = state.host_named(&spec.name, &declared.name);
        let id = known.unwrap_or_else(|| state.add_host(&declared.name, &spec.name));
        let host = state.edit_host(id);
        host.address = declared.address.or(host.address.take());
        host.parameters.extend(declared.parameters);
        hosts.push(id);
    }
    for host in &hosts {
        state.book_host(*host);
        super::learning::tell_of_capacity(state, *host);
    }
    hosts
        .into_iter()
        .try_for_each(|host| hosts::offer_host(state, host, state.host(host).membership == Membership::Declared))
}
