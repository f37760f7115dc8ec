//! How many nodes the waiting work could use, and which of the present ones it still needs.

use super::jobs::Job;
use crate::schedule::Seat;
use crate::state::entities::Slot;
use crate::{Engine, Lane, Micros, SECOND, Spot, Stored, TaskState};
use scalebox_model::*;
use std::collections::{BTreeMap, BTreeSet};

/// A backlog that the present slots will have done in this time gets no node.
const SHORT_BACKLOG: Micros = 5 * SECOND;
/// A shortage must last this long, since slots make room for each other all the time.
const SHORTAGE_TIME: Micros = SECOND / 2;
/// The most jobs that wait in the queue until one has shown that its agent can join.
const UNPROVEN_JOBS: usize = 4;

impl Engine {
    /// Jobs join as `n1`, `n2` and so on. A name serves again, so a later job takes over an earlier one's bound tasks.
    pub(super) fn job_names(&self, cluster: &String) -> impl Iterator<Item = String> {
        let pool = &self.pools[cluster];
        let is_ours = move |name: &String| pool.names.contains(name) || self.host_named(cluster, name).is_none();
        (1u64..).map(|number| format!("n{number}")).filter(is_ours).take(pool.spec.max_nodes as usize)
    }

    pub(super) fn free_names(&self, cluster: &String) -> Vec<String> {
        let pool = &self.pools[cluster];
        let room = (pool.spec.max_nodes as usize).saturating_sub(pool.jobs.len());
        self.job_names(cluster).filter(|name| !pool.jobs.contains_key(name)).take(room).collect()
    }

    /// The modules that a node could serve, and how many more slots each could use. The largest backlog is first.
    pub(super) fn waiting_for_nodes(&self, cluster: &String) -> Stored<Vec<(ModuleId, u64)>> {
        let mut waiting = Vec::new();
        for (id, _) in self.modules.iter().filter(|(_, module)| module.live.spec.cluster == *cluster) {
            let slots = self.slots_lacking(*id)?;
            waiting.extend((slots > 0 && self.node_gate(*id).is_ok()).then_some((*id, slots)));
        }
        waiting.sort_by_key(|(_, slots)| std::cmp::Reverse(*slots));
        Ok(waiting)
    }

    /// Work that only the lack of a host holds back.
    fn slots_lacking(&self, id: ModuleId) -> Stored<u64> {
        let module = &self.modules[&id];
        let (spec, slots) = (&module.live.spec, &module.live.slots);
        if self.module_gate(id).is_err() || self.quota_gate(id, 1).is_err() || self.has_all_slots(id) {
            return Ok(0);
        }
        if self.is_service(id) {
            return Ok(self.replicas_lacking(id) as u64);
        }
        let queues = self.apps[&module.app].modules.iter().filter(|it| self.head_behind_wait_queue(**it) == Some(id));
        let mut fresh: u64 = queues.map(|queue| self.modules[queue].count(TaskState::Ready)).sum();
        let mut admitted = 0;
        for (lane, count) in self.ready_lanes(id) {
            if !lane.spot.is_bound() || self.awaited_name(id, &lane.spot).is_some() {
                *(if lane.admitted { &mut admitted } else { &mut fresh }) += count;
            }
        }
        if fresh + admitted == 0 || self.would_fare_no_better(id) {
            return Ok(0);
        }
        if spec.routing.mode == DistMode::Default
            && let Some(name) = self.permit_name(Seat { module: id, host: HostId::default(), slot: None })
        {
            fresh = fresh.min(self.permits(id, &name)?.max(0) as u64);
        }
        let busy = self.busy_slots(id);
        let is_short = |mean: Micros| mean.saturating_mul(fresh + admitted) < busy * SHORT_BACKLOG;
        let lacking = (fresh + admitted).saturating_sub(slots.starting.len() as u64);
        Ok(if module.live.mean_run.is_some_and(is_short) { 0 } else { lacking })
    }

    fn is_busy(&self, id: SlotId) -> bool {
        let slot = &self.slots[&id];
        slot.live.has_attempts() || slot.runner.is_some() && self.is_service(slot.module)
    }

    fn busy_slots(&self, module: ModuleId) -> u64 {
        self.modules[&module].live.slots.running.iter().filter(|slot| self.is_busy(**slot)).count() as u64
    }

    /// Its own hooks hold it back, and would do so on a new node too.
    fn would_fare_no_better(&self, id: ModuleId) -> bool {
        let slots = || self.modules[&id].live.slots.by_index.values().map(|slot| &self.slots[slot]);
        slots().any(|slot| matches!(slot.live.gate, Some(Wait::Check { .. })))
            || slots().any(|slot| slot.error.is_some() && self.host_status(slot.host) == HostStatus::Up)
                && self.busy_slots(id) == 0
    }

    /// The job name that tasks in this spot are bound to, if no agent is at work under it.
    fn awaited_name(&self, module: ModuleId, spot: &Spot) -> Option<String> {
        let live = &self.modules[&module].live;
        let name = match spot {
            Spot::Host(name) => name,
            Spot::Slot(index) => &self.hosts[&self.slots[live.slots.by_index.get(index)?].host].name,
            _ => return None,
        };
        let is_at_work = self.host_named(&live.spec.cluster, name).is_some_and(|host| self.takes_work(module, host));
        let cluster = &live.spec.cluster;
        let is_ours = || self.pools[cluster].jobs.contains_key(name) || self.job_names(cluster).any(|it| it == *name);
        (!is_at_work && is_ours()).then(|| name.clone())
    }

    fn takes_work(&self, module: ModuleId, host: HostId) -> bool {
        self.host_status(host) != HostStatus::Lost
            && !self.hosts[&host].drained
            && self.may_host(module, host)
            && self.time_gate(Seat { module, host, slot: None }, &Lane::default()).is_ok()
    }

    /// Whether the job's node, now or once it has joined, can take some of the work that waits.
    pub(super) fn serves_any(&self, cluster: &str, job: &Job, waiting: &[(ModuleId, u64)]) -> bool {
        let host = self.host_of_job(cluster, job);
        let serves = |module: ModuleId| {
            self.has_work_for(module, &job.host) && host.is_none_or(|host| self.takes_work(module, host))
        };
        !job.is_leaving && waiting.iter().any(|(module, _)| serves(*module))
    }

    fn has_work_for(&self, module: ModuleId, name: &str) -> bool {
        let may_come = |spot: &Spot| match spot {
            Spot::Host(other) if other != name => false,
            _ => !spot.is_bound() || self.awaited_name(module, spot).as_deref() == Some(name),
        };
        self.slots_under(module, name) > 0
            && (!self.has_ready(module) || self.ready_lanes(module).any(|(lane, _)| may_come(&lane.spot)))
    }

    /// Whether tasks run on the host, or it may hold data for tasks that are still to run.
    pub(super) fn is_in_use(&self, host: HostId) -> Stored<bool> {
        let slots = &self.hosts[&host].live.slots;
        // `check.sh` can only ever say yes where it has a slot.
        let is_checking = |slot: &Slot, gate: &Option<Wait>| {
            matches!(gate, Some(Wait::Check { .. }))
                && self.has_ready(slot.module)
                && self.module_gate(slot.module).is_ok()
        };
        if slots.iter().any(|id| self.is_busy(*id) || is_checking(&self.slots[id], &self.slots[id].live.gate)) {
            return Ok(true);
        }
        let apps: BTreeSet<_> = slots.iter().map(|slot| self.app_of_slot(*slot)).collect();
        for id in apps.into_iter().filter(|app| self.apps[app].status == AppStatus::Running) {
            let app = &self.apps[&id];
            let is_node_local = app.live.spec.modules.iter().any(|module| module.routing.mode != DistMode::Default);
            if is_node_local
                && app.live.open_tasks > 0
                && !self.hosts[&host].drained
                && self.expects_bound_work(id, host)
            {
                return Ok(true);
            }
            if self.module_with_role(id, VtaskRole::Head).is_none() {
                continue;
            }
            let vtasks = self.store.vtasks_in_status(id, VtaskStatus::Running, usize::MAX)?;
            if vtasks.iter().any(|vtask| vtask.hosts.contains_key(&host)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What runs or waits for a retry may still send tasks here, and some may be here already.
    fn expects_bound_work(&self, app: AppId, host: HostId) -> bool {
        let has_task_here = |module: ModuleId| {
            let lanes = self.lanes_for(Seat { module, host, slot: None });
            self.takes_work(module, host) && lanes.iter().any(|(lane, _)| lane.spot.is_bound())
        };
        let is_coming = |id: &ModuleId| self.modules[id].count(TaskState::Delayed) > 0 || has_task_here(*id);
        self.apps[&app].live.leased_tasks > 0 || self.apps[&app].modules.iter().any(is_coming)
    }

    /// How many nodes the waiting work and what these jobs run would fill. Counting both is what keeps a chain of
    /// steps on one node.
    fn nodes_filled(&self, cluster: &str, serving: &[&Job], waiting: &[(ModuleId, u64)]) -> f64 {
        let mut shares = BTreeMap::new();
        let mut share = |id: ModuleId| *shares.entry(id).or_insert_with(|| 1.0 / self.slots_per_node(id) as f64);
        let mut load: f64 = waiting.iter().map(|(id, slots)| *slots as f64 * share(*id)).sum();
        for host in serving.iter().filter_map(|job| self.host_of_job(cluster, job)) {
            let busy = self.hosts[&host].live.slots.iter().filter(|slot| self.is_busy(**slot));
            let modules = busy.map(|slot| self.slots[slot].module);
            let modules = modules.filter(|module| self.modules[module].live.spec.cluster == cluster);
            load += modules.map(&mut share).sum::<f64>().min(1.0);
        }
        load
    }

    /// The module that needs one more node most, and a name for that node.
    fn next_node(&self, cluster: &String, waiting: &[(ModuleId, u64)]) -> Option<(ModuleId, String)> {
        let names = Some(self.free_names(cluster)).filter(|names| !names.is_empty() && !waiting.is_empty())?;
        let jobs = self.pools[cluster].jobs.values();
        let serving: Vec<_> = jobs.filter(|job| self.serves_any(cluster, job, waiting)).collect();
        // Sums of fractions are not exact.
        let is_short = self.nodes_filled(cluster, &serving, waiting) > serving.len() as f64 + 1e-6;
        let is_unserved = |id: &ModuleId| !serving.iter().any(|job| self.serves_any(cluster, job, &[(*id, 1)]));
        let named = |id: ModuleId| Some((id, names.iter().find(|name| self.has_work_for(id, name))?.clone()));
        let modules = || waiting.iter().map(|(id, _)| *id);
        modules().filter(is_unserved).chain(modules().filter(|_| is_short)).find_map(named)
    }

    /// Adds at most one job, so that a refusal from `sbatch` stops the rest.
    pub(super) fn grow_pool(&mut self, cluster: &String, waiting: &[(ModuleId, u64)]) {
        let (pool, next) = (&self.pools[cluster], self.next_node(cluster, waiting));
        let is_proven = pool.names.iter().any(|name| self.host_named(cluster, name).is_some());
        let most_queued = match pool.problem {
            Some(_) => 1,
            None if is_proven => usize::MAX,
            None => UNPROVEN_JOBS,
        };
        let queued = || pool.jobs.values().filter(|job| !job.has_joined && !job.is_leaving);
        let may_ask = queued().count() < most_queued && queued().all(|job| job.id.is_some());
        let live = self.pools.live(cluster);
        live.short_since = next.as_ref().map(|_| live.short_since.unwrap_or(self.now));
        let has_lasted = live.short_since.is_some_and(|since| since + SHORTAGE_TIME <= self.now);
        if let Some((module, name)) = next.filter(|_| may_ask && has_lasted) {
            self.add_job(cluster, name, Some(module));
        }
    }

    /// What Slurm is doing for the module's waiting work.
    pub(crate) fn pool_reason(&self, id: ModuleId) -> Stored<Option<Wait>> {
        let cluster = &self.modules[&id].live.spec.cluster;
        if !self.has_backend(cluster) || self.slots_lacking(id)? == 0 {
            return Ok(None);
        }
        let no_node = |why| Wait::NoNode { cluster: cluster.clone(), why };
        if let Err(why) = self.check_listening().map_err(|refusal| refusal.message).and_then(|()| self.node_gate(id)) {
            return Ok(Some(no_node(format!("no node is asked for: {why}"))));
        }
        let pool = &self.pools[cluster];
        let queued: Vec<_> = pool.jobs.values().filter(|job| job.is_awaited()).map(Job::describe).collect();
        let state = match pool.live.paused_until.saturating_sub(self.now) {
            _ if !queued.is_empty() => queued.join(", "),
            _ if self.free_names(cluster).is_empty() => format!("it has all of its max_nodes, {}", pool.spec.max_nodes),
            0 => "a node is asked for once the present ones are too few".into(),
            pause => format!("a node is asked for again in {} s", pause.div_ceil(SECOND)),
        };
        Ok(Some(match &pool.problem {
            Some(problem) => no_node(format!("{problem}; {state}")),
            None => Wait::NodeComing { cluster: cluster.clone(), state },
        }))
    }
}
