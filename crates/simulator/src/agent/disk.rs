//! A model agent's scratch disk. Each app has a quota of its own, and a vtask has either written half of what its head
//! reserves, or nothing.

use super::Agent;
use crate::checks::{Check, Checked, ensure};
use crate::network::Network;
use scalebox_engine::Micros;
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeMap;

pub const VTASK_BYTES: u64 = 2;
const WRITTEN_BYTES: u64 = 1;

#[derive(Default)]
pub struct Disk {
    /// From this time on someone else's files fill it, until the operator removes them.
    pub fills_at: Option<Micros>,
    vtasks: BTreeMap<VtaskDir, Claim>,
    /// The slots whose gates are closed, each with the vtask that has asked and its quota.
    closed: BTreeMap<RunnerId, (VtaskDir, u64, Wait)>,
}

#[derive(Default)]
struct Claim {
    space: VtaskSpace,
    /// The quota under which its head was admitted.
    quota: Option<u64>,
    is_evicted: bool,
    has_told_shortage: bool,
}

enum Verdict {
    Open,
    Closed(Wait),
    Pending,
    Evict(Vec<VtaskDir>),
}

impl Disk {
    pub fn is_full(&self, now: Micros) -> bool {
        self.fills_at.is_some_and(|time| time <= now)
    }

    pub fn set_space(&mut self, dir: VtaskDir, space: VtaskSpace) {
        let claim = self.vtasks.entry(dir).or_default();
        *claim = Claim { space, quota: claim.quota, ..Claim::default() };
    }

    pub fn forget(&mut self, is_gone: impl Fn(&VtaskDir) -> bool) {
        self.vtasks.retain(|dir, _| !is_gone(dir));
    }
}

impl Agent {
    /// For a `Hello`, at which the server takes every gate to be open.
    pub(super) fn list_vtask_dirs(&mut self) -> Vec<VtaskDir> {
        self.disk.closed.clear();
        self.vtask_dirs.keys().for_each(|dir| _ = self.disk.vtasks.entry(*dir).or_default());
        self.disk.vtasks.keys().copied().collect()
    }

    /// Whether it has shut the gate of one of the app's heads for this reason.
    pub fn holds_back_heads(&self, app: AppId, reason: &Wait) -> bool {
        let is_head = |runner| self.process.slots.get(runner).is_some_and(|slot| slot.spec.is_head);
        self.disk.closed.iter().any(|(runner, (dir, _, told))| dir.app == app && told == reason && is_head(runner))
    }

    fn judge(&self, now: Micros, own: VtaskDir, quota: u64, is_resuming: bool) -> Verdict {
        let has_files = |dir: &VtaskDir| self.vtask_dirs.get(dir).is_some_and(|files| !files.is_empty());
        let (mut holders, mut kept, mut waiting) = (SpaceHolders::default(), Vec::new(), Vec::new());
        let (mut taken, mut is_stuck) = (if self.disk.is_full(now) { quota } else { 0 }, true);
        let others =
            self.disk.vtasks.iter().filter(|(dir, claim)| dir.app == own.app && **dir != own && claim.quota.is_some());
        for (&dir, claim) in others {
            match claim.space {
                VtaskSpace::Resuming if is_resuming => waiting.extend(has_files(&dir).then_some(dir)),
                VtaskSpace::Unreserved => waiting.extend(has_files(&dir).then_some(dir)),
                VtaskSpace::Kept(since) => kept.extend(has_files(&dir).then_some((since, dir))),
                VtaskSpace::Reserved | VtaskSpace::Resuming => {
                    (taken, is_stuck) = (taken + VTASK_BYTES, false);
                    holders.unfinished.add(dir.app, dir.vtask, WRITTEN_BYTES);
                }
            }
        }
        kept.sort();
        taken += (kept.len() + waiting.len()) as u64 * WRITTEN_BYTES;
        let lacking = (taken + VTASK_BYTES).saturating_sub(quota).div_ceil(WRITTEN_BYTES) as usize;
        let victims = kept.into_iter().map(|(_, dir)| dir).chain(waiting.into_iter().rev().filter(|_| is_stuck));
        match Vec::from_iter(victims.take(lacking)) {
            _ if lacking == 0 => Verdict::Open,
            _ if self.disk.vtasks.values().any(|claim| claim.is_evicted) => Verdict::Pending,
            victims if victims.len() == lacking => Verdict::Evict(victims),
            _ if is_resuming && is_stuck => Verdict::Evict(vec![own]),
            _ => Verdict::Closed(quota_wait(quota, holders)),
        }
    }

    fn evict(&mut self, net: &mut Network, victims: Vec<VtaskDir>) {
        net.count("files give way to waiting work");
        victims.iter().for_each(|dir| self.disk.vtasks.entry(*dir).or_default().is_evicted = true);
        self.send(net, FromAgent::Evict(victims));
    }

    /// For the slot's next task. A head reserves, and a later stage is held only by a full disk.
    pub(super) fn passes_quota(&mut self, net: &mut Network, runner: RunnerId) -> Checked<bool> {
        let slot = &self.process.slots[&runner];
        let (Some(limit), Some(dir)) = (slot.spec.launch.disk.dir_quota.first(), slot.waiting[0][0].vtask_dir) else {
            return Ok(true);
        };
        let (quota, is_head) = (limit.gb.parse().expect("a whole number"), slot.spec.is_head);
        let space = self.disk.vtasks.get(&dir).map(|claim| claim.space);
        let has_stopped = matches!(space, Some(VtaskSpace::Kept(_) | VtaskSpace::Resuming));
        ensure!(!has_stopped || is_head, Check::Placed, "a member of {dir:?} comes while its space is {space:?}");
        let verdict = match is_head {
            true => self.judge(net.now, dir, quota, false),
            false if self.disk.is_full(net.now) => Verdict::Closed(quota_wait(quota, SpaceHolders::default())),
            false => return Ok(true),
        };
        match verdict {
            Verdict::Open => {
                self.disk
                    .vtasks
                    .insert(dir, Claim { space: VtaskSpace::Reserved, quota: Some(quota), ..Claim::default() });
                return Ok(true);
            }
            Verdict::Closed(wait) => {
                net.count(if self.disk.is_full(net.now) { "a full disk shuts a gate" } else { "a quota shuts a gate" });
                self.disk.closed.insert(runner, (dir, quota, wait.clone()));
                self.send(net, FromAgent::Gate(runner, Some(wait)));
                self.give_back(net, runner, |_| true);
            }
            Verdict::Evict(victims) => self.evict(net, victims),
            Verdict::Pending => {}
        }
        Ok(false)
    }

    pub(super) fn review_disk(&mut self, net: &mut Network) {
        if !self.is_connected() {
            return;
        }
        let resuming =
            self.disk.vtasks.iter().filter(|(_, claim)| claim.space == VtaskSpace::Resuming && !claim.is_evicted);
        for (dir, quota) in Vec::from_iter(resuming.map(|(dir, claim)| (*dir, claim.quota))) {
            let verdict = quota.map_or(Verdict::Open, |quota| self.judge(net.now, dir, quota, true));
            let claim = self.disk.vtasks.get_mut(&dir).expect("it was just listed");
            match verdict {
                Verdict::Open => {
                    net.count("a retried vtask gets its space back");
                    claim.space = VtaskSpace::Reserved;
                    self.send(net, FromAgent::Resumable(dir, None));
                }
                Verdict::Closed(wait) if !claim.has_told_shortage => {
                    claim.has_told_shortage = true;
                    self.send(net, FromAgent::Resumable(dir, Some(wait)));
                }
                Verdict::Evict(victims) => self.evict(net, victims),
                Verdict::Closed(_) | Verdict::Pending => {}
            }
        }
        self.disk.closed.retain(|runner, _| self.process.slots.contains_key(runner));
        for (runner, (dir, quota, told)) in self.disk.closed.clone() {
            match self.judge(net.now, dir, quota, false) {
                Verdict::Open | Verdict::Evict(_) => {
                    self.disk.closed.remove(&runner);
                    self.send(net, FromAgent::Gate(runner, None));
                }
                Verdict::Closed(wait) if wait != told => {
                    self.disk.closed.insert(runner, (dir, quota, wait.clone()));
                    self.send(net, FromAgent::Gate(runner, Some(wait)));
                }
                Verdict::Closed(_) | Verdict::Pending => {}
            }
        }
    }
}

fn quota_wait(limit_bytes: u64, holders: SpaceHolders) -> Wait {
    let (dir, holders) = ("/scratch".into(), Box::new(holders));
    Wait::DirQuota { dir, used_bytes: limit_bytes, reserved_bytes: 0, needed_bytes: VTASK_BYTES, limit_bytes, holders }
}
