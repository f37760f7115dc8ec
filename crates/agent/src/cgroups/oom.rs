//! The processes that the kernel has killed for memory in a cgroup, and whose fault that was.

use super::OwnCgroup;
use scalebox_model::Cause;
use std::fs;
use std::path::PathBuf;

const V2_COUNTS: &str = "memory.events";
const V1_COUNTS: &str = "memory.oom_control";

/// Why a slot's work was stopped, if it was for memory.
pub fn memory_reason(cause: Cause) -> Option<&'static str> {
    match cause {
        Cause::OutOfMemory => {
            Some("it ran out of memory: it needs more than its slot_req.mem_gb, which --mem also sets")
        }
        Cause::Preempted => Some("it is best-effort, and its host ran short of memory"),
        _ => None,
    }
}

pub struct OomKills {
    counts: PathBuf,
    is_best_effort: bool,
    seen: u64,
}

impl OomKills {
    /// Watches this process's own cgroup.
    pub fn watch(is_best_effort: bool) -> Option<Self> {
        Self::watch_in(&[OwnCgroup::find("memory")?.dir], is_best_effort)
    }

    /// Watches whichever of these cgroups has the memory controller.
    pub fn watch_in(dirs: &[PathBuf], is_best_effort: bool) -> Option<Self> {
        let mut files = dirs.iter().flat_map(|dir| [V2_COUNTS, V1_COUNTS].map(|name| dir.join(name)));
        let mut kills = Self { counts: files.find(|file| file.exists())?, is_best_effort, seen: 0 };
        kills.take();
        Some(kills)
    }

    /// What the kills since the last [`Self::take`] mean for the slot's work, if there were any.
    pub fn peek(&self) -> Option<Cause> {
        (self.count("oom_kill") > self.seen).then(|| self.cause())
    }

    pub fn take(&mut self) -> Option<Cause> {
        let kills = self.count("oom_kill");
        (kills > std::mem::replace(&mut self.seen, kills)).then(|| self.cause())
    }

    /// The count includes kills for a shortage outside the cgroup, in which best-effort work is picked first.
    fn cause(&self) -> Cause {
        if self.is_best_effort && !self.has_reached_limit() { Cause::Preempted } else { Cause::OutOfMemory }
    }

    fn has_reached_limit(&self) -> bool {
        if self.counts.ends_with(V2_COUNTS) {
            return self.count("oom") > 0;
        }
        let bytes = |name| fs::read_to_string(self.counts.with_file_name(name)).ok()?.trim().parse::<u64>().ok();
        let peak_and_limit = bytes("memory.max_usage_in_bytes").zip(bytes("memory.limit_in_bytes"));
        peak_and_limit.is_none_or(|(peak, limit)| peak >= limit - limit / 10)
    }

    fn count(&self, name: &str) -> u64 {
        let text = fs::read_to_string(&self.counts).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the files' contents mean for guaranteed and for best-effort work.
    fn causes(files: &[(&str, &str)]) -> [Option<Cause>; 2] {
        [false, true].map(|is_best_effort| {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(files[0].0), "").unwrap();
            let mut kills = OomKills::watch_in(&[dir.path().into()], is_best_effort).unwrap();
            files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
            let cause = kills.take();
            assert_eq!(kills.peek(), None);
            cause
        })
    }

    #[test]
    fn best_effort_work_that_is_killed_within_its_limit_is_preempted() {
        let (own, outside) = (Some(Cause::OutOfMemory), Some(Cause::Preempted));
        assert_eq!(causes(&[(V2_COUNTS, "max 9\noom 0\noom_kill 0\n")]), [None, None]);
        assert_eq!(causes(&[(V2_COUNTS, "max 9\noom 1\noom_kill 1\n")]), [own, own]);
        assert_eq!(causes(&[(V2_COUNTS, "max 0\noom 0\noom_kill 1\n")]), [own, outside]);
        let v1 = |peak| {
            let counts = (V1_COUNTS, "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n");
            causes(&[counts, ("memory.limit_in_bytes", "8192000\n"), ("memory.max_usage_in_bytes", peak)])
        };
        assert_eq!((v1("8192000\n"), v1("4096\n")), ([own, own], [own, outside]));
    }
}
