//! Slurm as a batch provider: `sinfo`, `sbatch`, `squeue`, `scontrol` and `scancel`.

use super::batch::{BatchProvider, Listing};
use anyhow::Context;
use scalebox_engine::{BatchQueue, JobRequest, JobState, QueuedJob};
use scalebox_model::*;
use scalebox_outside as outside;
use std::collections::BTreeSet;
use std::io::{self, Cursor};
use std::process::Command;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);
const TOKEN_VARIABLE: &str = "SCALEBOX_JOIN";
/// With one of these, the user says how much of a node a job takes.
const CPU_OPTIONS: &[&str] =
    &["--cpus-per-task", "-c", "--ntasks", "-n", "--ntasks-per-node", "--mincpus", "--oversubscribe", "-s"];
const GPU_OPTIONS: &[&str] = &["--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"];
const MEMORY_OPTIONS: &[&str] = &["--mem", "--mem-per-cpu", "--mem-per-gpu"];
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
    // What this machine has, or a job around the server, and not the node.
    "SLURM_MEM_PER_",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    // Slurm stores a job's environment.
    "PGPASSWORD",
];
/// Slurm lists a job for some minutes after it has ended in one of these.
const FINAL_STATES: [&str; 9] =
    ["BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"];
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
    let mut command = Command::new(name);
    for (variable, _) in std::env::vars_os() {
        if WITHHELD_VARIABLES.iter().any(|prefix| variable.to_string_lossy().starts_with(prefix)) {
            command.env_remove(variable);
        }
    }
    // The other commands must look where `sbatch` submits.
    command.envs(std::env::var_os("SBATCH_CLUSTERS").map(|clusters| ("SLURM_CLUSTERS", clusters)));
    command
}

pub struct Slurm;

impl BatchProvider for Slurm {
    fn node_sizes(&self, queue: &BatchQueue) -> anyhow::Result<Vec<Resources>> {
        let usual = std::env::var("SBATCH_PARTITION").ok();
        let partition =
            queue.spec.sbatch_value(&["--partition", "-p"]).or(queue.spec.partition.as_deref()).or(usual.as_deref());
        let mut sinfo = command("sinfo");
        sinfo.args(["--noheader", "--exact", "--format=%P|%c|%m|%G"]);
        sinfo.args(partition.map(|partition| format!("--partition={partition}")));
        let output = outside::run(&mut sinfo, io::empty(), TIMEOUT)?;
        let lines = output.lines().filter_map(|line| line.split_once('|'));
        let lines = lines.filter(|(name, _)| partition.is_some() || name.ends_with('*'));
        let mut sizes: Vec<_> = lines.filter_map(|(_, size)| node_size(size)).collect();
        sizes.sort();
        sizes.dedup();
        Ok(sizes)
    }

    fn job_prologue(&self) -> &'static str {
        include_str!("slurm_prologue.sh")
    }

    fn submit(&self, queue: &BatchQueue, script: String, job: &JobRequest, token: &str) -> anyhow::Result<String> {
        let mut sbatch = command("sbatch");
        sbatch.args(sbatch_arguments(queue, job)?).env(TOKEN_VARIABLE, token);
        let output = outside::run(&mut sbatch, Cursor::new(script), TIMEOUT)?;
        let ids = output.lines().filter_map(|line| line.split(';').next()?.split_whitespace().next_back());
        let id = ids.rev().find(|id| id.parse::<u64>().is_ok());
        id.map(Into::into).with_context(|| format!("sbatch gave no job id: {}", outside::one_line(&output)))
    }

    fn exclude(&self, queue: &BatchQueue, id: &str, nodes: &BTreeSet<String>) -> anyhow::Result<()> {
        let settings = [format!("JobId={id}"), format!("ExcNodeList={}", excluded_list(&queue.spec, nodes)?)];
        outside::run(command("scontrol").arg("update").args(settings), io::empty(), TIMEOUT).map(drop)
    }

    /// It asks by name, because `squeue --jobs` fails for a job that Slurm has forgotten, and would not show a stray.
    fn list(&self, queue: &BatchQueue, _known: &[String]) -> anyhow::Result<Listing> {
        let mut squeue = command("squeue");
        squeue.args(["--noheader", "--all", "--states=all", "--format=%i|%T|%L|%r"]);
        squeue.args([format!("--name={}", queue.job_name), format!("--user={}", rustix::process::getuid().as_raw())]);
        Ok(parse_listing(&outside::run(&mut squeue, io::empty(), TIMEOUT)?))
    }

    fn cancel(&self, _queue: &BatchQueue, ids: &[String]) -> anyhow::Result<()> {
        outside::run(command("scancel").arg("--quiet").args(ids), io::empty(), TIMEOUT).map(drop)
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

/// Slurm keeps only the last list that it is given, so ours must hold the user's. One with a `/` names a file.
fn excluded_list(spec: &BackendSpec, nodes: &BTreeSet<String>) -> anyhow::Result<String> {
    let given = match spec.sbatch_value(&["--exclude", "-x"]).unwrap_or_default() {
        path if path.contains('/') => std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?,
        list => list.to_owned(),
    };
    let given = given.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    Ok(given.chain(nodes.iter().map(String::as_str)).collect::<Vec<_>>().join(","))
}

/// The same holds for dependencies. Alternatives (`?`) cannot be combined with ours, and the job before has met them.
fn dependency_list(spec: &BackendSpec, after: &str) -> String {
    match spec.sbatch_value(&["--dependency", "-d"]).filter(|given| !given.is_empty() && !given.contains('?')) {
        Some(given) => format!("{given},afterany:{after}"),
        None => format!("afterany:{after}"),
    }
}

/// Of two settings of one option the later wins, so the user's stand between our defaults and what we rely on.
fn sbatch_arguments(queue: &BatchQueue, job: &JobRequest) -> anyhow::Result<Vec<String>> {
    let (spec, needs) = (&queue.spec, &job.needs);
    let mut arguments = vec!["--chdir=/".to_owned(), "--output=/dev/null".into()];
    arguments.extend(spec.partition.iter().map(|partition| format!("--partition={partition}")));
    arguments.extend(spec.account.iter().map(|account| format!("--account={account}")));
    let gives = |options| spec.sbatch_value(options).is_some();
    let whole = |resource| needs.get(resource).map(|amount| amount.rounded_up());
    if !gives(CPU_OPTIONS) && !gives(GPU_OPTIONS) {
        arguments.push("--exclusive".into());
        arguments.extend((!gives(MEMORY_OPTIONS)).then(|| "--mem=0".into()));
    }
    arguments.extend(whole(CPU).filter(|_| !gives(CPU_OPTIONS)).map(|cpus| format!("--mincpus={cpus}")));
    arguments.extend(whole(GPU).filter(|_| !gives(GPU_OPTIONS)).map(|gpus| format!("--gres=gpu:{gpus}")));
    arguments.extend(spec.sbatch_args.iter().cloned());
    if !job.excluded.is_empty() {
        arguments.push(format!("--exclude={}", excluded_list(spec, &job.excluded)?));
    }
    arguments.extend(job.after.iter().map(|after| format!("--dependency={}", dependency_list(spec, after))));
    let export = match spec.sbatch_value(&["--export"]).or(std::env::var("SBATCH_EXPORT").ok().as_deref()) {
        None | Some("ALL") => "ALL".into(),
        Some("NONE" | "NIL") => TOKEN_VARIABLE.into(),
        Some(names) => format!("{names},{TOKEN_VARIABLE}"),
    };
    arguments.extend(["--parsable", "--nodes=1", "--no-requeue"].map(Into::into));
    let minutes = spec.time_limit_seconds.div_ceil(60);
    arguments.extend([
        format!("--export={export}"),
        format!("--time={minutes}"),
        format!("--job-name={}", queue.job_name),
    ]);
    Ok(arguments)
}

fn parse_listing(output: &str) -> Listing {
    let mut listing = Listing::default();
    for line in output.lines() {
        let [id, state, left, reason] = line.trim().splitn(4, '|').collect::<Vec<_>>()[..] else { continue };
        if FINAL_STATES.contains(&state) {
            listing.ended.insert(id.into(), state.into());
        } else {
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
    reason.ends_with(" held") || LASTING_REASONS.iter().any(|part| code.contains(part))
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
        ];
        let passing = [
            "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
            "ReqNodeNotAvail, UnavailableNodes:Partition1-[1-4]",
            "QOSMaxJobsPerUserLimit",
            "Priority",
        ];
        assert_eq!(lasting.into_iter().chain(passing).filter(is_stuck).collect::<Vec<_>>(), lasting);
    }

    #[test]
    fn each_line_of_squeue_gets_a_neutral_state() {
        let lines = "1|PENDING|5:00|Priority\n2|RUNNING|4:00|Prolog\n3|RUNNING|3:00|None\n4|SUSPENDED|2:00|None\n\
            5|COMPLETING|0:00|None\n6|TIMEOUT|0:00|TimeLimit\nCLUSTER: site\n";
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

    fn sbatch_line(own: &[&str], job: &JobRequest) -> String {
        let spec = BackendSpec { sbatch_args: own.iter().map(|word| word.to_string()).collect(), ..Default::default() };
        let queue = BatchQueue { cluster: "c".into(), job_name: "j".into(), log_dir: "/l".into(), spec };
        sbatch_arguments(&queue, job).unwrap().join(" ")
    }

    #[test]
    fn the_users_exclusions_and_dependencies_hold_beside_ours() {
        let job =
            JobRequest { after: Some("7".into()), excluded: ["a".into(), "b".into()].into(), ..Default::default() };
        for (own, ours) in [
            (&["--exclusive"][..], "--exclude=a,b --dependency=afterany:7 "),
            (&["-x", "c[1,3-4]", "-dafterok:2"], "--exclude=c[1,3-4],a,b --dependency=afterok:2,afterany:7 "),
            (&["--exclude=c", "--dependency=after:1?after:2"], "--exclude=c,a,b --dependency=afterany:7 "),
        ] {
            assert!(sbatch_line(own, &job).contains(ours), "{}", sbatch_line(own, &job));
        }
    }

    #[test]
    fn a_job_takes_a_whole_node_unless_the_user_sizes_it() {
        let job = JobRequest { needs: [(GPU.into(), Amount::from_f64(0.5))].into(), ..Default::default() };
        let arguments = |own: &[&str]| sbatch_line(own, &job);
        assert!(arguments(&[]).contains("--exclusive --mem=0 --gres=gpu:1 "));
        let sized = arguments(&["-c4", "--export", "NONE"]);
        assert!(!sized.contains("--exclusive") && sized.contains("--export=SCALEBOX_JOIN --time=60"), "{sized}");
    }
}
