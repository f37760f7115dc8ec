//! The host's file systems, and which of them hold back writes in memory.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The major and minor number of a file system.
pub type Device = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// In memory, or read-only.
    NeedsNoSync,
    /// Local, so `statfs` answers at once.
    Disk,
    /// A cluster file system, which caches writes after a file is closed, and on which any call may hang.
    Cluster,
    /// Such as NFS and FUSE, which pass writes on when the file is closed.
    Other,
}

#[derive(Debug, PartialEq)]
pub struct MountEntry {
    pub point: PathBuf,
    pub device: Device,
    pub kind: Kind,
}

pub struct MountTable {
    table: File,
    pub all: Vec<MountEntry>,
}

impl MountTable {
    pub fn read() -> io::Result<Self> {
        let mut mounts = Self { table: File::open("/proc/self/mountinfo")?, all: Vec::new() };
        mounts.load().map(|()| mounts)
    }

    fn load(&mut self) -> io::Result<()> {
        let mut text = Vec::new();
        self.table.rewind().and_then(|()| self.table.read_to_end(&mut text))?;
        self.all = text.split(|byte| *byte == b'\n').filter_map(parse).collect();
        Ok(())
    }

    /// Says whether anything has been mounted or unmounted.
    pub fn refresh(&mut self) -> bool {
        poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], Some(&Timespec::default())) == Ok(1)
            && self.load().is_ok()
    }

    /// The mount that holds a path, which must have no link in it. Of mounts on one point, the last hides the others.
    pub fn holding(&self, path: &Path) -> Option<&MountEntry> {
        self.all.iter().filter(|mount| path.starts_with(&mount.point)).max_by_key(|mount| mount.point.as_os_str().len())
    }
}

/// A line as in proc_pid_mountinfo(5).
fn parse(line: &[u8]) -> Option<MountEntry> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let [_id, _parent, device, _root, point, options, rest @ ..] = &fields[..] else { return None };
    let [system, source, ..] = rest.split(|field| field == b"-").nth(1)? else { return None };
    let kind = match str::from_utf8(system).ok()? {
        _ if options.starts_with(b"ro") => Kind::NeedsNoSync,
        "tmpfs" | "ramfs" | "devtmpfs" | "rootfs" | "autofs" => Kind::NeedsNoSync,
        "lustre" | "gpfs" | "ceph" | "beegfs" | "wekafs" | "panfs" | "virtiofs" | "9p" | "fuseblk" | "gfs2"
        | "ocfs2" => Kind::Cluster,
        // The root of a container that the agent itself runs in.
        "overlay" if point == b"/" => Kind::Disk,
        "ext2" | "ext3" | "ext4" | "xfs" | "btrfs" | "zfs" | "f2fs" | "bcachefs" => Kind::Disk,
        other if source.starts_with(b"/dev/") && !other.starts_with("fuse") => Kind::Disk,
        _ => Kind::Other,
    };
    let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
    Some(MountEntry { point: unescape(point)?, device: (major.parse().ok()?, minor.parse().ok()?), kind })
}

/// Blanks and backslashes stand as a backslash and three octal digits.
fn unescape(text: &[u8]) -> Option<PathBuf> {
    let mut parts = text.split(|byte| *byte == b'\\');
    let mut path = parts.next()?.to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}

/// Whether the device holds ext4 with no journal.
pub fn lacks_journal((major, minor): Device) -> bool {
    let device = std::fs::read_link(format!("/sys/dev/block/{major}:{minor}")).unwrap_or_default();
    let journal = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default()).join("journal_task");
    std::fs::read_to_string(journal).is_ok_and(|task| task.trim() == "<none>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_mount_table_gives_its_point_and_kind() {
        let line = br"36 35 98:0 / /mnt/my\040disk rw,noatime shared:1 master:2 - ext4 /dev/sdb rw";
        assert_eq!(parse(line), Some(MountEntry { point: "/mnt/my disk".into(), device: (98, 0), kind: Kind::Disk }));
        for (rest, kind) in [
            ("ro - ext4 /dev/sdb ro", Kind::NeedsNoSync),
            ("rw - tmpfs /dev/shm rw", Kind::NeedsNoSync),
            ("rw - lustre 10.0.0.1@tcp:/fs rw", Kind::Cluster),
            ("rw - nfs4 files:/home rw", Kind::Other),
            ("rw - fuse.thing /dev/fuse rw", Kind::Other),
        ] {
            assert_eq!(parse(format!("1 1 0:9 / /a {rest}").as_bytes()).unwrap().kind, kind, "{rest}");
        }
    }
}
