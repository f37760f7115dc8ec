//! One Slurm job: from its submission, through its agent's life, until it has left the queue.

use super::{Departed, JOB_LABEL, Listed, SETTLING_TIME, with_last_words};
use crate::{Engine, Fault, Micros, SECOND, Stored, seconds};
use scalebox_model::*;
use scalebox_protocol::{JobView, ToAgent};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// How long a released agent has to end its slots before its job is cancelled.
const LEAVING_TIME: Micros = 15 * SECOND;
const CANCEL_AGAIN: Micros = 30 * SECOND;
/// The agent's clock and Slurm's are this far from the engine's at most.
const CLOCK_SLACK: Micros = 3 * SECOND;
/// Parts of the codes of the reasons for which a job stays pending until a person acts.
const LASTING_REASONS: [&str; 11] = [
    "Partition",
    "JobHeld",
    "Invalid",
    "NotAllowed",
    "PerJob",
    "PerNode",
    "QOSMin",
    "MaxMemPerLimit",
    "NeverSatisfied",
    "BadConstraints",
    "ReservationDeleted",
];
/// A job with no agent gets twice the time after each failure, this often at most: a site's prolog may be slow.
const MOST_DOUBLINGS: u32 = 3;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Job {
    pub host: String,
    /// None until `sbatch` has answered.
    pub id: Option<String>,
    /// What it was asked for. None is by hand: such a job is kept while it is idle.
    pub module: Option<ModuleId>,
    pub has_joined: bool,
    pub is_leaving: bool,
    #[serde(skip)]
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    listed: Option<Listed>,
    /// Since when it has been running with no agent.
    silent_since: Option<Micros>,
    up_since: Option<Micros>,
    idle_since: Option<Micros>,
    told_to_leave: Option<Micros>,
    cancelled: Option<Micros>,
}

impl Listed {
    /// A reason is a code, which node names may follow, or a sentence, such as "launch failed requeued held".
    fn is_stuck(&self) -> bool {
        let code = self.reason.split([' ', ',']).next().unwrap_or_default();
        self.state == "PENDING"
            && (self.reason.ends_with(" held") || LASTING_REASONS.iter().any(|part| code.contains(part)))
    }
}

impl Job {
    pub fn is_called(&self, name: &str) -> bool {
        self.host == name || self.id.as_deref() == Some(name)
    }

    fn name(&self) -> String {
        self.id.as_ref().map_or(format!("the job for {}", self.host), |id| format!("job {id} ({})", self.host))
    }

    /// Slurm calls a job running while the node's prolog keeps it from starting.
    fn is_running(&self) -> bool {
        self.seen.listed.as_ref().is_some_and(|listed| listed.state == "RUNNING" && listed.reason != "Prolog")
    }

    /// Its agent is yet to join, or Slurm has frozen it.
    pub fn is_awaited(&self) -> bool {
        let is_frozen = |listed: &Listed| listed.state == "SUSPENDED" || listed.state == "STOPPED";
        !self.has_joined || self.seen.listed.as_ref().is_some_and(is_frozen)
    }

    fn state(&self) -> String {
        match &self.seen.listed {
            _ if self.is_leaving => "leaving".into(),
            _ if !self.is_awaited() => "joined".into(),
            None => if self.id.is_some() { "submitted" } else { "wanted" }.into(),
            Some(listed) if listed.reason == "None" => listed.state.to_lowercase(),
            Some(listed) => format!("{} ({})", listed.state.to_lowercase(), listed.reason),
        }
    }

    pub fn describe(&self) -> String {
        format!("{} is {}", self.name(), self.state())
    }
}

impl Engine {
    /// For the part that is not saved.
    fn seen(&mut self, cluster: &String, name: &str) -> &mut Seen {
        &mut self.pools.unsaved(cluster).jobs.get_mut(name).expect("a job of the pool").seen
    }

    fn edit_job(&mut self, cluster: &String, name: &str) -> &mut Job {
        self.pools.edit(cluster).jobs.get_mut(name).expect("a job of the pool")
    }

    /// The host as which this very job's agent has joined.
    pub(super) fn host_of_job(&self, cluster: &str, job: &Job) -> Option<HostId> {
        let host = self.host_named(cluster, &job.host)?;
        (self.hosts[&host].labels.get(JOB_LABEL)? == job.id.as_ref()?).then_some(host)
    }

    pub(super) fn add_job(&mut self, cluster: &String, host: String, module: Option<ModuleId>) {
        let pool = self.pools.edit(cluster);
        pool.names.insert(host.clone());
        pool.jobs.insert(host.clone(), Job { host, module, ..Job::default() });
    }

    pub(super) fn release_jobs(&mut self, cluster: &String, is_chosen: impl Fn(&Job) -> bool) {
        let jobs = self.pools[cluster].jobs.values().filter(|job| !job.is_leaving && is_chosen(job));
        for name in jobs.map(|job| job.host.clone()).collect::<Vec<_>>() {
            self.edit_job(cluster, &name).is_leaving = true;
        }
    }

    pub(super) fn on_submitted(&mut self, cluster: &String, name: &str, id: String) -> Stored<()> {
        self.edit_job(cluster, name).id = Some(id);
        self.log(None, "slurm", "info", format!("cluster {cluster}: {}", self.pools[cluster].jobs[name].describe()))
    }

    pub(super) fn review_jobs(&mut self, cluster: &String, waiting: &[(ModuleId, u64)]) -> Stored<()> {
        for name in self.pools[cluster].jobs.keys().cloned().collect::<Vec<_>>() {
            let job = &self.pools[cluster].jobs[&name];
            let host = self.host_of_job(cluster, job);
            if job.is_leaving {
                self.see_off(cluster, &name, host);
                continue;
            }
            if let Some(host) = host.filter(|_| !job.has_joined) {
                self.on_job_joined(cluster, &name, host)?;
            }
            if self.is_hung(cluster, &name, host) {
                let job = self.edit_job(cluster, &name);
                job.is_leaving = true;
                let what = if host.is_some() { "is lost" } else { "has not joined; can the node reach the server?" };
                let problem = format!("{} is cancelled: it runs, but its agent {what}", job.name());
                self.fail_pool(cluster, problem)?;
            } else if self.has_idled(cluster, &name, host, waiting)? {
                let job = self.edit_job(cluster, &name);
                job.is_leaving = true;
                let text = format!("cluster {cluster}: {} has nothing to do, and is released", job.name());
                self.log(None, "slurm", "info", text)?;
            }
        }
        Ok(())
    }

    /// The host's name has served other nodes, whose faults are not this one's.
    fn on_job_joined(&mut self, cluster: &String, name: &str, host: HostId) -> Stored<()> {
        let job = self.edit_job(cluster, name);
        job.has_joined = true;
        let module = job.module.filter(|module| self.modules.contains_key(module));
        self.pools.edit(cluster).problem = None;
        if let Some(module) = module.filter(|module| !self.may_host(*module, host)) {
            self.pools.live(cluster).misfits.insert(module, self.now);
        }
        match self.recover_slots(None, None, None, Some(&format!("{name}.{cluster}"))) {
            Err(Fault::Store(error)) => Err(error),
            _ => Ok(()),
        }
    }

    fn is_hung(&mut self, cluster: &String, name: &str, host: Option<HostId>) -> bool {
        let doublings = self.pools[cluster].live.failures.min(MOST_DOUBLINGS);
        let (now, patience) = (self.now, (2 * self.joining_time()) << doublings);
        let has_agent = host.is_some_and(|host| self.host_status(host) != HostStatus::Lost);
        let is_running = self.pools[cluster].jobs[name].is_running();
        let seen = self.seen(cluster, name);
        if has_agent || !is_running {
            seen.silent_since = None;
            if has_agent && *seen.up_since.get_or_insert(now) + SETTLING_TIME < now {
                self.pools.live(cluster).failures = 0;
            }
            return false;
        }
        let since = *seen.silent_since.get_or_insert(now);
        if since == now {
            self.pools.live(cluster).changed = now;
        }
        since + if host.is_some() { LEAVING_TIME } else { patience } <= now
    }

    /// A node that is of no use to the work that waits makes room for another at once.
    fn has_idled(
        &mut self,
        cluster: &String,
        name: &str,
        host: Option<HostId>,
        waiting: &[(ModuleId, u64)],
    ) -> Stored<bool> {
        let (pool, now) = (&self.pools[cluster], self.now);
        let job = &pool.jobs[name];
        // A job whose agent has gone is not idle, but ending or hung.
        let is_needed = job.module.is_none()
            || host.is_some_and(|host| self.host_status(host) != HostStatus::Up)
            || self.serves_any(cluster, job, waiting)
            || host.map_or(Ok(false), |host| self.is_in_use(host))?;
        let is_in_the_way = !waiting.is_empty() && pool.jobs.len() >= pool.spec.max_nodes as usize;
        let patience = if is_in_the_way { SECOND } else { seconds(pool.spec.idle_seconds) };
        let seen = self.seen(cluster, name);
        seen.idle_since = (!is_needed).then(|| seen.idle_since.unwrap_or(now));
        Ok(seen.idle_since.is_some_and(|since| since + patience <= now))
    }

    /// An agent that is up ends by itself, so that its slots get their teardown. Its job ends with it.
    fn see_off(&mut self, cluster: &String, name: &str, host: Option<HostId>) {
        let (pool, now) = (&self.pools[cluster], self.now);
        let Some(id) = pool.jobs[name].id.clone() else {
            if !pool.live.is_submitting(name) {
                self.pools.edit(cluster).jobs.remove(name);
            }
            return;
        };
        if let Some(host) = host.filter(|host| self.host_status(*host) == HostStatus::Up) {
            let since = *self.seen(cluster, name).told_to_leave.get_or_insert(now);
            if since == now {
                self.tell(host, ToAgent::Shutdown);
            }
            if now < since + LEAVING_TIME {
                return;
            }
        }
        let seen = self.seen(cluster, name);
        if seen.cancelled.is_none_or(|last| last + CANCEL_AGAIN <= now) {
            seen.cancelled = Some(now);
            self.pools.live(cluster).unwanted.insert(id);
        }
    }

    pub(super) fn on_listed(
        &mut self,
        cluster: &String,
        mut listed: BTreeMap<String, Listed>,
        gone: &BTreeMap<String, Departed>,
    ) -> Stored<()> {
        let jobs = self.pools[cluster].jobs.values();
        for (name, id) in jobs.filter_map(|job| Some((job.host.clone(), job.id.clone()?))).collect::<Vec<_>>() {
            if let Some(line) = listed.remove(&id) {
                self.on_job_listed(cluster, &name, line)?;
            } else if let Some(departed) = gone.get(&id) {
                self.on_job_gone(cluster, &name, departed)?;
            }
        }
        for (id, _) in listed.into_iter().filter(|(_, line)| line.state != "COMPLETING") {
            let text = format!("cluster {cluster}: job {id} was not on record, and is cancelled");
            self.log(None, "slurm", "warn", text)?;
            self.pools.live(cluster).unwanted.insert(id);
        }
        Ok(())
    }

    fn on_job_listed(&mut self, cluster: &String, name: &str, line: Listed) -> Stored<()> {
        // Slurm may have granted less than was asked for, or an operator may have cut it.
        let host = self.host_of_job(cluster, &self.pools[cluster].jobs[name]);
        if let Some((host, left)) = host.zip(line.seconds_left).filter(|_| line.state == "RUNNING")
            && let Some(lifetime) = &mut self.hosts.live(&host).lifetime
        {
            lifetime.end = lifetime.end.min(self.now + seconds(left as f64));
        }
        let earlier = self.seen(cluster, name).listed.replace(line.clone());
        if line.is_stuck() && earlier.is_none_or(|earlier| earlier.reason != line.reason) {
            let job = self.pools[cluster].jobs[name].describe();
            self.report_problem(cluster, format!("{job}, and will not start by itself"))?;
        }
        Ok(())
    }

    fn on_job_gone(&mut self, cluster: &String, name: &str, departed: &Departed) -> Stored<()> {
        let Departed { state, last_words } = departed;
        let job = self.pools.edit(cluster).jobs.remove(name).expect("a job of the pool");
        let host = self.host_of_job(cluster, &job);
        if let Some(host) = host {
            self.hosts.edit(&host).drained = false;
            match self.host_status(host) {
                HostStatus::Up => self.tell(host, ToAgent::Shutdown),
                HostStatus::Away => self.lose_host(host, "its job has ended")?,
                _ => {}
            }
        }
        let mut slots = host.iter().flat_map(|host| &self.hosts[host].live.slots);
        if let Some(error) = slots.find_map(|slot| self.slots[slot].error.clone()) {
            return self.fail_pool(cluster, format!("{} has ended with a slot in ERROR: {error}", job.name()));
        }
        let lifetime = host.and_then(|host| self.hosts[&host].live.lifetime);
        let is_on_time = lifetime.is_some_and(|lifetime| lifetime.end <= self.now + CLOCK_SLACK);
        if is_on_time {
            self.pools.live(cluster).failures = 0;
        }
        if is_on_time || job.is_leaving && (host.is_some() || last_words.is_empty()) {
            return self.log(None, "slurm", "info", format!("cluster {cluster}: {} has ended", job.name()));
        }
        let when = if host.is_some() { "before its time" } else { "before its agent joined" };
        let how = state.as_ref().map(|state| format!(", as {state}")).unwrap_or_default();
        let problem = with_last_words(format!("{} has left the queue {when}{how}", job.name()), last_words);
        if job.is_leaving { self.report_problem(cluster, problem) } else { self.fail_pool(cluster, problem) }
    }

    pub(crate) fn job_views(&self, cluster: &str) -> Vec<JobView> {
        let view = |job: &Job| JobView {
            id: job.id.clone(),
            host: job.host.clone(),
            state: job.state(),
            by_hand: job.module.is_none(),
            seconds_left: self.host_of_job(cluster, job).and_then(|host| self.seconds_left(host)),
        };
        self.pools.get(cluster).into_iter().flat_map(|pool| pool.jobs.values()).map(view).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reason_that_will_not_pass_makes_a_job_stuck() {
        let is_stuck = |reason: &&str| {
            Listed { state: "PENDING".into(), reason: reason.to_string(), seconds_left: None }.is_stuck()
        };
        let lasting = [
            "PartitionTimeLimit",
            "JobHeldAdmin",
            "launch failed requeued held",
            "AssocMaxWallDurationPerJobLimit",
            "QOSMaxGRESPerNode",
            "QOSMinGRES",
            "MaxMemPerLimit",
        ];
        let passing = [
            "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
            "ReqNodeNotAvail, UnavailableNodes:Partition1-[1-4]",
            "QOSMaxJobsPerUserLimit",
            "Priority",
        ];
        assert_eq!(lasting.into_iter().chain(passing).filter(is_stuck).collect::<Vec<_>>(), lasting);
    }
}
