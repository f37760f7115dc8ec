//! A cluster's Slurm jobs as a whole: which command runs next, and the pause after a failure.

use super::jobs::Job;
use super::{Errand, Finding, LONGEST_PAUSE, Queue, REVIEW_DELAY, Subject, Ticket};
use crate::{Engine, Micros, SECOND, Stored, back_off};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

const FIRST_PAUSE: Micros = 5 * SECOND;
/// `squeue` runs often after a change, and less and less while nothing happens.
const LIST_PAUSES: (Micros, Micros) = (SECOND, 30 * SECOND);
const SURVEY_LIFE: Micros = 600 * SECOND;
/// An `sbatch` that gave no id, or outlived its server, may still put a job in the queue for this long.
const STRAY_TIME: Micros = 120 * SECOND;

#[derive(Serialize, Deserialize)]
pub(crate) struct Pool {
    /// It outlives the cluster's `backend`, for the jobs that are left.
    pub(super) spec: SlurmSpec,
    job_name: String,
    /// By the name under which the agent joins.
    pub(super) jobs: BTreeMap<String, Job>,
    /// The host names that jobs have had. Any other host is someone else's.
    pub(super) names: BTreeSet<String>,
    may_have_strays: bool,
    pub(super) problem: Option<String>,
}

#[derive(Default)]
pub(crate) struct PoolLive {
    errand: Option<(Ticket, Step)>,
    /// What `sinfo` said, and when. It is empty if that was of no use.
    pub(super) sizes: Vec<Resources>,
    surveyed: Option<Micros>,
    listed: Option<Micros>,
    pub(super) changed: Micros,
    doubted: Option<Micros>,
    /// Jobs for the next `scancel`.
    pub(super) unwanted: BTreeSet<String>,
    pub(super) failures: u32,
    pub(super) paused_until: Micros,
    /// `squeue` or `scancel` has failed this often in a row, and waits until this time.
    outage: (u32, Micros),
    /// Since when more nodes have been needed.
    pub(super) short_since: Option<Micros>,
    /// Modules that did not fit the node that was asked for them, and when.
    pub(super) misfits: BTreeMap<ModuleId, Micros>,
}

#[derive(Clone)]
enum Step {
    Survey,
    Submit(String),
    List,
    Cancel,
}

impl PoolLive {
    pub(super) fn is_at_rest(&self) -> bool {
        self.errand.is_none() && self.unwanted.is_empty()
    }

    pub(super) fn is_submitting(&self, host: &str) -> bool {
        matches!(&self.errand, Some((_, Step::Submit(name))) if name == host)
    }
}

impl Engine {
    /// Call it when a cluster has been declared. That may have mended whatever failed, so any pause ends.
    pub(crate) fn declare_pool(&mut self, cluster: &String) {
        let Some(spec) = self.clusters[cluster].backend.clone() else { return };
        if !self.pools.contains_key(cluster) {
            let job_name = format!("scalebox-{cluster}-{:x}", self.wall.0);
            let (jobs, names) = Default::default();
            let pool = Pool { spec: spec.clone(), job_name, jobs, names, may_have_strays: false, problem: None };
            self.pools.insert(cluster.clone(), pool);
        }
        if self.pools[cluster].spec != spec {
            self.release_jobs(cluster, |job| !job.has_joined);
        }
        let pool = self.pools.edit(cluster);
        (pool.spec, pool.problem) = (spec, None);
        let live = self.pools.live(cluster);
        (live.surveyed, live.failures, live.paused_until) = (None, 0, 0);
        live.misfits.clear();
    }

    fn find_pool(&self, cluster: &str) -> Result<String, Refusal> {
        let missing = || RefusalKind::Invalid.because(format!("cluster {cluster} has no `backend` to get nodes from"));
        self.has_backend(cluster).then(|| cluster.into()).ok_or_else(missing)
    }

    pub(crate) fn has_backend(&self, cluster: &str) -> bool {
        self.cluster_spec(cluster).is_some_and(|spec| spec.backend.is_some())
    }

    pub(super) fn allocate(&mut self, cluster: &str, nodes: u32) -> Result<(), Refusal> {
        let cluster = &self.find_pool(cluster)?;
        self.check_listening()?;
        let (names, pool) = (self.free_names(cluster), &self.pools[cluster]);
        if nodes as usize > names.len() {
            let (most, held) = (pool.spec.max_nodes, pool.jobs.len());
            let message = format!("{nodes} more would pass max_nodes: cluster {cluster} has {held} of its {most}");
            return Err(RefusalKind::Invalid.because(message));
        }
        self.pools.edit(cluster).problem = None;
        self.pools.live(cluster).paused_until = 0;
        names.into_iter().take(nodes as usize).for_each(|name| self.add_job(cluster, name, None));
        Ok(())
    }

    pub(super) fn release(&mut self, cluster: &str, names: &[String]) -> Result<(), Refusal> {
        let cluster = &self.find_pool(cluster)?;
        let jobs = || self.pools[cluster].jobs.values();
        if let Some(unknown) = names.iter().find(|name| !jobs().any(|job| job.is_called(name))) {
            return Err(RefusalKind::NotFound.because(format!("cluster {cluster} has no job or node `{unknown:.200}`")));
        }
        self.release_jobs(cluster, |job| names.is_empty() || names.iter().any(|name| job.is_called(name)));
        Ok(())
    }

    pub(super) fn review_pool(&mut self, cluster: &String) -> Stored<()> {
        let is_open = !self.stopping && self.has_backend(cluster) && self.check_listening().is_ok();
        if !is_open {
            self.release_jobs(cluster, |_| true);
        }
        let waiting = if is_open { self.waiting_for_nodes(cluster)? } else { Vec::new() };
        self.review_jobs(cluster, &waiting)?;
        let pool = &self.pools[cluster];
        if !pool.jobs.is_empty() || !waiting.is_empty() || pool.may_have_strays {
            self.review_at(self.now + if self.stopping { REVIEW_DELAY } else { SECOND });
        }
        if self.pools[cluster].live.errand.is_none()
            && let Some((step, errand)) = self.next_errand(cluster, &waiting)
        {
            let ticket = self.send_errand(Subject::Pool(cluster.clone()), errand);
            self.pools.live(cluster).errand = Some((ticket, step));
        }
        Ok(())
    }

    /// Giving nodes back comes first, and nothing is asked for while the queue cannot be seen.
    fn next_errand(&mut self, cluster: &String, waiting: &[(ModuleId, u64)]) -> Option<(Step, Errand)> {
        let (pool, queue) = (&self.pools[cluster], self.queue_of(cluster));
        let live = &pool.live;
        if self.now < live.outage.1 {
            return None;
        }
        if !live.unwanted.is_empty() {
            let jobs = std::mem::take(&mut self.pools.live(cluster).unwanted).into_iter().collect();
            return Some((Step::Cancel, Errand::Cancel { jobs }));
        }
        let known: Vec<_> = pool.jobs.values().filter_map(|job| job.id.clone()).collect();
        let shortest = if self.stopping { REVIEW_DELAY } else { LIST_PAUSES.0 };
        let pause = ((self.now - live.changed) / 4).clamp(shortest, LIST_PAUSES.1);
        let is_due = live.outage.0 > 0 || live.listed.is_none_or(|listed| listed + pause <= self.now);
        if is_due && (!known.is_empty() || pool.may_have_strays) {
            return Some((Step::List, Errand::List { queue, known }));
        }
        if !waiting.is_empty() && live.surveyed.is_none_or(|surveyed| surveyed + SURVEY_LIFE <= self.now) {
            return Some((Step::Survey, Errand::Survey(queue)));
        }
        if self.now < live.paused_until {
            return None;
        }
        self.grow_pool(cluster, waiting);
        let job = self.pools[cluster].jobs.values().find(|job| job.id.is_none())?;
        let module = job.module.and_then(|module| self.modules.get(&module));
        let (host, needs) = (job.host.clone(), module.map(|module| module.live.demand.resources.clone()));
        self.pools.edit(cluster).may_have_strays = true;
        self.pools.live(cluster).doubted = Some(self.now);
        Some((Step::Submit(host.clone()), Errand::Submit { queue, host, needs: needs.unwrap_or_default() }))
    }

    fn queue_of(&self, cluster: &String) -> Queue {
        let (pool, log_dir) = (&self.pools[cluster], format!("{}/.scalebox-jobs", self.data_root(cluster)));
        Queue { cluster: cluster.clone(), job_name: pool.job_name.clone(), log_dir, spec: pool.spec.clone() }
    }

    pub(super) fn on_slurm_done(
        &mut self,
        cluster: &String,
        ticket: &Ticket,
        result: Result<Finding, String>,
    ) -> Stored<()> {
        if !self.pools.contains_key(cluster) {
            return Ok(());
        }
        let live = self.pools.live(cluster);
        let Some((_, step)) = live.errand.take_if(|(sent, _)| sent == ticket) else { return Ok(()) };
        self.watchers.epoch += 1;
        match (step, result) {
            (Step::Survey, Ok(Finding::Nodes(sizes))) => (live.sizes, live.surveyed) = (sizes, Some(self.now)),
            // If the partition is wrong or Slurm is down, `sbatch` says it best.
            (Step::Survey, _) => live.surveyed = Some(self.now),
            (Step::Submit(host), Ok(Finding::Submitted(id))) => {
                live.changed = self.now;
                self.on_submitted(cluster, &host, id)?;
            }
            (Step::Submit(_), Err(words)) => {
                self.pools.edit(cluster).jobs.retain(|_, job| job.id.is_some());
                self.fail_pool(cluster, words)?;
            }
            (_, Ok(Finding::Jobs { listed, gone })) => {
                (live.listed, live.outage) = (Some(self.now), (0, 0));
                if *live.doubted.get_or_insert(self.now) + STRAY_TIME < self.now && self.pools[cluster].may_have_strays
                {
                    self.pools.edit(cluster).may_have_strays = false;
                }
                self.on_listed(cluster, listed, &gone)?;
            }
            (_, Ok(_)) => live.changed = self.now,
            (_, Err(words)) => {
                live.outage = (live.outage.0 + 1, self.now + back_off(SECOND, live.outage.0, 2 * LIST_PAUSES.1));
                self.report_problem(cluster, words)?;
            }
        }
        Ok(())
    }

    /// Jobs that fail together count once.
    pub(super) fn fail_pool(&mut self, cluster: &String, problem: String) -> Stored<()> {
        let live = self.pools.live(cluster);
        if live.paused_until <= self.now {
            live.paused_until = self.now + back_off(FIRST_PAUSE, live.failures, LONGEST_PAUSE);
            live.failures += 1;
        }
        self.report_problem(cluster, problem)
    }

    pub(super) fn report_problem(&mut self, cluster: &String, problem: String) -> Stored<()> {
        if self.pools[cluster].problem.as_ref() != Some(&problem) {
            self.log(None, "slurm", "error", format!("cluster {cluster}: {problem}"))?;
            self.pools.edit(cluster).problem = Some(problem);
            self.watchers.epoch += 1;
        }
        Ok(())
    }

    pub(crate) fn pool_problem(&self, cluster: &str) -> Option<String> {
        self.pools.get(cluster)?.problem.clone()
    }
}
