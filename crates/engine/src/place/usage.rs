//! What slots really use: the gap for best-effort work, advice on requests, and more memory after a kill.

use super::{claim_of, slot_of};
use crate::{Engine, MILLISECOND, Stored};
use scalebox_model::*;
use scalebox_protocol::{RequestAdvice, ToAgent};

/// A suggested request is this much of the peak, rounded up to these steps.
const HEADROOM: f64 = 1.2;
const CPU_STEP: Amount = Amount(1_000);
const MEMORY_STEP: Amount = Amount(100);
/// Longer than the usual pause between two scrapes of the metrics.
const WATCHING_TIME: crate::Micros = 90 * crate::SECOND;

impl Engine {
    pub(crate) fn watch_usage(&mut self) {
        self.books.usage_watched_until = self.now + WATCHING_TIME;
    }

    /// Agents measure only while a service, best-effort work, autoscaling or an onlooker needs it.
    pub(crate) fn switch_usage_reports(&mut self) {
        let needs_them = |id: &ModuleId| {
            let module = &self.modules[id];
            self.wanted_replicas(*id) > 0
                || !self.is_service(*id) && !module.live.asleep && !self.apps[&module.app].status.has_ended()
        };
        let wanted = self.now < self.books.usage_watched_until || self.books.measured.iter().any(needs_them);
        if wanted == std::mem::replace(&mut self.books.reports_usage, wanted) {
            return;
        }
        for host in self.hosts.ids() {
            self.hosts.live(&host).usage = None;
            self.tell(host, ToAgent::ReportUsage(wanted));
            // What is no longer measured may grow unseen.
            for slot in self.books.cell.claims_on(host).into_iter().filter_map(slot_of).filter(|_| !wanted) {
                self.rebook(slot);
            }
        }
    }

    pub(crate) fn ask_for_usage(&mut self, host: HostId) {
        self.hosts.live(&host).usage = None;
        if self.books.reports_usage {
            self.tell(host, ToAgent::ReportUsage(true));
        }
    }

    pub(crate) fn on_usage(&mut self, host: HostId, whole: Usage, slots: Vec<(RunnerId, Usage)>) -> Stored<()> {
        if !self.books.reports_usage {
            return Ok(());
        }
        let last = self.hosts.live(&host).usage.replace((whole, self.now)).map_or(self.now, |(_, time)| time);
        let gains = self.books.cell.gains();
        for (runner, usage) in slots {
            let Some(id) = self.slot_of_runner(host, runner) else { continue };
            let elapsed = self.now - last.max(self.slots[&id].live.started);
            self.books.cell.record_usage(claim_of(id), &usage.resources(), elapsed / MILLISECOND);
            self.raise_peak(self.slots[&id].module, usage);
        }
        if self.books.cell.gains() != gains {
            self.wake_waiters(host, None);
        }
        let victims = self.books.cell.relieve_memory(host);
        let why = "evicted: it is best-effort, and other work needs the memory";
        victims.into_iter().filter_map(slot_of).try_for_each(|victim| self.evict(victim, why))
    }

    pub(crate) fn on_peaks(&mut self, host: HostId, slots: Vec<(RunnerId, Usage)>) {
        for (runner, usage) in slots {
            if let Some(slot) = self.slot_of_runner(host, runner) {
                self.raise_peak(self.slots[&slot].module, usage);
            }
        }
    }

    pub(crate) fn note_peak(&mut self, slot: SlotId, measured: &Measured) {
        let cpu = Amount(measured.cpu_us.saturating_mul(Amount::ONE.0) / measured.duration_us.max(MILLISECOND));
        let mem_gb = Amount::from_bytes(measured.peak_memory_kb.saturating_mul(1024));
        self.raise_peak(self.slots[&slot].module, Usage { cpu, mem_gb });
    }

    fn raise_peak(&mut self, module: ModuleId, usage: Usage) {
        let peak = self.modules[&module].peak;
        if peak.max(usage) != peak {
            self.modules.edit(&module).peak = peak.max(usage);
        }
    }

    pub(crate) fn advice(&self, id: ModuleId) -> Option<RequestAdvice> {
        let module = &self.modules[&id];
        let peak = module.peak;
        let round_up = |amount: f64, step: Amount| Amount((amount as u64).div_ceil(step.0).max(1) * step.0);
        (peak != Usage::default()).then(|| RequestAdvice {
            module: module.live.spec.name.clone(),
            request: super::shapes::requested(&module.live.spec),
            peak,
            // Short of CPU a task is only slower, so that gets no headroom.
            suggested: Usage {
                cpu: round_up(peak.cpu.0 as f64, CPU_STEP),
                mem_gb: round_up(peak.mem_gb.0 as f64 * HEADROOM, MEMORY_STEP),
            },
        })
    }

    /// After a task in this slot ran out of memory: says whether its next attempt will have more. The module's
    /// request grows as far as its largest host and its quota allow.
    pub(crate) fn grow_memory(&mut self, slot: SlotId) -> Stored<bool> {
        let memory_of =
            |engine: &Self, slot: &SlotId| engine.slots[slot].claim.as_ref()?.resources.get(MEMORY).copied();
        let id = self.slots[&slot].module;
        let module = &self.modules[&id];
        let (Some(factor), Some(had)) = (module.live.spec.needs.oom_growth, memory_of(self, &slot)) else {
            return Ok(false);
        };
        if module.live.demand.resources.get(MEMORY).is_some_and(|present| *present > had) {
            return Ok(true);
        }
        let takes_work = |host: &HostId| self.hosts[host].status != HostStatus::Lost && !self.hosts[host].drained;
        let present = self.hosts_of(id).into_iter().filter(takes_work).chain([self.slots[&slot].host]);
        let largest = present.filter_map(|host| self.hosts[&host].live.capacity.get(MEMORY).copied()).max();
        let most = largest.into_iter().chain(self.quota_limit(id, MEMORY)).min().unwrap_or(had);
        let grown = Amount((had.0 as f64 * factor).ceil() as u64).min(most);
        if grown <= had {
            return Ok(false);
        }
        let text = format!("module {} ran out of its {had} mem_gb, and now asks for {grown}", module.live.spec.name);
        self.log(Some(module.app), "oom_growth", "warn", text)?;
        self.modules.edit(&id).grown_memory = Some(grown);
        self.shape_module(id);
        self.modules[&id].live.slots.running.clone().into_iter().for_each(|slot| self.stop_slot(slot));
        Ok(true)
    }
}
