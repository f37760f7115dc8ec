//! From a task as it was asked for, to its module, headers, targets and place in the order.

use super::emit::{Source, TaskPlan};
use crate::ops::shared::values::check_size;
use crate::state::{BY_PATH_AHEAD, Fault, Handled, LineState, Membership, State, Stored, Target, Task, UNSORTED};
use scalebox_model::*;
use scalebox_protocol::Refusal;

pub(crate) const FROM_MODULE: &str = "from_module";
pub(crate) const VTASK_ID: &str = "_vtask_id";
pub(crate) const TARGET_HEADERS: [&str; 4] = ["to_host", "to_ip", "to_slot", "to_slot_index"];
pub(crate) const VTASK_PERMIT: &str = "_vtask_size_sema";
const VTASK_PREFIX: &str = "_vtask_";
/// How many targets that a module passes over get an event.
const TARGETS_TOLD: usize = 100;

pub(super) fn sink_of(state: &State, app: AppId, source: &Source, named: Option<&str>) -> Result<ModuleId, Refusal> {
    let spec = &state.find_app(app)?.live.spec;
    let from = source.slot.map(|slot| state.module(state.slot(slot).module)).filter(|module| module.app == app);
    let name = match (named, from) {
        (Some(name), _) => name,
        (None, Some(from)) => spec.default_sink(&from.live.spec).ok_or_else(|| {
            Refusal::invalid(format!("module {} has no sink: name a module, or set sink_modules", from.live.spec.name))
        })?,
        (None, None) => {
            spec.entry_module().ok_or_else(|| Refusal::invalid(format!("app {app} has no module that takes tasks")))?
        }
    };
    let sink = state.find_module(app, name).map_err(|refusal| Refusal::invalid(refusal.message))?;
    if state.is_service(sink) {
        return Err(Refusal::invalid(format!("module {name} is a service, and takes no tasks")));
    }
    Ok(sink)
}

/// Adds what the emitter passes on, and says where the task comes from. A task for another server has no `sink`.
pub(crate) fn add_origin(state: &State, source: &Source, sink: Option<ModuleId>, headers: &mut Headers) {
    if let Some(slot) = source.slot {
        let slot = state.slot(slot);
        let (from, host) = (&state.module(slot.module).live, state.host(slot.host));
        let is_for_vtask = sink.is_some_and(|sink| state.role(sink).is_some()) || headers.contains_key(VTASK_ID);
        let is_for_queue = sink.is_some_and(|sink| state.head_behind_wait_queue(sink).is_some());
        let passes = |name: &str| match from.is_router {
            true => is_for_vtask && name.starts_with(VTASK_PREFIX) || is_for_queue && is_apps_vtask_header(name),
            false => name.starts_with('_'),
        };
        for (name, value) in source.task.iter().flat_map(|task| &task.headers).filter(|(name, _)| passes(name)) {
            headers.entry(name.clone()).or_insert_with(|| value.clone());
        }
        for (last, name) in [("last_from_module", FROM_MODULE), ("last_from_ip", "from_ip")] {
            match source.task.as_ref().and_then(|task| task.header(name)).filter(|_| from.is_router) {
                Some(value) => headers.insert(last.into(), value.into()),
                None => headers.remove(last),
            };
        }
        headers.insert(FROM_MODULE.into(), from.spec.name.clone());
        headers.insert("from_host".into(), host.name.clone());
        headers.insert("from_ip".into(), host.address.clone().unwrap_or_default());
    }
}

/// A task that is added to another vtask than its emitter's gets the `_vtask_*` headers of that vtask's head.
pub(super) fn add_headers_of_named_vtask(
    state: &State,
    app: AppId,
    source: &Source,
    headers: &mut Headers,
) -> Stored<()> {
    let own = source.task.as_ref().and_then(|task| task.header(VTASK_ID));
    let Some(Ok(id)) = headers.get(VTASK_ID).filter(|id| Some(id.as_str()) != own).map(|id| id.parse()) else {
        return Ok(());
    };
    if let Some(head) = state.peek_vtask(id)?.filter(|vtask| vtask.app == app).and_then(|vtask| vtask.head) {
        for (name, value) in state
            .task_if_any(head)?
            .into_iter()
            .flat_map(|head| head.headers)
            .filter(|(name, _)| name.starts_with(VTASK_PREFIX))
        {
            headers.entry(name).or_insert(value);
        }
    }
    Ok(())
}

/// A router remembers its sender's pod, so that the next module of that pod finds the data.
pub(super) fn pod_of(state: &State, source: &Source) -> Option<(String, String)> {
    let slot = state.slot(source.slot?);
    let own =
        || Some((state.module(slot.module).live.spec.routing.pod_id.clone()?, state.host(slot.host).name.clone()));
    source.task.as_ref().and_then(|task| task.extra.pod.clone()).or_else(own)
}

/// One target, or for a broadcast one per host or slot, each with the header that names it.
pub(super) fn targets(
    state: &State,
    plan: &mut TaskPlan,
    source: &Source,
    sink: ModuleId,
    headers: &mut Headers,
) -> Handled<Vec<(Target, Headers)>> {
    let mut broadcast = |name| headers.remove(name).filter(|value| parse_bool(value) != Some(false));
    let (hosts, slots) = (broadcast("host_broadcast"), broadcast("slot_broadcast"));
    let Some(selector) = slots.as_ref().or(hosts.as_ref()) else {
        let target = choose_target(state, source, sink, headers)?;
        if target == Target::Any {
            let named = TARGET_HEADERS.iter().filter_map(|name| Some((name, headers.get(*name)?)));
            let named = named.filter(|(_, value)| !value.is_empty());
            plan.passed_over.extend(named.map(|(name, value)| (sink, format!("{name} `{value:.200}`"))));
        }
        return Ok(vec![(target, std::mem::take(headers))]);
    };
    let takes_all = parse_bool(selector).is_some() || ["", "*", "1", "all"].contains(&selector.as_str());
    let pattern = (!takes_all).then(|| HostPattern::new(selector)).transpose().map_err(Refusal::invalid)?;
    let selected = |host: &HostId| {
        let host = state.host(*host);
        host.membership != Membership::Lost && pattern.as_ref().is_none_or(|pattern| pattern.matches(&host.name))
    };
    let with = |target, name: &str, value: String| {
        (target, headers.clone().into_iter().chain([(name.to_owned(), value)]).collect::<Headers>())
    };
    let module = &state.module(sink).live;
    let targets: Vec<_> = if slots.is_some() && !state.is_elastic(sink) {
        let slots = module.slots.by_index.iter().filter(|(_, slot)| selected(&state.slot(**slot).host));
        slots.map(|(index, slot)| with(Target::Slot(*index), "to_slot", slot.to_string())).collect()
    } else {
        let names = state.hosts_of(sink).into_iter().filter(selected).map(|host| state.host(host).name.clone());
        names.map(|name| with(Target::Host(name.clone()), "to_host", name)).collect()
    };
    if targets.is_empty() {
        return Err(Refusal::invalid(format!(
            "the broadcast `{selector}` reaches no slot of module {}",
            module.spec.name
        ))
        .into());
    }
    Ok(targets)
}

/// The kind of target that the module's mode asks for comes first. Another kind is honoured where it can be.
pub(crate) fn choose_target(state: &State, source: &Source, sink: ModuleId, headers: &Headers) -> Handled<Target> {
    let of_its_mode = match state.module(sink).live.spec.routing.mode {
        DistMode::Default => None,
        DistMode::HostBound => named_host(state, source, sink, headers)?.map(Target::Host),
        DistMode::SlotBound => target_slot(state, source, sink, headers)?.map(Target::Slot),
    };
    match of_its_mode {
        Some(target) => Ok(target),
        None => match possible_target(state, source, sink, headers)? {
            Some(target) => Ok(target),
            None => Ok(implied_host(state, source, sink, headers)?.map_or(Target::Any, Target::Host)),
        },
    }
}

/// Scripts pass their own headers on, so a target may be meant for another module. That is no error.
fn possible_target(state: &State, source: &Source, sink: ModuleId, headers: &Headers) -> Stored<Option<Target>> {
    if !TARGET_HEADERS.iter().any(|name| headers.contains_key(*name)) {
        return Ok(None);
    }
    let host = match named_host(state, source, sink, headers) {
        Err(Fault::Store(error)) => return Err(error),
        host => host.ok().flatten().filter(|name| state.may_have_slot_on(sink, name)),
    };
    let is_declared =
        |index: &u32| !state.is_elastic(sink) && state.module(sink).live.slots.by_index.contains_key(index);
    let slot = || named_slot(state, sink, headers).ok().flatten().filter(is_declared);
    Ok(host.map(Target::Host).or_else(|| slot().map(Target::Slot)))
}

/// One event for each target and module, however many tasks name it.
pub(super) fn note_passed_over(state: &mut State, id: ModuleId, target: String) -> Stored<()> {
    let module = state.module(id);
    let (app, name, told) = (module.app, &module.live.spec.name, &module.live.passed_over);
    if told.len() >= TARGETS_TOLD || told.contains(&target) {
        return Ok(());
    }
    let text = format!("the header {target} is passed over, since module {name} can have no slot there");
    state.remember_passed_over(id, target);
    state.log(Some(app), "routing", "warn", text)
}

/// The host of the vtask that the headers name. A head starts its own.
fn host_of_vtask(state: &State, sink: ModuleId, headers: &Headers) -> Stored<Option<String>> {
    let is_head = state.role(sink) == Some(VtaskRole::Head);
    let vtask = headers.get(VTASK_ID).and_then(|id| id.parse().ok()).filter(|_| !is_head);
    Ok(vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten().and_then(|vtask| vtask.host))
}

fn named_host(state: &State, source: &Source, sink: ModuleId, headers: &Headers) -> Handled<Option<String>> {
    let spec = &state.module(sink).live.spec;
    if let Some(name) = headers.get("to_host").filter(|name| !name.is_empty()) {
        check_size("to_host header", name, limits::NAME_BYTES)?;
        return Ok(Some(state.short_name(&spec.cluster, name)));
    }
    let Some(address) = headers.get("to_ip").filter(|address| !address.is_empty()) else { return Ok(None) };
    Ok(Some(host_at(state, source, sink, address, host_of_vtask(state, sink, headers)?)?))
}

/// Where a task of a HOST-BOUND module runs if it names no host: with its pod, else with its vtask.
fn implied_host(state: &State, source: &Source, sink: ModuleId, headers: &Headers) -> Stored<Option<String>> {
    let spec = &state.module(sink).live.spec;
    if spec.routing.mode != DistMode::HostBound {
        return Ok(None);
    }
    let vtask_host = host_of_vtask(state, sink, headers)?;
    let pod_host = pod_of(state, source).filter(|(pod, _)| spec.routing.pod_id.as_ref() == Some(pod));
    let serves = |name: &String| state.host_named(&spec.cluster, name).is_some_and(|host| state.runs_on(sink, host));
    Ok(pod_host.map(|(_, host)| host).or(vtask_host.filter(serves)))
}

/// Among hosts that share the address: the vtask's own, else where the data came from, else one with a slot.
fn host_at(
    state: &State,
    source: &Source,
    sink: ModuleId,
    address: &str,
    vtask_host: Option<String>,
) -> Result<String, Refusal> {
    let cluster = &state.module(sink).live.spec.cluster;
    let sender = source.slot.map(|slot| state.slot(slot)).map(|slot| match &source.task {
        Some(task) if state.module(slot.module).live.is_router => task.header("from_host"),
        _ => Some(state.host(slot.host).name.as_str()),
    });
    let has_address = |host: &HostId| state.host(*host).address.as_deref() == Some(address);
    let named = [vtask_host.as_deref(), sender.flatten()].into_iter().flatten();
    let mut preferred = named.filter_map(|name| state.host_named(cluster, name));
    let found = preferred
        .find(|host| has_address(host) && state.runs_on(sink, *host))
        .or_else(|| state.hosts_of(sink).into_iter().find(has_address))
        .or_else(|| state.hosts().keys().copied().find(|host| has_address(host) && state.is_in(cluster, *host)))
        .or_else(|| (address == "127.0.0.1").then(|| state.head_of(cluster)));
    let host = found
        .ok_or_else(|| Refusal::invalid(format!("to_ip {address} is the address of no host in cluster {cluster}")))?;
    Ok(state.host(host).name.clone())
}

fn target_slot(state: &State, source: &Source, sink: ModuleId, headers: &Headers) -> Result<Option<u32>, Refusal> {
    let from = source.slot.filter(|_| state.module(sink).live.is_router).map(|slot| state.slot(slot).module);
    let router_index = from.and_then(|from| state.module(from).live.spec.routing.router_index);
    Ok(named_slot(state, sink, headers)?.or(router_index))
}

fn named_slot(state: &State, sink: ModuleId, headers: &Headers) -> Result<Option<u32>, Refusal> {
    let module = &state.module(sink).live;
    if let Some(text) = headers.get("to_slot").filter(|text| !text.is_empty()) {
        let slot = text.parse().ok().and_then(|id| state.slots().get(&id)).filter(|slot| slot.module == sink);
        let refusal =
            || Refusal::invalid(format!("to_slot `{text}` is not the id of a slot of module {}", module.spec.name));
        return slot.map(|slot| Some(slot.index)).ok_or_else(refusal);
    }
    if let Some(text) = headers.get("to_slot_index").filter(|text| !text.is_empty()) {
        return text
            .parse()
            .map(Some)
            .map_err(|_| Refusal::invalid(format!("to_slot_index `{text}` is not a slot's number")));
    }
    Ok(None)
}

/// Bytes that compare as the tasks are ordered: by `sort_tag`, then by the groups captured from the body, and
/// with neither by the path ahead of them in their graph.
pub(super) fn sort_key(
    state: &State,
    module: ModuleId,
    body: &Text,
    headers: &Headers,
    line: Option<&LineState>,
) -> Vec<u8> {
    let mut key = match headers.get("sort_tag") {
        Some(tag) => [&[0], tag.as_bytes(), &[0]].concat(),
        None => UNSORTED.to_vec(),
    };
    let module = &state.module(module).live;
    if let Some(regex) = &module.patterns.group {
        let captures = regex.captures(&body.0);
        // A body that does not match goes after those that do.
        key.push(u8::from(captures.is_none()));
        let indexes = &module.spec.routing.group_index;
        for index in if indexes.is_empty() { &[1][..] } else { indexes } {
            key.extend(
                captures.as_ref().and_then(|groups| groups.get(*index)).map_or(&[][..], |group| group.as_bytes()),
            );
            key.push(0);
        }
    }
    if let Some(line) = line.filter(|_| key == UNSORTED) {
        return [&[BY_PATH_AHEAD][..], &(!line.ahead_ms).to_be_bytes()].concat();
    }
    key.truncate(limits::SORT_KEY_BYTES);
    key
}

/// The vtask that is part of a task's identity. A head or a binder starts its own, so it has none.
pub(crate) fn identity_vtask<'a>(state: &State, task: &'a Task) -> Option<&'a str> {
    task.header(VTASK_ID).filter(|_| state.role(task.module) != Some(VtaskRole::Head) && !task.extra.has_bound)
}

fn is_apps_vtask_header(name: &str) -> bool {
    name.starts_with(VTASK_PREFIX) && name != VTASK_ID && name != VTASK_PERMIT
}

/// Removes the engine's own headers. Any other `_vtask_*` header is the app's.
pub(crate) fn strip_vtask_headers(headers: &mut Headers) {
    headers.remove(VTASK_ID);
    headers.remove(VTASK_PERMIT);
}
