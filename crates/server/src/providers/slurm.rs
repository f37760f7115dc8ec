//! Slurm as a batch provider: `sinfo`, `sbatch`, `squeue`, `scontrol` and `scancel`.

use super::batch::{BatchProvider, Listing, TIMEOUT, TOKEN_VARIABLE, batch_command, job_script};
use super::sbatch_options::{self, excluded_list};
use anyhow::Context;
use scalebox_engine::{BatchQueue, JobReceipt, JobRequest, JobState, QueuedJob};
use scalebox_model::*;
use scalebox_outside as outside;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Cursor};
use std::process::Command;

/// Beginnings of the names of the server's variables that Slurm's commands do not get.
const WITHHELD_VARIABLES: &[&str] = &[
    // Standing filters, which would hide jobs and nodes.
    "SQUEUE_",
    "SCANCEL_",
    "SINFO_",
    // With these, a job would not be one agent that the server can follow.
    "SBATCH_ARRAY_INX",
    "SBATCH_WAIT",
    "SBATCH_SIGNAL",
    // What a job around the server has, and the new job may not.
    "SLURM_MEM_PER_",
    "SLURM_GPUS_ON_NODE",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
];
/// Slurm lists a job for some minutes after it has ended in one of these.
const FINAL_STATES: [&str; 9] =
    ["BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"];
/// In a federation, the state of a job's record on each cluster but the one that runs it, or has run it.
const REVOKED: &str = "REVOKED";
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

fn command(name: &str) -> Command {
    let mut command = batch_command(name);
    for (variable, _) in std::env::vars_os() {
        if WITHHELD_VARIABLES.iter().any(|prefix| variable.to_string_lossy().starts_with(prefix)) {
            command.env_remove(variable);
        }
    }
    // The other commands must look where `sbatch` submits.
    command.envs(std::env::var_os("SBATCH_CLUSTERS").map(|clusters| ("SLURM_CLUSTERS", clusters)));
    command
}

/// Ids are per cluster, so where there are several, a command about a job must say which one has it.
fn cluster_option(queue: &BatchQueue, id: &str) -> Option<String> {
    Some(format!("--clusters={}", queue.jobs.get(id)?.receipt.cluster.as_ref()?))
}

/// Only the queue's own jobs match these.
fn own_jobs(queue: &BatchQueue) -> [String; 2] {
    [format!("--name={}", queue.job_name), format!("--user={}", rustix::process::getuid().as_raw())]
}

fn listed_sizes(spec: &BackendSpec) -> anyhow::Result<Vec<Resources>> {
    let usual = std::env::var("SBATCH_PARTITION").ok();
    let partition = spec.sbatch_value(&["--partition", "-p"]).or(spec.partition.as_deref()).or(usual.as_deref());
    let mut sinfo = command("sinfo");
    sinfo.args(["--noheader", "--exact", "--format=%P|%c|%m|%G"]);
    sinfo.args(partition.map(|partition| format!("--partition={partition}")));
    let output = outside::run(&mut sinfo, io::empty(), TIMEOUT)?;
    let lines = output.lines().filter_map(|line| line.split_once('|'));
    let lines = lines.filter(|(name, _)| partition.is_some() || name.ends_with('*'));
    Ok(lines.filter_map(|(_, size)| node_size(size)).collect())
}

pub struct Slurm;

impl BatchProvider for Slurm {
    fn node_sizes(&self, queue: &BatchQueue) -> anyhow::Result<Vec<Resources>> {
        let stated = &queue.spec.node;
        let mut sizes = match listed_sizes(&queue.spec) {
            listed if stated.is_empty() => listed?,
            Ok(listed) if !listed.is_empty() => listed,
            _ => vec![Resources::new()],
        };
        sizes.iter_mut().for_each(|size| size.extend(stated.clone()));
        sizes.sort();
        sizes.dedup();
        Ok(sizes)
    }

    fn submit(&self, queue: &BatchQueue, job: &JobRequest, token: &str) -> anyhow::Result<(String, JobReceipt)> {
        let has_whole_node =
            [("has_whole_node", if sbatch_options::has_whole_node(&queue.spec) { "yes" } else { "no" })];
        // The job itself tells what it has of the others.
        let mut own_resources = queue.spec.node.clone();
        own_resources.retain(|name, _| ![CPU, MEMORY, GPU].contains(&name.as_str()));
        let script = job_script(queue, job, &has_whole_node, include_str!("slurm_prologue.sh"), &own_resources)?;
        let mut sbatch = command("sbatch");
        sbatch.args(sbatch_options::for_job(queue, job, || self.node_sizes(queue).unwrap_or_default())?);
        sbatch.args(job.after.as_ref().and_then(|after| cluster_option(queue, after)));
        let output = outside::run(sbatch.env(TOKEN_VARIABLE, token), Cursor::new(script), TIMEOUT)?;
        let submitted = output.lines().rev().find_map(|line| {
            let (id, cluster) = line.split_once(';').map_or((line, None), |(id, cluster)| (id, Some(cluster.trim())));
            let id = id.split_whitespace().next_back().filter(|id| id.parse::<u64>().is_ok())?;
            Some((id.into(), JobReceipt { name: None, cluster: cluster.map(Into::into) }))
        });
        submitted.with_context(|| format!("sbatch gave no job id: {}", outside::one_line(&output)))
    }

    fn exclude(&self, queue: &BatchQueue, id: &str, nodes: &BTreeSet<String>) -> anyhow::Result<()> {
        let settings = [format!("JobId={id}"), format!("ExcNodeList={}", excluded_list(&queue.spec, nodes)?)];
        let mut scontrol = command("scontrol");
        scontrol.args(cluster_option(queue, id)).arg("update").args(settings);
        outside::run(&mut scontrol, io::empty(), TIMEOUT).map(drop)
    }

    /// It asks by name, because `squeue --jobs` fails for a job that Slurm has forgotten, and would not show a stray.
    fn list(&self, queue: &BatchQueue) -> anyhow::Result<Listing> {
        let mut squeue = command("squeue");
        squeue.args(["--noheader", "--all", "--federation", "--states=all", "--format=%i|%T|%L|%r"]);
        Ok(parse_listing(&outside::run(squeue.args(own_jobs(queue)), io::empty(), TIMEOUT)?))
    }

    fn cancel(&self, queue: &BatchQueue, ids: &[String]) -> anyhow::Result<()> {
        let mut by_cluster = BTreeMap::<_, Vec<_>>::new();
        for id in ids {
            by_cluster.entry(cluster_option(queue, id)).or_default().push(id);
        }
        by_cluster.into_iter().try_for_each(|(cluster, ids)| {
            let mut scancel = command("scancel");
            scancel.args(own_jobs(queue)).args(cluster).arg("--quiet").args(ids);
            outside::run(&mut scancel, io::empty(), TIMEOUT).map(drop)
        })
    }
}

/// From `64|257000|gpu:a100:4(S:0-1),gpu:t4:1`.
fn node_size(line: &str) -> Option<Resources> {
    let [cpus, megabytes, gres] = line.split('|').collect::<Vec<_>>()[..] else { return None };
    let gpus =
        gres.split(',').filter_map(|entry| entry.split('(').next()).filter(|it| it.split(':').next() == Some(GPU));
    let gpus = gpus.map(|entry| entry.rsplit(':').next().and_then(|count| count.parse().ok()).unwrap_or(1)).sum();
    let mut size =
        Resources::from([(CPU.into(), Amount::whole(cpus.parse().ok()?)), (GPU.into(), Amount::whole(gpus))]);
    // A site that does not count memory leaves it at 1.
    let megabytes = megabytes.parse::<u64>().ok().filter(|megabytes| *megabytes > 1);
    size.extend(megabytes.map(|megabytes| (MEMORY.into(), Amount::from_bytes(megabytes << 20))));
    Some(size)
}

fn parse_listing(output: &str) -> Listing {
    let mut listing = Listing::default();
    for line in output.lines() {
        let [id, state, left, reason] = line.trim().splitn(4, '|').collect::<Vec<_>>()[..] else { continue };
        if FINAL_STATES.contains(&state) {
            listing.ended.insert(id.into(), state.into());
        } else if state != REVOKED {
            listing.queued.insert(id.into(), queued_job(state, reason, left));
        }
    }
    listing
}

fn queued_job(state: &str, reason: &str, time_left: &str) -> QueuedJob {
    let word = state.to_lowercase();
    QueuedJob {
        state: match state {
            "PENDING" if is_lasting(reason) => JobState::Stuck,
            // Slurm calls a job running while the node's prolog keeps it from starting.
            "RUNNING" if reason != "Prolog" => JobState::Running,
            "SUSPENDED" | "STOPPED" => JobState::Suspended,
            "COMPLETING" => JobState::Ending,
            _ => JobState::Pending,
        },
        description: if reason == "None" { word } else { format!("{word} ({reason})") },
        seconds_left: if state == "RUNNING" { parse_slurm_time(time_left) } else { None },
    }
}

/// A reason is a code, which node names may follow, or a sentence, such as "launch failed requeued held".
fn is_lasting(reason: &str) -> bool {
    let code = reason.split([' ', ',']).next().unwrap_or_default();
    // A limit on the minutes of running jobs passes as they end, unlike one on the minutes that have been used.
    let is_used_up =
        code.contains("Grp") && !code.contains("Run") && (code.contains("Minutes") || code.contains("Wall"));
    is_used_up || reason.ends_with(" held") || LASTING_REASONS.iter().any(|part| code.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reason_that_will_not_pass_makes_a_job_stuck() {
        let is_stuck = |reason: &&str| queued_job("PENDING", reason, "1:00").state == JobState::Stuck;
        let lasting = [
            "PartitionTimeLimit",
            "JobHeldAdmin",
            "launch failed requeued held",
            "AssocMaxWallDurationPerJobLimit",
            "QOSMaxGRESPerNode",
            "QOSMinGRES",
            "MaxMemPerLimit",
            "AssocGrpCPUMinutesLimit",
            "AssocGrpBillingMinutes",
            "QOSGrpCPUMinutesLimit",
        ];
        let passing = [
            "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
            "ReqNodeNotAvail, UnavailableNodes:Partition1-[1-4]",
            "QOSMaxJobsPerUserLimit",
            "AssocGrpCPURunMinutesLimit",
            "AssocGrpCpuLimit",
            "Priority",
        ];
        assert_eq!(lasting.into_iter().chain(passing).filter(is_stuck).collect::<Vec<_>>(), lasting);
    }

    #[test]
    fn each_line_of_squeue_gets_a_neutral_state() {
        let lines = "1|PENDING|5:00|Priority\n2|RUNNING|4:00|Prolog\n3|RUNNING|3:00|None\n4|SUSPENDED|2:00|None\n\
            5|COMPLETING|0:00|None\n6|TIMEOUT|0:00|TimeLimit\nCLUSTER: site\n3|REVOKED|0:00|None\n6|REVOKED|0:00|None\n";
        let Listing { queued, ended } = parse_listing(lines);
        let jobs: Vec<_> = queued.values().map(|job| (job.state, job.description.as_str(), job.seconds_left)).collect();
        let expected = [
            (JobState::Pending, "pending (Priority)", None),
            (JobState::Pending, "running (Prolog)", Some(240)),
            (JobState::Running, "running", Some(180)),
            (JobState::Suspended, "suspended", None),
            (JobState::Ending, "completing", None),
        ];
        assert_eq!(jobs, expected);
        assert_eq!(ended, [("6".into(), "TIMEOUT".into())].into());
    }

    #[test]
    fn a_nodes_size_counts_gpus_of_every_type() {
        let size = node_size("64|2048|gpu:a100:4(S:0,1),mps:100,gpu:t4:1").unwrap();
        assert_eq!([size[CPU], size[MEMORY], size[GPU]], [64, 2, 5].map(Amount::whole));
        let size = node_size("2|1|(null)").unwrap();
        assert_eq!((size.get(MEMORY), size[GPU]), (None, Amount(0)));
    }
}
