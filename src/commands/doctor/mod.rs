//! `doctor`: what will work on this machine, or with a cluster's batch system.

mod cluster;
mod machine;
mod tools;

use super::seconds;
use crate::context::Context;
use crate::exit::Exit;
use crate::listing::Format;
use crate::output;
use anyhow::Result;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

/// All checks of the machine run at once, and one that hangs is reported after this long.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
pub struct Doctor {
    /// Submit one job to this cluster's batch system, run a task in it, and give it back
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// How long to wait for the job and its task
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "600", requires = "cluster")]
    timeout: Duration,
}

scalebox_model::words! {
    pub enum Status {
        Ok = "ok",
        /// It is not here, and only some apps need it.
        Absent = "absent",
        /// Some apps will not work, or will be slow.
        Warning = "warning",
        Failed = "failed",
    }
}

type Finding = (Status, String);
type Check = fn() -> Finding;

const CHECKS: &[(&str, Check)] = &[
    ("system", machine::system),
    ("home", machine::home),
    ("sync", machine::sync),
    ("limits", machine::limits),
    ("cgroups", machine::cgroups),
    ("namespaces", machine::namespaces),
    ("docker", || tools::engine("docker")),
    ("podman", || tools::engine("podman")),
    ("apptainer", tools::apptainer),
    ("gpus", machine::gpus),
    ("slurm", || {
        tools::batch_system(
            &["sbatch", "scancel", "scontrol", "sinfo"],
            &["squeue", "--noheader", "--name=scalebox-doctor"],
        )
    }),
    ("qsub", || tools::batch_system(&["qsub", "qdel"], &["qstat", "-u", &tools::user_name()])),
    ("lsf", || tools::batch_system(&["bsub", "bjobs", "bkill"], &["lsid"])),
    ("htcondor", || tools::batch_system(&["condor_submit", "condor_rm"], &["condor_q", "-totals"])),
    ("logout", tools::logout),
];

/// Prints each finding as it comes.
struct Findings {
    format: Format,
    has_failed: bool,
}

impl Findings {
    fn add(&mut self, check: &str, (status, detail): Finding) -> Result<()> {
        self.has_failed |= status == Status::Failed;
        match self.format {
            Format::Json => output::json(&serde_json::json!({"check": check, "status": status, "detail": detail})),
            Format::Plain(_) => output::line(format_args!("{:8} {check:11} {detail}", status.word())),
        }
    }
}

impl Doctor {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let mut findings = Findings { format: context.format(), has_failed: false };
        match &self.cluster {
            Some(name) => cluster::try_out(name, self.timeout, context, &mut findings)?,
            None => check_machine(&mut findings)?,
        }
        if findings.has_failed { Err(Exit::FAILED.into()) } else { Ok(()) }
    }
}

fn check_machine(findings: &mut Findings) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let start = |&(name, check): &(&'static str, Check)| {
        let (sender, answer) = channel();
        // A login node may allow few threads, and then the checks take turns.
        scalebox_outside::start_thread(move || drop(sender.send(check())));
        (name, answer)
    };
    for (name, answer) in Vec::from_iter(CHECKS.iter().map(start)) {
        let hung = |_| (Status::Warning, format!("no answer in {} s", PATIENCE.as_secs()));
        findings
            .add(name, answer.recv_timeout(deadline.saturating_duration_since(Instant::now())).unwrap_or_else(hung))?;
    }
    Ok(())
}
