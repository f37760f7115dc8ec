//! The options with which `sbatch` is run: the user's, and ours beside them.

use super::batch::TOKEN_VARIABLE;
use anyhow::Context;
use scalebox_engine::{BatchQueue, JobRequest};
use scalebox_model::*;
use std::collections::BTreeSet;

/// With one of these, the user says how much of a node a job takes.
const CPU_OPTIONS: &[&str] =
    &["--cpus-per-task", "-c", "--ntasks", "-n", "--ntasks-per-node", "--mincpus", "--oversubscribe", "-s"];
const GPU_OPTIONS: &[&str] = &["--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"];
const MEMORY_OPTIONS: &[&str] = &["--mem", "--mem-per-cpu", "--mem-per-gpu"];

/// Slurm keeps only the last list that it is given, so ours must hold the user's. One with a `/` names a file.
pub fn excluded_list(spec: &BackendSpec, nodes: &BTreeSet<String>) -> anyhow::Result<String> {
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

/// The entries of the user's `--gres`, such as `lscratch:100` and `gpu:a100:2`.
fn given_gres(spec: &BackendSpec) -> Vec<String> {
    let given = spec.sbatch_value(&["--gres"]).map(String::from).or_else(|| std::env::var("SBATCH_GRES").ok());
    given.unwrap_or_default().split(',').filter(|entry| !["", "none"].contains(entry)).map(Into::into).collect()
}

/// If the user's options ask for GPUs: how many, as far as they say.
fn given_gpus(spec: &BackendSpec) -> Option<u64> {
    let is_gpu =
        |entry: &String| entry.trim_start_matches("gres/").trim_start_matches("gres:").split(':').next() == Some(GPU);
    let request = given_gres(spec).into_iter().find(is_gpu).or(spec.sbatch_value(GPU_OPTIONS).map(Into::into))?;
    Some(request.rsplit(':').next().and_then(|count| count.parse().ok()).unwrap_or(1))
}

fn is_sized_by_user(spec: &BackendSpec) -> bool {
    spec.sbatch_value(CPU_OPTIONS).is_some() || given_gpus(spec).is_some()
}

/// Whether no other job shares the node. A site that refuses `--exclusive` shows that by stating the node's GPUs.
pub fn has_whole_node(spec: &BackendSpec) -> bool {
    let is_ours = !spec.sbatch_omit.iter().any(|option| option == "--exclusive") || spec.node.contains_key(GPU);
    // `--exclusive=user` shares the node with the user's other jobs.
    let given = spec.sbatch_args.iter().rev().find_map(|argument| argument.strip_prefix("--exclusive"));
    given.map_or(is_ours && !is_sized_by_user(spec), str::is_empty)
}

/// The memory of as many slots as the user's CPUs and GPUs hold, within the least node that holds one.
fn megabytes_for(spec: &BackendSpec, slot: &Resources, sizes: impl Fn() -> Vec<Resources>) -> Option<u64> {
    let memory = *slot.get(MEMORY).filter(|memory| memory.0 > 0)?;
    let count = |options| spec.sbatch_value(options)?.parse::<u64>().ok();
    let tasks = count(&["--ntasks", "-n", "--ntasks-per-node"]).unwrap_or(1);
    let cpus =
        count(&["--cpus-per-task", "-c"]).unwrap_or(1).saturating_mul(tasks).max(count(&["--mincpus"]).unwrap_or(1));
    let holds = |name, given: u64| given.saturating_mul(Amount::ONE.0).checked_div(slot.get(name)?.0);
    let gpus = given_gpus(spec).or(slot.get(GPU).map(|gpus| gpus.rounded_up())).unwrap_or(0);
    let slots = holds(CPU, cpus).into_iter().chain(holds(GPU, gpus)).min().unwrap_or(1).max(1);
    let of_node = sizes().into_iter().filter_map(|size| size.get(MEMORY).copied()).filter(|it| *it >= memory).min();
    let wanted = Amount(memory.0.saturating_mul(slots)).as_bytes().div_ceil(1 << 20);
    // A node's size has been rounded, by less than half a megabyte.
    Some(of_node.map_or(wanted, |most| wanted.min((most.as_bytes() + (1 << 19)) >> 20)))
}

/// What the job needs for a slot, where the user's options do not say. Slurm keeps only the last `--gres`.
fn size_options(spec: &BackendSpec, slot: &Resources, sizes: impl Fn() -> Vec<Resources>) -> Vec<String> {
    let whole = |resource| slot.get(resource).map(|amount| amount.rounded_up()).filter(|count| *count > 0);
    let gives = |options| spec.sbatch_value(options).is_some();
    let memory = || if is_sized_by_user(spec) { megabytes_for(spec, slot, sizes) } else { Some(0) };
    let gres = |gpus| [given_gres(spec), vec![format!("gpu:{gpus}")]].concat().join(",");
    let options = [
        (!is_sized_by_user(spec) && !gives(&["--exclusive"])).then(|| "--exclusive".into()),
        (!gives(MEMORY_OPTIONS)).then(memory).flatten().map(|megabytes| format!("--mem={megabytes}")),
        whole(CPU).filter(|_| !gives(CPU_OPTIONS)).map(|cpus| format!("--mincpus={cpus}")),
        whole(GPU).filter(|_| given_gpus(spec).is_none()).map(|gpus| format!("--gres={}", gres(gpus))),
    ];
    let is_omitted = |option: &String| spec.sbatch_omit.iter().any(|name| option.split('=').next() == Some(name));
    options.into_iter().flatten().filter(|option| !is_omitted(option)).collect()
}

/// Of two settings of one option the later wins, so the user's stand between our defaults and what we rely on.
/// `sizes` gives those of the partition's nodes.
pub fn for_job(
    queue: &BatchQueue,
    job: &JobRequest,
    sizes: impl Fn() -> Vec<Resources>,
) -> anyhow::Result<Vec<String>> {
    let spec = &queue.spec;
    let mut arguments = vec!["--chdir=/".to_owned(), "--output=/dev/null".into()];
    arguments.extend(spec.partition.iter().map(|partition| format!("--partition={partition}")));
    arguments.extend(spec.account.iter().map(|account| format!("--account={account}")));
    arguments.extend(spec.sbatch_args.iter().cloned());
    arguments.extend(size_options(spec, &job.needs, sizes));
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

#[cfg(test)]
mod tests {
    use super::*;

    fn sbatch_line(own: &[&str], job: &JobRequest) -> String {
        let spec = BackendSpec { sbatch_args: own.iter().map(|word| word.to_string()).collect(), ..Default::default() };
        let queue =
            BatchQueue { cluster: "c".into(), job_name: "j".into(), log_dir: "/l".into(), spec, jobs: [].into() };
        for_job(&queue, job, || vec![[(MEMORY.into(), Amount::whole(10))].into()]).unwrap().join(" ")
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

    fn sized(own: &str, omitted: &[&str], slot: &[(&str, f64)]) -> String {
        let spec = BackendSpec {
            sbatch_args: own.split_whitespace().map(Into::into).collect(),
            sbatch_omit: omitted.iter().map(|option| option.to_string()).collect(),
            ..Default::default()
        };
        let slot = slot.iter().map(|(name, amount)| (name.to_string(), Amount::from_f64(*amount))).collect();
        size_options(&spec, &slot, || vec![[(MEMORY.into(), Amount::whole(10))].into()]).join(" ")
    }

    #[test]
    fn another_generic_resource_is_no_request_for_gpus() {
        let slot = [(CPU, 4.0), (GPU, 2.0)];
        let with_scratch = sized("--gres lscratch:100", &[], &slot);
        assert_eq!(with_scratch, "--exclusive --mem=0 --mincpus=4 --gres=lscratch:100,gpu:2");
        assert_eq!(sized("--gres=lscratch:100,gpu:a100:4", &[], &slot), "--mincpus=4");
        assert_eq!(sized("", &["--mem", "--gres"], &slot), "--exclusive --mincpus=4");
    }

    #[test]
    fn a_job_that_the_user_sizes_asks_for_the_memory_of_its_slots() {
        let slot = [(CPU, 2.0), (MEMORY, 1.5)];
        for (own, ours) in
            [("-c 1", "--mem=1536"), ("-c4 -n2", "--mem=6144"), ("-c 64", "--mem=10240"), ("-c4 --mem-per-cpu=1G", "")]
        {
            assert_eq!(sized(own, &[], &slot), ours, "{own}");
        }
        assert_eq!(sized("-c 8", &[], &[(CPU, 1.0), (GPU, 0.5), (MEMORY, 1.0)]), "--mem=2048 --gres=gpu:1");
    }

    #[test]
    fn a_job_has_the_whole_node_only_if_it_is_exclusive() {
        for (own, expected) in [("", true), ("-c2", false), ("-c2 --exclusive", true), ("--exclusive=user", false)] {
            let spec =
                BackendSpec { sbatch_args: own.split_whitespace().map(Into::into).collect(), ..Default::default() };
            assert_eq!(has_whole_node(&spec), expected, "{own}");
        }
    }
}
