//! The checks that ask the kernel.

use super::{Finding, Status};
use anyhow::{Context as _, Result};
use rustix::fs::StatVfsMountFlags;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use scalebox_model::{Amount, Enforcement, counted};
use scalebox_protocol::Home;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const GIB: u64 = 1 << 30;
const SLOW_SYNC: Duration = Duration::from_millis(20);
const SYNCS: usize = 7;
const LOCAL_ADVICE: &str = "for speed, set SCALEBOX_HOME to a local disk";

/// The facts, followed by each warning that applies.
fn with_warnings<const N: usize>(facts: String, warnings: [(bool, &str); N]) -> Finding {
    let warnings: Vec<_> = warnings.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
    let status = if warnings.is_empty() { Status::Ok } else { Status::Warning };
    (status, [vec![facts.as_str()], warnings].concat().join("; "))
}

fn or_failed(finding: Result<Finding>) -> Finding {
    finding.unwrap_or_else(|error| (Status::Failed, format!("{error:#}")))
}

pub fn system() -> Finding {
    let system = rustix::system::uname();
    // SAFETY: it gives a static string.
    let glibc = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
    let [node, kernel, machine, glibc] =
        [system.nodename(), system.release(), system.machine(), glibc].map(|text| text.to_string_lossy());
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64);
    (Status::Ok, format!("{node}: Linux {kernel} on {machine}, glibc {glibc}, {}", counted(cpus, "CPU")))
}

/// The home, and the nearest directory of its path that exists. The checks do not make the home.
fn find_home() -> Result<(PathBuf, PathBuf)> {
    let home = Home::from_env()?.0;
    let existing = home.ancestors().find(|path| path.exists()).unwrap_or(Path::new("/")).to_owned();
    Ok((home, existing))
}

fn trial_file(dir: &Path) -> Result<std::fs::File> {
    tempfile::tempfile_in(dir).with_context(|| format!("cannot write in {}", dir.display()))
}

/// As the last mount that holds the directory names it.
fn file_system_type(dir: &Path) -> Option<String> {
    let (dir, mounts) = (dir.canonicalize().ok()?, std::fs::read_to_string("/proc/self/mounts").ok()?);
    let mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let holding = mounts.filter(|fields| fields.len() > 2 && dir.starts_with(fields[1].replace("\\040", " ")));
    Some(holding.max_by_key(|fields| fields[1].len())?[2].into())
}

pub fn home() -> Finding {
    or_failed(find_home().and_then(|(home, dir)| {
        let advice = || format!("cannot lock a file in {}; set SCALEBOX_HOME to a local disk", dir.display());
        trial_file(&dir)?.try_lock().with_context(advice)?;
        let (space, kind) = (rustix::fs::statvfs(&dir)?, file_system_type(&dir).unwrap_or("a file system".into()));
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        let is_shared = scalebox_outside::is_on_network(&dir)?;
        let place = if is_shared { "which counts as a network file system" } else { "which is local" };
        Ok(with_warnings(
            format!("{} is on {kind}, {place}, with {} GiB free", home.display(), free / GIB),
            [
                (is_shared, "commands will work only on the machine that runs the server"),
                (["tmpfs", "ramfs"].contains(&kind.as_str()), "it is in memory, so a reboot loses all state"),
                (
                    space.f_flag.contains(StatVfsMountFlags::NOEXEC),
                    "it is mounted noexec, so tasks cannot call `scalebox`",
                ),
                (free < GIB, "it is nearly full"),
            ],
        ))
    }))
}

pub fn sync() -> Finding {
    or_failed(find_home().and_then(|(_, dir)| {
        let (mut file, began, mut times) = (trial_file(&dir)?, Instant::now(), Vec::new());
        while times.len() < SYNCS && (times.is_empty() || began.elapsed() < super::PATIENCE / 4) {
            let started = Instant::now();
            file.write_all(&[1; 4_096]).and_then(|()| file.sync_data()).context("cannot sync a file in the home")?;
            times.push(started.elapsed());
        }
        times.sort();
        let median = times[times.len() / 2];
        let facts = format!(
            "a write takes {:.2} ms to reach the disk, and each commit waits for one",
            median.as_secs_f64() * 1e3
        );
        Ok(with_warnings(facts, [(median > SLOW_SYNC, LOCAL_ADVICE)]))
    }))
}

pub fn limits() -> Finding {
    // Servers and agents raise their own limit on open files as far as they may.
    let files = getrlimit(Resource::Nofile).maximum;
    let [processes, cpu_seconds, address_space] =
        [Resource::Nproc, Resource::Cpu, Resource::As].map(|it| getrlimit(it).current);
    let shown = |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
    let mut facts = format!("open files {}, processes {}", shown(files), shown(processes));
    facts.extend(cpu_seconds.map(|seconds| format!(", CPU time {seconds} s")));
    facts.extend(address_space.map(|bytes| format!(", address space {} GiB", Amount::from_bytes(bytes))));
    let is_below = |limit: Option<u64>, least| limit.is_some_and(|limit| limit < least);
    with_warnings(
        facts,
        [
            (is_below(files, 4_096), "the server needs an open file for each host"),
            (is_below(processes, 512), "tasks may have to wait for room to start"),
            (cpu_seconds.is_some(), "a server is killed once it has used that CPU time"),
            (is_below(address_space, 4 * GIB), "a server may run out of address space"),
            (
                getrlimit(Resource::Locks).maximum.is_some(),
                "with a limit on file locks, the processes of a killed slot are not found",
            ),
        ],
    )
}

pub fn cgroups() -> Finding {
    // With no limit, cgroup v1 gives a number that is larger than any memory.
    let limit = scalebox_agent::memory_limit().filter(|bytes| *bytes < 1 << 60);
    let limit = limit.map(|bytes| format!("; all of your processes here may use {} GiB", Amount::from_bytes(bytes)));
    let (status, how) = match scalebox_agent::find_enforcement() {
        Enforcement::Measurement => (Status::Absent, "you may make none, so agents keep requests by measuring".into()),
        cgroups => (Status::Ok, format!("the kernel keeps slots within their requests, by {cgroups}")),
    };
    (status, how + &limit.unwrap_or_default())
}

/// A process with threads cannot enter a user namespace, so a child tries it.
pub fn namespaces() -> Finding {
    let mut child = Command::new("/bin/sh");
    // SAFETY: they are system calls, and no descriptor table is unshared.
    unsafe {
        child.pre_exec(|| {
            let with_user = |_| unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS);
            unshare_unsafe(UnshareFlags::NEWNS).or_else(with_user)?;
            // AppArmor may grant the namespace, and no rights in it.
            Ok(mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
        })
    };
    match child.stdin(Stdio::null()).status() {
        Ok(_) => (Status::Ok, "you may make them, as the stock image and rootless containers do".into()),
        Err(error) => (Status::Warning, format!("the stock image and rootless containers will not work: {error}")),
    }
}

pub fn gpus() -> Finding {
    match scalebox_agent::visible_gpus() {
        (0, _) => (Status::Absent, "neither nvidia-smi nor rocm-smi lists one that you may use here".into()),
        (count, model) => {
            (Status::Ok, format!("{}: {}", counted(count as u64, "GPU"), model.unwrap_or("of no known model".into())))
        }
    }
}
