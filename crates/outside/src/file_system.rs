//! Whether other machines may share a file system.

use std::io;
use std::path::Path;

/// By their `statfs` types. Sites have many kinds of shared file system, so any other is taken for one.
const LOCAL_FILE_SYSTEMS: [u32; 19] = [
    0xef53,      // ext2, ext3 and ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x2fc1_2fc1, // ZFS
    0xf2f5_2010, // F2FS
    0xca45_1a4e, // bcachefs
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
    0x794c_7630, // overlay
    0x6175_6673, // aufs
    0xf15f,      // eCryptfs
    0x3153_464a, // JFS
    0x5265_4973, // ReiserFS
    0x3434,      // NILFS
    0x2405_1905, // UBIFS
    0x4d44,      // FAT
    0x2011_bab0, // exFAT
    0x5346_544e, // NTFS
    0x7366_746e, // NTFS, by the ntfs3 driver
];

/// There, locks and inotify may not reach the other machines.
pub fn is_on_network(path: &Path) -> io::Result<bool> {
    Ok(is_network_type(rustix::fs::statfs(path)?.f_type as u32))
}

fn is_network_type(magic: u32) -> bool {
    !LOCAL_FILE_SYSTEMS.contains(&magic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_that_is_not_known_to_be_local_is_on_the_network() {
        let (nfs, lustre, weka, kafs, fuse) = (0x6969, 0x0bd0_0bd0, 0x1803_1977, 0x6b41_4653, 0x6573_5546);
        assert!([nfs, lustre, weka, kafs, fuse, 0x1234_5678].into_iter().all(is_network_type));
        assert!(!is_on_network("/dev/shm".as_ref()).unwrap());
    }
}
