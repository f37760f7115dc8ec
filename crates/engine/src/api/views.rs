//! Answers to queries, from the engine's memory. Nothing here changes the state.

use super::calls::Caller;
use super::{calls, explain, outcome, problems, provision_views, room_reasons, watch};
use crate::feasibility;
use crate::feasibility::amount;
use crate::ops::apps::archive;
use crate::ops::graph::paths_ahead;
use crate::ops::shared::values;
use crate::policy::services;
use crate::state::{Handled, Holding, Membership, Phase, State, Stored, Target, requested};
use scalebox_model::*;
use scalebox_protocol::{
    AppView, ClusterView, HostView, ModuleView, Query, QuotaView, Refusal, RefusalKind, Reply, RequestAdvice, SlotView,
    SourceView, StatusView, TokenView, UsualSecondsOf,
};
use std::collections::BTreeSet;

const APPS_PER_PAGE: usize = 1_000;
/// A page ends early once so many pairs of a module and a host have been looked at for its apps' outcomes.
const PAIRS_PER_PAGE: usize = 20_000;
/// A suggested request is this much of the peak, rounded up to these steps.
const HEADROOM: f64 = 1.2;
const CPU_STEP: Amount = Amount(1_000);
const MEMORY_STEP: Amount = Amount(100);

pub(super) fn query(state: &State, caller: Caller, query: Query) -> Handled<Reply> {
    let own_app = caller.slot().map(|slot| state.app_of_slot(slot));
    let apps = |app: Option<AppId>| match app.or(own_app) {
        Some(app) => state.find_app(app).map(|_| vec![app]),
        None => Ok(state.apps().ids()),
    };
    let modules = |app| apps(app).map(|apps| apps.into_iter().flat_map(|app| state.app(app).modules.iter().copied()));
    Ok(match query {
        Query::Ping => Reply::Done,
        Query::OutputClaims(tasks) => Reply::OutputClaims(crate::ops::tasks::outputs::foretell_claims(state, &tasks)?),
        Query::Status => Reply::Status(status_view(state)),
        Query::FindApp { module } => Reply::AppId(app_by_default(state, module, own_app)?),
        Query::Apps(app) => Reply::Apps(match app.or(own_app) {
            Some(app) => vec![state.find_app(app).map(|_| app_view(state, app))??],
            None => apps_after(state, AppId(0), APPS_PER_PAGE)?,
        }),
        Query::AppsAfter { after, limit } => Reply::Apps(match own_app {
            Some(app) if app > after => vec![app_view(state, app)?],
            Some(_) => Vec::new(),
            None => apps_after(state, after, APPS_PER_PAGE.min(limit as usize))?,
        }),
        Query::ModuleNames(app) => Reply::Names(state.find_app(app).map(|_| module_names(state, app))?),
        Query::Modules(app) => Reply::Modules(modules(app)?.map(|module| module_view(state, module)).collect()),
        Query::Slots(app) => Reply::Slots(
            modules(app)?.flat_map(|module| state.slots_of(module)).map(|slot| slot_view(state, slot)).collect(),
        ),
        Query::Hosts | Query::MeasuredHosts => {
            Reply::Hosts(state.hosts().keys().map(|host| host_view(state, *host)).collect())
        }
        Query::Clusters => Reply::Clusters(cluster_views(state)),
        Query::Quotas => Reply::Quotas(quota_views(state)),
        Query::Invocation(app) => Reply::Invocation(state.find_app(app)?.live.spec.invocation.clone().into()),
        Query::Tokens => Reply::Tokens(token_views(state)),
        Query::Explain { task: Some(task), .. } => Reply::Explanation(explain::explain_task(state, task)?),
        Query::Explain { app, module, task: None } => {
            Reply::Explanation(explain::explain(state, apps(app)?, module.as_deref())?)
        }
        Query::Watch { app, .. } => Reply::Progress(watch::progress(state, app)?),
        Query::LiveOutput { .. } => return Err(RefusalKind::Denied.because("a task may not follow tasks").into()),
        Query::UsualSeconds(of) => Reply::UsualSeconds(match &of {
            UsualSecondsOf::App(app) => paths_ahead::usual_seconds(state, &state.find_app(*app)?.live.spec)?,
            UsualSecondsOf::Spec(spec) => paths_ahead::usual_seconds(state, spec)?,
        }),
        Query::OwnVtask => Reply::VtaskId(calls::own_vtask(state, caller)?),
        Query::Shared(query) => values::query_shared(state, query)?,
    })
}

fn apps_after(state: &State, after: AppId, limit: usize) -> Stored<Vec<AppView>> {
    let (mut page, mut pairs) = (Vec::new(), 0);
    for id in (after.0..state.meta().last_ids.app).map(|before| AppId(before + 1)) {
        if let Some(app) = state.apps().get(&id) {
            pairs += if outcome::may_be_stalled(state, id) { app.modules.len() * state.hosts().len() } else { 0 };
            page.push(app_view(state, id)?);
        } else {
            page.extend(archive::archived_view(state, id)?);
        }
        if page.len() >= limit || pairs >= PAIRS_PER_PAGE {
            break;
        }
    }
    Ok(page)
}

/// Whether a background server has a reason to stay.
pub(crate) fn has_work(state: &State) -> bool {
    let is_busy = |id: &AppId| {
        state.app(*id).live.leased_tasks > 0
            || state.has_outgoing(*id)
            || state.app(*id).status == AppStatus::Running && state.app(*id).live.open_tasks > 0
    };
    let has_upkeep = state.has_bulk_jobs() || state.running_end_commands() > 0;
    has_upkeep || services::has_service(state) || state.apps().keys().rev().any(is_busy)
}

fn app_by_default(state: &State, module: Option<ModuleId>, own: Option<AppId>) -> Result<AppId, Refusal> {
    let (app, otherwise) = match module {
        Some(id) => (state.modules().get(&id).map(|module| module.app), format!("there is no module {id}")),
        None => (own.or_else(|| state.newest_app()), "there is no app yet".into()),
    };
    app.ok_or_else(|| RefusalKind::NotFound.because(otherwise))
}

fn module_names(state: &State, app: AppId) -> Vec<String> {
    state.app(app).live.spec.modules.iter().map(|module| module.name.clone()).collect()
}

pub(super) fn slots_on<'a>(state: &State, slots: impl IntoIterator<Item = &'a SlotId>) -> u64 {
    slots.into_iter().filter(|slot| state.slot(**slot).phase == Phase::On).count() as u64
}

fn status_view(state: &State) -> StatusView {
    let archive = &state.meta().archive;
    StatusView {
        server: state.config().server.clone(),
        hosts_up: state.agents().len() as u64,
        hosts: state.hosts().len() as u64,
        slots_on: slots_on(state, state.runners().values()),
        apps: state.apps().len() as u64 + archive.apps,
        tasks: state.modules().values().map(|module| module.shown_counts()).chain([archive.tasks]).sum(),
    }
}

pub(crate) fn app_view(state: &State, id: AppId) -> Stored<AppView> {
    let app = state.app(id);
    let spec = &app.live.spec;
    Ok(AppView {
        id,
        name: spec.name.clone(),
        status: app.status,
        outcome: outcome::outcome(state, id)?,
        result: app.result.clone(),
        label: spec.label.clone(),
        version: spec.version.clone(),
        cluster: spec.cluster.clone(),
        project: spec.project.clone(),
        source: spec.source.clone(),
        commit: spec.commit.clone(),
        literal_lines: spec.every_line_is_a_task,
        created: ShownTime(app.created),
        last_active: ShownTime(state.last_active(id)),
        expired_tasks: state.expired_tasks(id),
        size_bytes: state.stored_bytes(id),
        tasks: app.modules.iter().map(|module| state.module(*module).shown_counts()).sum(),
        modules: module_names(state, id),
        remotes: state.link_views(id),
        problems: problems::problems(state, id)?,
        requests: app.modules.iter().filter_map(|module| advice(state, *module)).collect(),
        allocated_time: provision_views::allocated_time(state, id),
    })
}

fn module_view(state: &State, id: ModuleId) -> ModuleView {
    let module = state.module(id);
    let spec = &module.live.spec;
    ModuleView {
        id,
        app_id: module.app,
        name: spec.name.clone(),
        label: spec.label.clone(),
        cluster: spec.cluster.clone(),
        image: spec.launch.image.clone(),
        code_path: spec.launch.code.as_ref().map(|code| code.path.clone()),
        commit: spec.launch.code.as_ref().and_then(|code| code.commit.clone()),
        sink: state.app(module.app).live.spec.default_sink(spec).map(Into::into),
        sources: sources(&spec.declared),
        declared_sinks: [&spec.routing.sink_modules[..], &spec.routing.sink_vmodules].concat(),
        router: module.live.is_router,
        host_bound: spec.routing.mode == DistMode::HostBound,
        task_dist_mode: spec.routing.mode,
        vtask_role: spec.admission.vtask_role,
        paused: module.paused,
        visible: !spec.hidden,
        slots_on: slots_on(state, &module.live.slots.running),
        tasks: module.shown_counts(),
        expired_tasks: module.history.expired_total(),
        settings: spec.settings.clone(),
        needs: spec.needs.clone(),
    }
}

fn slot_view(state: &State, id: SlotId) -> SlotView {
    let slot = state.slot(id);
    let module = state.module(slot.module);
    let is_over = state.app(module.app).status.has_ended() || state.host(slot.host).membership == Membership::Lost;
    let status = match slot.phase {
        _ if slot.is_off => SlotStatus::Off,
        _ if slot.error.is_some() => SlotStatus::Error,
        Phase::Starting => SlotStatus::Starting,
        Phase::On | Phase::Stopping => SlotStatus::On,
        Phase::Down if is_over => SlotStatus::Off,
        Phase::Down => SlotStatus::Ready,
    };
    let held = feasibility::verdict(state, state.candidate(id))
        .or(slot.live.gate.clone())
        .or_else(|| room_reasons::why_down(state, id));
    let resources = slot.claim.as_ref().map(|claim| claim.resources.clone()).unwrap_or_default();
    let attempt = slot.live.queue.front().copied();
    let task = attempt.and_then(|attempt| state.task_behind(attempt));
    let lease = task.and_then(|task| task.extra.lease.as_ref());
    SlotView {
        id,
        app_id: module.app,
        module: module.live.spec.name.clone(),
        host: state.host(slot.host).name.clone(),
        seq: slot.seq,
        index: slot.index,
        status,
        reason: slot.error.clone().or(held.map(|wait| wait.to_string())),
        elastic: slot.elastic,
        group_prefix: slot.group_prefix.clone(),
        task: task.map(|task| task.id),
        gang_rank: attempt.and_then(|attempt| Some((attempt.0 - state.leader_of(attempt)?.0) as u32)),
        resources,
        devices: state.grant(id).devices,
        dispatched: lease.map(|lease| ShownTime(lease.dispatched)),
        warm: slot.live.holding == Holding::Warm,
        module_id: slot.module,
        host_id: slot.host,
        hook_output: slot.hook_output.clone(),
    }
}

fn tasks_remaining(state: &State, id: HostId) -> u64 {
    let is_here = |module: ModuleId, target: &Target| match target {
        _ if !state.modules().contains_key(&module) => false,
        Target::Host(name) => state.host_named(&state.module(module).live.spec.cluster, name) == Some(id),
        Target::Slot(index) => {
            state.module(module).live.slots.by_index.get(index).is_some_and(|slot| state.slot(*slot).host == id)
        }
        _ => false,
    };
    let lanes = state.lanes().iter().filter(|((module, lane), _)| is_here(*module, &lane.target));
    lanes.map(|(_, count)| **count).sum::<u64>() + state.attempts_on(id).len() as u64
}

fn host_view(state: &State, id: HostId) -> HostView {
    let (host, load) = (state.host(id), state.cell().load(id).unwrap_or_default());
    HostView {
        id,
        name: host.name.clone(),
        cluster: host.cluster.clone(),
        status: state.host_status(id),
        drained: host.drained,
        head: state.head_of(&host.cluster) == id,
        machine: state.machine_name(id).map(Into::into),
        address: host.address.clone(),
        agent_pid: host.agent_pid,
        seconds_left: state.seconds_left(id).filter(|_| state.host_status(id) == HostStatus::Up),
        slots_on: slots_on(state, &host.live.slots),
        tasks_running: host.live.slots.iter().filter(|slot| !state.slot(**slot).live.queue.is_empty()).count() as u64,
        tasks_remaining: host.drained.then(|| tasks_remaining(state, id)),
        resources: host.live.capacity.clone(),
        claimed: load.claimed,
        reserved: load.reserved,
        used: state.glimpse(id).into_iter().chain(state.used_on(id)).collect(),
        devices: host.devices.clone(),
        enforcement: host.enforcement,
        labels: state.labels_of(id),
        parameters: host.parameters.clone(),
    }
}

fn cluster_views(state: &State) -> Vec<ClusterView> {
    let names: BTreeSet<_> = state.hosts().values().map(|host| &host.cluster).chain(state.clusters().keys()).collect();
    let view = |name: &String| ClusterView {
        name: name.clone(),
        label: state.cluster_spec(name).and_then(|spec| spec.label.clone()),
        head: state.host(state.head_of(name)).name.clone(),
        data_root: state.data_root(name),
        hosts: state
            .hosts()
            .iter()
            .filter(|(id, _)| state.is_in(name, **id))
            .map(|(_, host)| host.name.clone())
            .collect(),
        parameters: state.cluster_spec(name).map(|spec| spec.parameters.clone()).unwrap_or_default(),
        declared_hosts: state
            .cluster_spec(name)
            .map_or(0, |spec| spec.hosts.iter().filter(|host| host.name != HEAD_HOST).count() as u64),
        agents: provision_views::kept_agent_views(state, name),
        backend: state.cluster_spec(name).and_then(|spec| spec.backend.clone()),
        jobs: provision_views::job_views(state, name),
        excluded_nodes: provision_views::excluded_node_views(state, name),
        problem: provision_views::pool_problem(state, name),
    };
    names.into_iter().map(view).collect()
}

fn token_views(state: &State) -> Vec<TokenView> {
    let tokens = state.tokens().iter();
    tokens
        .map(|(id, token)| TokenView {
            id: *id,
            role: token.role,
            created: ShownTime(token.created),
            revoked: token.revoked,
        })
        .collect()
}

fn quota_views(state: &State) -> Vec<QuotaView> {
    let view = |(project, limits): (&String, &Resources)| {
        let used = |name: &String| state.projects().get(project).map_or(0, |account| amount(&account.used, name));
        let used = limits.keys().map(|name| (name.clone(), Amount(used(name)))).collect();
        QuotaView { project: project.clone(), limits: limits.clone(), used }
    };
    state.quotas().iter().map(|(project, limits)| view((project, limits))).collect()
}

fn advice(state: &State, id: ModuleId) -> Option<RequestAdvice> {
    let module = state.module(id);
    let peak = module.peak;
    let round_up = |amount: f64, step: Amount| Amount((amount as u64).div_ceil(step.0).max(1) * step.0);
    let learned_mem_gb = state.learned_claim(id, &TaskRequest::default());
    (peak != Usage::default() || learned_mem_gb.is_some()).then(|| RequestAdvice {
        learned_mem_gb,
        module: module.live.spec.name.clone(),
        request: requested(&module.live.spec, &TaskRequest::default()),
        peak,
        // Short of CPU a task is only slower, so that gets no headroom.
        suggested: Usage {
            cpu: round_up(peak.cpu.0 as f64, CPU_STEP),
            mem_gb: round_up(peak.mem_gb.0 as f64 * HEADROOM, MEMORY_STEP),
        },
    })
}

fn sources(declared: &Declared) -> Vec<SourceView> {
    let gathered = declared.gather.iter().map(|Gather { from, by, per }| match per {
        Some(ancestor) => (from, format!("gather per {ancestor}")),
        None if by.is_empty() => (from, "gather".into()),
        None => (from, format!("gather by {}", by.join(", "))),
    });
    let sources = declared.from.iter().map(|name| (name, "from".into())).chain(gathered);
    let sources = sources.chain(declared.after.iter().map(|name| (name, "after".into())));
    sources.map(|(module, relation)| SourceView { module: module.clone(), relation }).collect()
}
