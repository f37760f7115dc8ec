//! Finding damage in SQLite's write-ahead log. SQLite itself takes the first bad frame for the end of the log, and
//! drops every later commit without a word. The format is described at the top of its `wal.c`.

use crate::SqliteFile;
use scalebox_engine::{StoreError, Stored};
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;
/// Its lowest bit says whether checksums read big-endian words.
const MAGIC: u32 = 0x377f_0682;

type Checksum = [u32; 2];
/// Changes whenever the log starts again from its beginning.
type Salt = [u32; 2];

impl SqliteFile {
    /// Refuses a store whose log has lost commits, and changes nothing. Call it before the process has a connection
    /// to the store: closing a file drops the process's locks on it.
    pub fn check_log(&self) -> Stored<()> {
        let unreadable = |error| StoreError(format!("it cannot be read with its log: {error}"));
        let store = self.path.canonicalize().map_err(unreadable)?;
        let (log, index) = (side_file(&store, "-wal"), side_file(&store, "-shm"));
        let Some(page_bytes) = page_size(&store).map_err(unreadable)? else { return Ok(()) };
        let found = Scan::of(&log, page_bytes).map_err(unreadable)?;
        let indexed = Index::read(&index).map_err(unreadable)?;
        let fault = match &found {
            Some(scan) if scan.has_later_commits => "is damaged",
            _ if !indexed.is_some_and(|index| index.knows_more_than(found.as_ref())) => return Ok(()),
            Some(_) => "is damaged or cut short",
            None => "is missing",
        };
        let kept_bytes = found.map_or(0, |scan| scan.committed_bytes(page_bytes));
        Err(StoreError(format!(
            "it is damaged: its log {} {fault}, so changes that were acknowledged are lost. Nothing has been touched. \
             Move the store and its -wal and -shm files aside, and restore a backup. Or, to go on without those \
             changes, keep a copy of these files and run: truncate -cs {kept_bytes} {} && rm -f {}",
            log.display(),
            quoted(&log),
            quoted(&index),
        )))
    }
}

fn side_file(store: &Path, ending: &str) -> PathBuf {
    let mut path = store.as_os_str().to_owned();
    path.push(ending);
    path.into()
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

fn open(path: &Path) -> io::Result<Option<File>> {
    File::open(path).map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

/// Says whether the input had enough left.
fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match input.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        result => result.map(|()| true),
    }
}

fn words<const N: usize>(bytes: &[u8], read: fn([u8; 4]) -> u32) -> [u32; N] {
    std::array::from_fn(|index| read(bytes.as_chunks().0[index]))
}

fn checksum([mut first, mut second]: Checksum, bytes: &[u8], read: fn([u8; 4]) -> u32) -> Checksum {
    for [one, other] in bytes.as_chunks().0.as_chunks().0 {
        first = first.wrapping_add(read(*one)).wrapping_add(second);
        second = second.wrapping_add(read(*other)).wrapping_add(first);
    }
    [first, second]
}

/// None unless the file is a database that keeps a log.
fn page_size(store: &Path) -> io::Result<Option<usize>> {
    let mut header = [0; 20];
    let keeps_log = fill(&mut File::open(store)?, &mut header)? && header.starts_with(b"SQLite format 3\0");
    let bytes = match u16::from_be_bytes([header[16], header[17]]) {
        1 => 1 << 16,
        bytes => usize::from(bytes),
    };
    Ok((keeps_log && header[18] == 2).then_some(bytes))
}

#[derive(Default)]
struct Scan {
    is_empty: bool,
    /// None if the header is bad.
    salt: Option<Salt>,
    /// The frames that SQLite would keep.
    committed: u32,
    has_later_commits: bool,
}

impl Scan {
    /// A power loss may leave any part of the last transaction unwritten, its commit frame or not, and older frames
    /// lie beyond it. But a transaction begins only once the one before it is synced. So beyond the first bad frame, a
    /// frame whose checksum continues from a commit frame proves that the commit had been on the disk.
    fn of(log: &Path, page_bytes: usize) -> io::Result<Option<Self>> {
        let Some(file) = open(log)? else { return Ok(None) };
        let mut scan = Self { is_empty: file.metadata()?.len() == 0, ..Self::default() };
        let (mut input, mut header) = (BufReader::with_capacity(1 << 20, file), [0; HEADER_BYTES]);
        fill(&mut input, &mut header)?;
        let [magic, _version, _page_bytes, _round, salt @ .., first, second] = words::<8>(&header, u32::from_be_bytes);
        let read = if magic == MAGIC { u32::from_le_bytes } else { u32::from_be_bytes };
        let mut is_intact = magic & !1 == MAGIC && checksum([0, 0], &header[..24], read) == [first, second];
        // SQLite writes in the order of its machine.
        let read = if is_intact { read } else { u32::from_ne_bytes };
        scan.salt = is_intact.then_some(salt);

        let (mut previous_sum, mut follows_lost_commit) = ([first, second], false);
        let mut frame = vec![0; FRAME_HEADER_BYTES + page_bytes];
        for number in 1.. {
            if !fill(&mut input, &mut frame)? {
                break;
            }
            let [page, pages_after_commit, salt @ .., first, second] = words::<6>(&frame, u32::from_be_bytes);
            let is_current = page != 0 && scan.salt.is_none_or(|current| current == salt);
            let sum = || checksum(checksum(previous_sum, &frame[..8], read), &frame[FRAME_HEADER_BYTES..], read);
            let continues = is_current && (is_intact || follows_lost_commit) && sum() == [first, second];
            scan.has_later_commits |= continues && follows_lost_commit;
            is_intact &= continues;
            let is_commit = is_current && pages_after_commit != 0;
            if is_intact && is_commit {
                scan.committed = number;
            }
            (previous_sum, follows_lost_commit) = ([first, second], is_commit && !is_intact);
        }
        Ok(Some(scan))
    }

    fn committed_bytes(&self, page_bytes: usize) -> usize {
        match self.committed as usize {
            0 => 0,
            frames => HEADER_BYTES + frames * (FRAME_HEADER_BYTES + page_bytes),
        }
    }
}

/// The header of the `-shm` file that a server which did not stop has left. SQLite writes it after each commit's
/// sync, and never syncs it, so it may be behind the log but never ahead.
struct Index {
    salt: Salt,
    committed: u32,
    /// The frames that are in the store's own file too.
    copied: u32,
    is_of_this_boot: bool,
}

impl Index {
    fn read(path: &Path) -> io::Result<Option<Self>> {
        let (Some(mut file), mut bytes) = (open(path)?, [0; 100]) else { return Ok(None) };
        let is_whole = fill(&mut file, &mut bytes)? && bytes[..48] == bytes[48..96];
        let [.., committed, _, _, _, _, _, first, second] = words::<12>(&bytes, u32::from_ne_bytes);
        let is_valid = is_whole && checksum([0, 0], &bytes[..40], u32::from_ne_bytes) == [first, second];
        let is_of_this_boot = file.metadata()?.modified()? > SystemTime::now() - uptime()?;
        let ([copied], salt) = (words(&bytes[96..], u32::from_ne_bytes), words(&bytes[32..], u32::from_be_bytes));
        Ok(is_valid.then_some(Self { salt, committed, copied, is_of_this_boot }))
    }

    fn knows_more_than(&self, log: Option<&Scan>) -> bool {
        match log {
            Some(Scan { salt: Some(salt), committed, .. }) => *salt == self.salt && *committed < self.committed,
            // A checkpoint empties the log, and a power loss may then leave the index from before it.
            Some(Scan { is_empty: true, .. }) if !self.is_of_this_boot => false,
            _ => self.copied < self.committed,
        }
    }
}

fn uptime() -> io::Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec`.
    match unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) } {
        0 => Ok(Duration::from_secs(time.tv_sec as u64)),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rusqlite::Connection;

    const FRAME_BYTES: usize = FRAME_HEADER_BYTES + 4096;

    /// A database that is kept open, as by a server, and copies of its files as a crash would leave them.
    struct Bench {
        directory: tempfile::TempDir,
        database: Connection,
    }

    impl Bench {
        fn new() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let database = Connection::open(directory.path().join("live")).unwrap();
            database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA cache_size = 2; CREATE TABLE t (b)").unwrap();
            Self { directory, database }
        }

        /// Each takes several frames. Gives the length of the log before the last.
        fn commit(&self, transactions: usize) -> usize {
            let insert = |_| (self.file("-wal").len(), self.run("INSERT INTO t VALUES (randomblob(20000))")).0;
            (0..transactions).map(insert).fold(0, |_, length| length)
        }

        fn run(&self, sql: &str) {
            self.database.execute_batch(sql).unwrap();
        }

        fn file(&self, ending: &str) -> Vec<u8> {
            std::fs::read(self.directory.path().join(format!("live{ending}"))).unwrap()
        }

        fn accepts(&self, log: Option<&[u8]>, index: Option<&[u8]>) -> bool {
            let copy = tempfile::tempdir().unwrap();
            for (ending, bytes) in [("", Some(&self.file("")[..])), ("-wal", log), ("-shm", index)] {
                bytes.inspect(|bytes| std::fs::write(copy.path().join(format!("copy{ending}")), bytes).unwrap());
            }
            SqliteFile { path: copy.path().join("copy"), exclusive: false }.check_log().is_ok()
        }
    }

    fn flipped(log: &[u8], offset: usize) -> Vec<u8> {
        let mut log = log.to_vec();
        log[offset] ^= 1;
        log
    }

    #[test]
    fn damage_before_the_last_transaction_is_refused_and_any_tear_within_it_is_not() {
        let bench = Bench::new();
        let last = bench.commit(4);
        let log = bench.file("-wal");
        assert!(bench.accepts(Some(&log), None));
        for offset in (0..HEADER_BYTES).chain((HEADER_BYTES + 100..last).step_by(FRAME_BYTES)) {
            assert!(!bench.accepts(Some(&flipped(&log, offset)), None), "at {offset}");
        }
        for offset in (last..log.len()).step_by(512) {
            let mut torn = log.clone();
            torn[offset..log.len().min(offset + 512)].fill(0);
            assert!(bench.accepts(Some(&torn), None) && bench.accepts(Some(&log[..offset]), None), "at {offset}");
        }
    }

    #[test]
    fn frames_of_an_earlier_round_or_of_a_rollback_are_no_damage() {
        let bench = Bench::new();
        bench.commit(20);
        let old_index = bench.file("-shm");
        bench.run("PRAGMA wal_checkpoint(RESTART)");
        bench.commit(2);
        bench.run("BEGIN; INSERT INTO t VALUES (randomblob(200000)); ROLLBACK");
        bench.commit(1);
        let log = bench.file("-wal");
        assert!(bench.accepts(Some(&log), Some(&bench.file("-shm"))) && bench.accepts(Some(&log), Some(&old_index)));
        assert!(!bench.accepts(Some(&flipped(&log, FRAME_BYTES)), None));
    }

    #[test]
    fn the_index_tells_of_a_log_that_has_lost_its_end() {
        let bench = Bench::new();
        let last = bench.commit(3);
        let (log, index) = (bench.file("-wal"), bench.file("-shm"));
        for lacking in [None, Some(&log[..0]), Some(&log[..last]), Some(&flipped(&log, last + 100))] {
            assert!(!bench.accepts(lacking, Some(&index)));
        }
        bench.run("PRAGMA wal_checkpoint(TRUNCATE)");
        assert!(bench.accepts(Some(&[]), Some(&bench.file("-shm"))) && bench.accepts(None, Some(&bench.file("-shm"))));
    }
}
