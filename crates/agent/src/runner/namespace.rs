//! The stock image: the host's own files under a new root, with a container's paths added.

use crate::container::Mount;
use anyhow::Context;
use rustix::fs::StatVfsMountFlags as Has;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// While the new root is built, the host's root is here.
const HOST: &str = "/.host";
/// The host's own `/app` is hidden, since it would be taken for the module's code.
const HIDDEN: &str = "/app";

/// `mounts` has parents first.
pub fn enter(mounts: &[Mount]) -> anyhow::Result<()> {
    unshare().and_then(|()| start_new_root()).context(
        "the stock image needs user and mount namespaces, which this kernel forbids; remove base_image to run the \
         module as a plain process, name a real image, or allow them with sysctl (user.max_user_namespaces, \
         kernel.unprivileged_userns_clone, kernel.apparmor_restrict_unprivileged_userns)",
    )?;
    mirror_entries(Path::new("/"), mounts).context("cannot mirror the host's files")?;
    for mount in mounts {
        let (source, target) = (mount.source.display(), mount.target.display());
        bind(&on_host(&mount.source), &mount.target)
            .and_then(|()| if mount.is_read_only() { make_read_only(&mount.target) } else { Ok(()) })
            .with_context(|| format!("cannot mount {source} at {target}"))?;
    }
    mount::unmount(HOST, UnmountFlags::DETACH)?;
    Ok(fs::remove_dir(HOST)?)
}

fn unshare() -> io::Result<()> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    // SAFETY: the runner has one thread, and no descriptor table is unshared.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    // Root needs no user namespace, and would lose its access to other users' files in one.
    if unshare(UnshareFlags::NEWNS).is_err() {
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
        // Linux before 3.19 has no such file. Where it is needed, the write of `gid_map` fails without it.
        let _ = fs::write("/proc/self/setgroups", "deny");
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    Ok(mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Any directory serves to hold the new root for a moment: the pivot uncovers it again.
fn start_new_root() -> io::Result<()> {
    mount::mount("scalebox", "/tmp", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    let old_root = format!("/tmp{HOST}");
    fs::create_dir(&old_root)?;
    process::pivot_root("/tmp", old_root)?;
    std::env::set_current_dir("/")
}

fn on_host(path: &Path) -> PathBuf {
    Path::new(HOST).join(path.strip_prefix("/").unwrap_or(path))
}

/// Shows the host's entries of a directory. One that lacks a mount point is rebuilt entry by entry, so that the
/// mount point is not made on the host.
fn mirror_entries(directory: &Path, mounts: &[Mount]) -> io::Result<()> {
    let is_outermost = |mount: &&Mount| {
        !mounts.iter().any(|other| other.target != mount.target && mount.target.starts_with(&other.target))
    };
    let lacking = mounts.iter().filter(is_outermost).map(|mount| &mount.target);
    let lacking: Vec<_> = lacking.filter(|target| !on_host(target).exists()).collect();
    for entry in fs::read_dir(on_host(directory))? {
        let entry = entry?;
        let path = directory.join(entry.file_name());
        if path == Path::new(HIDDEN) || mounts.iter().any(|mount| mount.target == path) {
            continue;
        }
        if entry.file_type()?.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(entry.path())?, &path)?;
        } else if lacking.iter().any(|target| target.starts_with(&path)) {
            fs::create_dir(&path)?;
            mirror_entries(&path, mounts).or_else(ignore_denied)?;
        } else {
            bind(&entry.path(), &path).or_else(ignore_denied)?;
        }
    }
    Ok(())
}

/// What the user cannot read on the host is not missed inside.
fn ignore_denied(error: io::Error) -> io::Result<()> {
    if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) { Ok(()) } else { Err(error) }
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    if source.metadata()?.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::File::create(target)?;
    }
    Ok(mount::mount_bind_recursive(source, target)?)
}

/// A user namespace may not drop a mount's restrictions, so they are repeated.
fn make_read_only(target: &Path) -> io::Result<()> {
    let has = rustix::fs::statvfs(target)?.f_flag;
    let kept = [(Has::NOSUID, MountFlags::NOSUID), (Has::NODEV, MountFlags::NODEV), (Has::NOEXEC, MountFlags::NOEXEC)];
    let kept: MountFlags = kept.into_iter().filter(|(flag, _)| has.contains(*flag)).map(|(_, flag)| flag).collect();
    Ok(mount::mount_remount(target, kept | MountFlags::BIND | MountFlags::RDONLY, "")?)
}
