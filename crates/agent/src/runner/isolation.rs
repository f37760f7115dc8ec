//! Makes the runner's process what its tasks should inherit.

use super::{namespace, ulimits};
use crate::attributes::{attribute_setter, set_ulimits};
use crate::container::{PathMap, inside};
use crate::wire::{Isolation, RunnerConfig, SlotPaths};
use anyhow::Context;
use rustix::fs::{Gid, Mode, Uid};
use rustix::process;
use rustix::thread;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

/// Leaves the launcher's terminal and descriptors behind. Call it before any descriptor is opened.
pub fn detach() -> anyhow::Result<()> {
    // `setsid` fails for the leader of a process group, as in a container, which has no terminal to leave.
    let _ = process::setsid();
    process::set_child_subreaper(Some(process::getpid()))?;
    let open = std::fs::read_dir("/proc/self/fd").context("a slot needs /proc")?.flatten();
    let inherited: Vec<i32> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in inherited.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: this only sets a flag, and fails harmlessly for the listing's own descriptor, which is closed.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?)
}

/// Applies the submitter's attributes. Call it before the slot's resource limits are entered, which override them.
pub fn inherit(config: &RunnerConfig) {
    set_ulimits(&config.ulimits);
    ulimits::lift();
    config.process.iter().for_each(|process| attribute_setter(process)());
}

pub fn enter(config: &mut RunnerConfig) -> anyhow::Result<()> {
    config.mark.apply();
    match &config.isolation {
        Isolation::None => {}
        Isolation::Namespace(mounts) => namespace::enter(mounts)?,
        Isolation::Container { user, groups } => {
            add_functions(&config.paths.to_host);
            add_user(user, &config.paths);
            become_owner_of(&config.paths.slot_dir, groups).context("cannot become the agent's user")?;
            if !process::geteuid().is_root() && std::env::var_os("HOME").is_some_and(|home| home == "/root") {
                config.environment.platform.push(("HOME".into(), inside::WORK_DIR.into()));
            }
        }
    }
    process::umask(Mode::from_raw_mode(config.umask));
    match config.environment.time_zone() {
        // SAFETY: the runner has one thread. It reads times that name no zone as its tasks wrote them.
        Some(zone) => unsafe { std::env::set_var("TZ", zone) },
        // SAFETY: as above.
        None if config.environment.inherited.is_some() => unsafe { std::env::remove_var("TZ") },
        None => {}
    }
    let paths = &mut config.paths;
    // With no links in it, this can be compared with the paths that tasks name.
    paths.work_dir = paths.work_dir.canonicalize().context("cannot find WORK_DIR")?;
    Ok(())
}

/// Adds `functions.sh` at its fixed paths, but not over an image's own, in a read-only image or in a volume. `source
/// functions.sh` works even there.
fn add_functions(to_host: &PathMap) {
    for link in inside::FUNCTIONS.map(Path::new).into_iter().filter(|link| to_host.on_host(link).is_none()) {
        let _ = link.parent().map(std::fs::create_dir_all);
        let _ = symlink(Path::new(inside::TOOLS).join("share/functions.sh"), link);
    }
}

/// ssh, `whoami` and many libraries fail for a user whom the image does not list. A read-only image stays as it is.
fn add_user(name: &str, paths: &SlotPaths) -> Option<()> {
    let owner = paths.slot_dir.metadata().ok().filter(|owner| owner.uid() != 0)?;
    let path = std::fs::canonicalize("/etc/passwd").ok().filter(|path| paths.to_host.on_host(path).is_none())?;
    let (listed, id) = (std::fs::read_to_string(&path).ok()?, owner.uid().to_string());
    if listed.lines().any(|line| line.split(':').nth(2) == Some(&id)) {
        return None;
    }
    let line_end = if listed.is_empty() || listed.ends_with('\n') { "" } else { "\n" };
    let mut file = std::fs::File::options().append(true).open(path).ok()?;
    writeln!(file, "{line_end}{name}:x:{id}:{}::{}:/bin/sh", owner.gid(), inside::WORK_DIR).ok()
}

/// Becomes the owner of the slot's directory. Seen from inside, that is the right user with any engine: under a
/// rootless one it is root.
fn become_owner_of(slot_dir: &Path, groups: &[u32]) -> std::io::Result<()> {
    let owner = slot_dir.metadata()?;
    if !process::geteuid().is_root() || owner.uid() == 0 {
        return Ok(());
    }
    let added_by_command = process::getgroups()?.into_iter().filter(|group| !group.is_root());
    thread::set_thread_groups(&added_by_command.chain(groups.iter().map(|&id| Gid::from_raw(id))).collect::<Vec<_>>())?;
    thread::set_thread_gid(Gid::from_raw(groups.first().copied().unwrap_or(owner.gid())))?;
    thread::set_thread_uid(Uid::from_raw(owner.uid()))?;
    // The image's `sudo` or `su` would give root back, and with it the host's files.
    thread::set_no_new_privs(true)?;
    // A change of user hides the process's own /proc entries from it.
    Ok(process::set_dumpable_behavior(process::DumpableBehavior::Dumpable)?)
}
