//! What keeps a decision's cost flat as the cell grows.
//!
//! Hosts with equal rooms form one class. A class never changes: a host that changes moves to another. New classes go
//! on a log, and each need keeps a heap of the classes that it has scored and its place in the log, so it scores each
//! class once per epoch, and a need that fits nowhere looks only at what has changed since it last asked.

use crate::host::Room;
use crate::score::Score;
use crate::{CPU_AT, GPU_AT, MEMORY_AT, Shape};
use rustc_hash::{FxHashMap, FxHashSet};
use scalebox_model::HostId;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

/// Each decision earns this many scorings. A need that would overspend settles for the best of the oldest classes.
const SCORINGS_PER_DECISION: usize = 16;
const MOST_SAVED_SCORINGS: usize = 1 << 20;
/// Past this many cached scores, all are dropped.
const MOST_CACHED_SCORES: usize = 1 << 22;

pub(crate) struct Class {
    pub room: Room,
    /// The room's worth in this epoch, once a score has needed it.
    pub worth: Option<f64>,
    hosts: BTreeSet<HostId>,
    /// Its place in the order of creation; 0 once it has no host.
    serial: u64,
}

struct LogEntry {
    serial: u64,
    class: u32,
    /// Free CPU, memory and GPU, so that most classes are refused without a look at them. Negative once it has gone.
    free: [i64; 3],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Scored {
    score: Score,
    serial: u64,
    class: u32,
}

#[derive(Default)]
pub(crate) struct Ranking {
    best_first: BinaryHeap<Reverse<Scored>>,
    /// The newest serial that it has looked at.
    seen: u64,
}

/// A need by its address, and the rules by theirs if the ranking has them built in.
pub(crate) type RankingKey = (usize, Option<usize>);

#[derive(Default)]
pub(crate) struct Index {
    classes: Vec<Class>,
    unused: Vec<u32>,
    by_room: FxHashMap<Room, u32>,
    by_host: FxHashMap<HostId, u32>,
    log: Vec<LogEntry>,
    serials: u64,
    /// Hosts that may be in the wrong class.
    touched: FxHashSet<HostId>,
    /// Each with the shape that its key points into, so that the address is not used again.
    rankings: FxHashMap<RankingKey, (Shape, Ranking)>,
    cached_scores: usize,
    /// Scorings spent and not yet earned back.
    debt: usize,
}

impl Index {
    pub fn touch(&mut self, host: HostId) {
        self.touched.insert(host);
    }

    pub fn forget_scores(&mut self) {
        self.rankings.clear();
        self.cached_scores = 0;
        self.classes.iter_mut().for_each(|class| class.worth = None);
    }

    /// Moves every touched host to the class of its present room, or out if it has none.
    pub fn refresh(&mut self, room_of: impl Fn(HostId) -> Option<Room>) {
        let mut touched: Vec<HostId> = std::mem::take(&mut self.touched).into_iter().collect();
        touched.sort_unstable();
        for host in touched {
            let new = room_of(host).map(|room| self.class_of(room));
            let old = match new {
                Some(class) => {
                    self.classes[class as usize].hosts.insert(host);
                    self.by_host.insert(host, class)
                }
                None => self.by_host.remove(&host),
            };
            if let Some(old) = old.filter(|old| Some(*old) != new) {
                self.leave(old, host);
            }
        }
        if self.log.len() > self.by_room.len() * 5 / 4 + 64 {
            self.log.retain(|entry| entry.free[0] >= 0);
        }
    }

    fn class_of(&mut self, room: Room) -> u32 {
        if let Some(class) = self.by_room.get(&room) {
            return *class;
        }
        self.serials += 1;
        let free = [CPU_AT, MEMORY_AT, GPU_AT].map(|resource| room.free[resource]);
        let new = Class { room: room.clone(), worth: None, hosts: BTreeSet::new(), serial: self.serials };
        let class = self.unused.pop().unwrap_or(self.classes.len() as u32);
        match self.classes.get_mut(class as usize) {
            Some(place) => *place = new,
            None => self.classes.push(new),
        }
        self.log.push(LogEntry { serial: self.serials, class, free });
        self.by_room.insert(room, class);
        class
    }

    fn leave(&mut self, number: u32, host: HostId) {
        let class = &mut self.classes[number as usize];
        class.hosts.remove(&host);
        if class.hosts.is_empty() {
            let logged = self.log.partition_point(|entry| entry.serial < class.serial);
            self.log[logged].free[0] = -1;
            class.serial = 0;
            self.by_room.remove(&class.room);
            self.unused.push(number);
        }
    }

    /// The best host. `score` refuses or scores a class, and must give the same answer for this key all epoch;
    /// `allowed` may change its mind between calls.
    pub fn best(
        &mut self,
        key: RankingKey,
        shape: &Shape,
        mut score: impl FnMut(&mut Class) -> Option<Score>,
        allowed: impl Fn(&Room) -> bool,
    ) -> Option<HostId> {
        if self.cached_scores > MOST_CACHED_SCORES {
            self.forget_scores();
        }
        let Self { rankings, classes, log, .. } = self;
        let ranking = &mut rankings.entry(key).or_insert_with(|| (shape.clone(), Ranking::default())).1;
        let need = &shape.need;
        self.debt = self.debt.saturating_sub(SCORINGS_PER_DECISION);
        let wanted = [CPU_AT, MEMORY_AT, GPU_AT].map(|resource| need.amount(resource));
        let mut unseen = log[log.partition_point(|entry| entry.serial <= ranking.seen)..].iter();
        let mut passed_over = Vec::new();
        let found = loop {
            // A preference outweighs any score, so it is worth a look at every class.
            let mut budget = if need.prefer.is_empty() { MOST_SAVED_SCORINGS - self.debt } else { usize::MAX };
            budget = budget.max(SCORINGS_PER_DECISION);
            while budget > 0
                && let Some(entry) =
                    unseen.find(|entry| (0..3).fold(true, |all, at| all & (wanted[at] <= entry.free[at])))
            {
                ranking.seen = entry.serial;
                if let Some(score) = score(&mut classes[entry.class as usize]) {
                    ranking.best_first.push(Reverse(Scored { score, serial: entry.serial, class: entry.class }));
                    self.cached_scores += 1;
                    self.debt = (self.debt + 1).min(MOST_SAVED_SCORINGS);
                    budget -= 1;
                }
            }
            let found = ranking.first_allowed(classes, &allowed, &mut passed_over);
            if unseen.len() == 0 {
                ranking.seen = self.serials;
            }
            if found.is_some() || unseen.len() == 0 {
                break found;
            }
        };
        ranking.best_first.extend(passed_over);
        found
    }
}

impl Ranking {
    fn first_allowed(
        &mut self,
        classes: &[Class],
        allowed: impl Fn(&Room) -> bool,
        passed_over: &mut Vec<Reverse<Scored>>,
    ) -> Option<HostId> {
        loop {
            let Reverse(best) = *self.best_first.peek()?;
            let class = &classes[best.class as usize];
            if class.serial == best.serial {
                if allowed(&class.room) {
                    return class.hosts.first().copied();
                }
                passed_over.push(Reverse(best));
            }
            self.best_first.pop();
        }
    }
}
