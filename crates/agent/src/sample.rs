//! One measurement of the host and of its agent's slots, from `/proc`.

use crate::discovery::memory_field;
use crate::processes::{Mark, marked_processes};
use rustix::process::Pid;
use std::fs;
use std::time::{Duration, Instant};

pub struct Sample {
    pub at: Instant,
    /// The CPU time that taking the sample cost.
    pub took: Duration,
    /// CPU time spent on the agent's cores since the machine started, by anyone.
    pub busy: Duration,
    pub memory_bytes: u64,
    pub available_bytes: u64,
    processes: Vec<ProcessSample>,
}

pub struct ProcessSample {
    pub pid: Pid,
    pub parent: Option<Pid>,
    mark: Mark,
    /// Includes the time of the children that the process has collected, so a slot's sum never falls.
    pub cpu: Duration,
    /// The memory that the process has written to, without the files that it maps, which the kernel can drop.
    pub memory_bytes: u64,
}

fn ticks(count: u64) -> Duration {
    Duration::from_secs_f64(count as f64 / rustix::param::clock_ticks_per_second() as f64)
}

pub fn thread_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl ProcessSample {
    fn read(pid: Pid, mark: Mark) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The program's name comes first, in brackets, and may hold any byte.
        let fields: Vec<_> =
            str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace().collect();
        let cpu = ticks(fields.get(11..15)?.iter().filter_map(|field| field.parse::<u64>().ok()).sum());
        let memory_bytes = written_bytes(&read_process_file(pid, "status")?);
        Some(Self { pid, parent: Pid::from_raw(fields[1].parse().ok()?), mark, cpu, memory_bytes })
    }
}

pub fn read_process_file(pid: Pid, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).ok()?).into_owned())
}

/// The process's memory with shared pages divided among the processes that share them. It is slow to read.
pub fn own_share_bytes(pid: Pid) -> Option<u64> {
    let rollup = read_process_file(pid, "smaps_rollup");
    let summed = rollup.and_then(|rollup| sum_of_fields(&rollup, ["Pss_Anon", "Pss_Shmem"]));
    summed.or_else(|| Some(share_of_mappings(&read_process_file(pid, "smaps")?)))
}

/// The machine's memory in all, and what it could give out without swapping.
pub fn machine_memory() -> (u64, u64) {
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    // Linux before 3.14 does not estimate it.
    let available = memory_field(&memory, "MemAvailable")
        .or_else(|| sum_of_fields(&memory, ["MemFree", "Active(file)", "Inactive(file)", "SReclaimable"]));
    (memory_field(&memory, "MemTotal").unwrap_or(0), available.unwrap_or(u64::MAX))
}

fn sum_of_fields<const N: usize>(text: &str, names: [&str; N]) -> Option<u64> {
    names.iter().map(|name| memory_field(text, name)).sum()
}

/// Linux before 4.5 gives only the whole, with mapped files. A slot that is past its limit by that is measured again.
pub fn written_bytes(status: &str) -> u64 {
    sum_of_fields(status, ["RssAnon", "RssShmem"]).or_else(|| memory_field(status, "VmRSS")).unwrap_or(0)
}

/// The same as `Pss_Anon` and `Pss_Shmem`, which Linux has only since 5.3, from the list of a process's mappings.
fn share_of_mappings(smaps: &str) -> u64 {
    const SHARED_MEMORY: [&str; 4] = ["/dev/zero", "/dev/shm/", "/SYSV", "/memfd:"];
    let (mut total, mut share, mut is_shared_memory) = (0, 0, false);
    for line in smaps.lines() {
        if line.split(' ').next().is_some_and(|word| !word.ends_with(':')) {
            let path = line.split_whitespace().nth(5).unwrap_or_default();
            is_shared_memory = SHARED_MEMORY.iter().any(|start| path.starts_with(start));
        } else if let Some(bytes) = memory_field(line, "Pss") {
            share = bytes;
        } else if let Some(anonymous) = memory_field(line, "Anonymous") {
            total += if is_shared_memory { share } else { share.min(anonymous) };
        }
    }
    total
}

impl Sample {
    /// A slot that seems to have more memory than `exact_above` names for it is measured again, exactly.
    pub fn take(agent: Mark, cores: &[usize], exact_above: &[(Mark, u64)]) -> Self {
        let started = thread_time();
        let own = marked_processes().filter(|(_, mark)| mark.same_agent(agent));
        let (memory_bytes, available_bytes) = machine_memory();
        let mut sample = Self {
            processes: own.filter_map(|(pid, mark)| ProcessSample::read(pid, mark)).collect(),
            at: Instant::now(),
            took: Duration::ZERO,
            busy: busy_time(cores),
            memory_bytes,
            available_bytes,
        };
        for (slot, limit) in exact_above {
            if sample.memory_of(*slot) > *limit {
                let processes = sample.processes.iter_mut().filter(|process| process.mark.same_slot(*slot));
                for process in processes {
                    process.memory_bytes = own_share_bytes(process.pid).unwrap_or(process.memory_bytes);
                }
            }
        }
        Self { took: thread_time() - started, ..sample }
    }

    pub fn processes_of(&self, slot: Mark) -> impl Iterator<Item = &ProcessSample> {
        self.processes.iter().filter(move |process| process.mark.same_slot(slot))
    }

    pub fn memory_of(&self, slot: Mark) -> u64 {
        self.processes_of(slot).map(|process| process.memory_bytes).sum()
    }

    pub fn cpu_of(&self, slot: Mark) -> Duration {
        self.processes_of(slot).map(|process| process.cpu).sum()
    }
}

fn busy_time(cores: &[usize]) -> Duration {
    /// User, nice, system, irq and softirq.
    const BUSY_COLUMNS: [usize; 5] = [0, 1, 2, 5, 6];
    let busy = |line: &str| {
        let (core, columns) = line.strip_prefix("cpu")?.split_once(' ')?;
        let columns: Vec<u64> = columns.split(' ').filter_map(|count| count.parse().ok()).collect();
        cores.contains(&core.parse().ok()?).then(|| BUSY_COLUMNS.iter().filter_map(|at| columns.get(*at)).sum::<u64>())
    };
    ticks(fs::read_to_string("/proc/stat").unwrap_or_default().lines().filter_map(busy).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_counts_pages_that_workers_share_once_and_mapped_files_not_at_all() {
        let mapping = |path: &str, [rss, pss, anonymous]: [u64; 3]| {
            format!(
                "7f00-7f80 rw-p 00000000 08:01 7  {path}\nRss: {rss} kB\nPss: {pss} kB\nAnonymous: {anonymous} kB\n"
            )
        };
        let smaps = [
            mapping("[heap]", [1_700, 100, 1_700]),
            mapping("/data/genome one.fa", [9_000, 9_000, 0]),
            mapping("/usr/lib/libc.so", [50, 30, 4]),
            mapping("/dev/shm/batch", [340, 20, 0]),
        ];
        assert_eq!(share_of_mappings(&smaps.concat()), 124 << 10);
        assert_eq!(written_bytes("VmRSS: 9 kB\n"), 9 << 10);
        assert_eq!(written_bytes("VmRSS: 9 kB\nRssAnon: 2 kB\nRssShmem: 1 kB\n"), 3 << 10);
    }
}
