//! Answers to queries, from the engine's memory. Nothing here changes the state.

mod explain;
mod follow;
mod problems;
mod watch;

pub(crate) use follow::Followers;
pub(crate) use watch::Watchers;

use crate::control::Caller;
use crate::place::Holding;
use crate::state::entities::Phase;
use crate::{Engine, Handled, Stored};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeSet;

impl Engine {
    pub(crate) fn query(&self, caller: Caller, query: Query) -> Handled<Reply> {
        let own_app = caller.slot().map(|slot| self.app_of_slot(slot));
        let apps = |app: Option<AppId>| match app.or(own_app) {
            Some(app) => self.find_app(app).map(|_| vec![app]),
            None => Ok(self.apps.ids()),
        };
        let modules =
            |app| apps(app).map(|apps| apps.into_iter().flat_map(|app| self.apps[&app].modules.iter().copied()));
        Ok(match query {
            Query::Ping => Reply::Done,
            Query::Status => Reply::Status(self.status_view()),
            Query::FindApp { module } => Reply::AppId(self.app_by_default(module, own_app)?),
            Query::Apps(app) => {
                let mut views = if app.or(own_app).is_none() { self.shelved_views()? } else { Vec::new() };
                for app in apps(app)? {
                    views.push(self.app_view(app)?);
                }
                views.sort_unstable_by_key(|view| view.id);
                Reply::Apps(views)
            }
            Query::ModuleNames(app) => Reply::Names(self.find_app(app).map(|_| self.module_names(app))?),
            Query::Modules(app) => Reply::Modules(modules(app)?.map(|module| self.module_view(module)).collect()),
            Query::Slots(app) => Reply::Slots(
                modules(app)?.flat_map(|module| self.slots_of(module)).map(|slot| self.slot_view(slot)).collect(),
            ),
            Query::Hosts | Query::MeasuredHosts => {
                Reply::Hosts(self.hosts.keys().map(|host| self.host_view(*host)).collect())
            }
            Query::Clusters => Reply::Clusters(self.cluster_views()),
            Query::Quotas => Reply::Quotas(self.quota_views()),
            Query::Invocation(app) => Reply::Invocation(self.find_app(app)?.live.spec.invocation.clone().into()),
            Query::Tokens => Reply::Tokens(self.token_views()),
            Query::Explain { task: Some(task), .. } => Reply::Explanation(self.explain_task(task)?),
            Query::Explain { app, module, task: None } => {
                Reply::Explanation(self.explain(apps(app)?, module.as_deref())?)
            }
            Query::Watch { app, .. } => Reply::Progress(self.progress(app)?),
            Query::LiveOutput { .. } => return Err(RefusalKind::Denied.because("a task may not follow tasks").into()),
            Query::OwnVtask => Reply::VtaskId(self.own_vtask(caller)?),
            Query::Shared(query) => self.query_shared(query)?,
        })
    }

    /// Whether a background server has a reason to stay.
    pub fn has_work(&self) -> bool {
        let is_busy = |id: &AppId| {
            self.apps[id].live.leased_tasks > 0
                || self.has_outgoing(*id)
                || self.apps[id].status == AppStatus::Running && self.apps[id].live.open_tasks > 0
        };
        self.has_chores() || self.has_service() || self.apps.keys().any(is_busy)
    }

    fn app_by_default(&self, module: Option<ModuleId>, own: Option<AppId>) -> Result<AppId, Refusal> {
        let (app, otherwise) = match module {
            Some(id) => (self.modules.get(&id).map(|module| module.app), format!("there is no module {id}")),
            None => (own.or(self.apps.keys().next_back().copied()), "there is no app yet".into()),
        };
        app.ok_or_else(|| RefusalKind::NotFound.because(otherwise))
    }

    fn module_names(&self, app: AppId) -> Vec<String> {
        self.apps[&app].live.spec.modules.iter().map(|module| module.name.clone()).collect()
    }

    fn slots_on<'a>(&self, slots: impl IntoIterator<Item = &'a SlotId>) -> u64 {
        slots.into_iter().filter(|slot| self.slots[slot].phase == Phase::On).count() as u64
    }

    fn status_view(&self) -> StatusView {
        let shelf = &self.meta[&()].shelf;
        StatusView {
            server: self.config.server.clone(),
            hosts_up: self.directory.agents.len() as u64,
            hosts: self.hosts.len() as u64,
            slots_on: self.slots_on(self.directory.runners.values()),
            apps: self.apps.len() as u64 + shelf.apps,
            tasks: self.modules.values().map(|module| module.shown_counts()).chain([shelf.tasks]).sum(),
        }
    }

    pub(crate) fn app_view(&self, id: AppId) -> Stored<AppView> {
        let app = &self.apps[&id];
        let spec = &app.live.spec;
        Ok(AppView {
            id,
            name: spec.name.clone(),
            status: app.status,
            result: app.result.clone(),
            label: spec.label.clone(),
            version: spec.version.clone(),
            cluster: spec.cluster.clone(),
            project: spec.project.clone(),
            source: spec.source.clone(),
            commit: spec.commit.clone(),
            literal_lines: spec.every_line_is_a_task,
            created: ShownTime(app.created),
            tasks: app.modules.iter().map(|module| self.modules[module].shown_counts()).sum(),
            modules: self.module_names(id),
            remotes: self.link_views(id),
            problems: self.problems(id)?,
            requests: app.modules.iter().filter_map(|module| self.advice(*module)).collect(),
        })
    }

    fn module_view(&self, id: ModuleId) -> ModuleView {
        let module = &self.modules[&id];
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
            sink: self.apps[&module.app].live.spec.default_sink(spec).map(Into::into),
            declared_sinks: [&spec.routing.sink_modules[..], &spec.routing.sink_vmodules].concat(),
            router: module.live.is_router,
            host_bound: spec.routing.mode == DistMode::HostBound,
            paused: module.paused,
            visible: !spec.hidden,
            slots_on: self.slots_on(&module.live.slots.running),
            tasks: module.shown_counts(),
            settings: spec.settings.clone(),
            needs: spec.needs.clone(),
        }
    }

    fn slot_view(&self, id: SlotId) -> SlotView {
        let slot = &self.slots[&id];
        let module = &self.modules[&slot.module];
        let is_over = self.apps[&module.app].status.has_ended() || self.hosts[&slot.host].status == HostStatus::Lost;
        let status = match slot.phase {
            _ if slot.error.is_some() => SlotStatus::Error,
            Phase::Starting => SlotStatus::Starting,
            Phase::On | Phase::Stopping => SlotStatus::On,
            Phase::Down if is_over => SlotStatus::Off,
            Phase::Down => SlotStatus::Ready,
        };
        let held = self.verdict(self.seat(id)).or(slot.live.gate.clone()).or_else(|| self.why_down(id));
        let Grant { resources, devices, .. } = self.grant(id);
        let lease = slot.live.queue.front().and_then(|attempt| self.flight.task(*attempt)?.extra.lease.as_ref());
        SlotView {
            id,
            app_id: module.app,
            module: module.live.spec.name.clone(),
            host: self.hosts[&slot.host].name.clone(),
            seq: slot.seq,
            index: slot.index,
            status,
            reason: slot.error.clone().or(held.map(|wait| wait.to_string())),
            elastic: slot.elastic,
            group_prefix: slot.group_prefix.clone(),
            task: slot.live.queue.front().and_then(|attempt| self.flight.attempts[attempt].task),
            resources,
            devices,
            dispatched: lease.map(|lease| ShownTime(lease.dispatched)),
            warm: slot.live.holding == Holding::Warm,
            module_id: slot.module,
            host_id: slot.host,
            hook_output: slot.hook_output.clone(),
        }
    }

    fn host_view(&self, id: HostId) -> HostView {
        let (host, load) = (&self.hosts[&id], self.books.cell.load(id).unwrap_or_default());
        HostView {
            id,
            name: host.name.clone(),
            cluster: host.cluster.clone(),
            status: self.host_status(id),
            drained: host.drained,
            head: self.head_of(&host.cluster) == id,
            address: host.address.clone(),
            agent_pid: host.agent_pid,
            seconds_left: self.seconds_left(id).filter(|_| self.host_status(id) == HostStatus::Up),
            slots_on: self.slots_on(&host.live.slots),
            tasks_running: host.live.slots.iter().filter(|slot| !self.slots[slot].live.queue.is_empty()).count() as u64,
            resources: host.live.capacity.clone(),
            claimed: load.claimed,
            reserved: load.reserved,
            used: self.used_on(id),
            devices: host.devices.clone(),
            enforcement: host.enforcement,
            labels: self.labels_of(id),
            parameters: host.parameters.clone(),
        }
    }

    fn cluster_views(&self) -> Vec<ClusterView> {
        let names: BTreeSet<_> = self.hosts.values().map(|host| &host.cluster).chain(self.clusters.keys()).collect();
        let view = |name: &String| ClusterView {
            name: name.clone(),
            label: self.cluster_spec(name).and_then(|spec| spec.label.clone()),
            head: self.hosts[&self.head_of(name)].name.clone(),
            data_root: self.data_root(name),
            hosts: self
                .hosts
                .iter()
                .filter(|(id, _)| self.is_in(name, **id))
                .map(|(_, host)| host.name.clone())
                .collect(),
            parameters: self.cluster_spec(name).map(|spec| spec.parameters.clone()).unwrap_or_default(),
            declared_hosts: self
                .cluster_spec(name)
                .map_or(0, |spec| spec.hosts.iter().filter(|host| host.name != HEAD_HOST).count() as u64),
            agents: self.kept_agent_views(name),
            backend: self.cluster_spec(name).and_then(|spec| spec.backend.clone()),
            jobs: self.job_views(name),
            problem: self.pool_problem(name),
        };
        names.into_iter().map(view).collect()
    }

    fn token_views(&self) -> Vec<TokenView> {
        let tokens = self.tokens.iter();
        tokens
            .map(|(id, token)| TokenView {
                id: *id,
                role: token.role,
                created: ShownTime(token.created),
                revoked: token.revoked,
            })
            .collect()
    }
}
