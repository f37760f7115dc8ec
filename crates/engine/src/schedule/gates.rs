//! Every rule that can hold a ready task back, in policy order. Dispatch obeys them and `explain` prints them.

use crate::{Engine, Lane, Owner, Stored};
use scalebox_model::*;

/// Where a task might run: a slot, or for an elastic module a slot that a host could be given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub module: ModuleId,
    pub host: HostId,
    pub slot: Option<SlotId>,
}

pub(crate) type Gate = Result<(), Wait>;

impl Engine {
    pub(crate) fn seat(&self, id: SlotId) -> Seat {
        let slot = &self.slots[&id];
        Seat { module: slot.module, host: slot.host, slot: Some(id) }
    }

    /// Every seat of the module.
    pub(crate) fn seats(&self, module: ModuleId) -> impl Iterator<Item = Seat> {
        let slots = self.modules[&module].live.slots.by_index.values().map(|slot| self.seat(*slot));
        let hosts = self.hosts.keys().take(if self.is_elastic(module) { usize::MAX } else { 0 });
        let hosts = hosts.filter(move |host| self.may_host(module, **host));
        slots.filter(|seat| seat.slot.is_some_and(|slot| !self.is_spare(slot))).chain(hosts.map(move |host| Seat {
            module,
            host: *host,
            slot: None,
        }))
    }

    pub(crate) fn module_gate(&self, id: ModuleId) -> Gate {
        let module = &self.modules[&id];
        match self.apps[&module.app].status {
            _ if self.stopping => Err(Wait::ServerStopping),
            AppStatus::Running if module.paused => Err(Wait::MaxFailures { failed: module.shown_counts().failed }),
            AppStatus::Running => Ok(()),
            status => Err(Wait::AppNotRunning(status)),
        }
    }

    pub(crate) fn gate(&self, seat: Seat, lane: &Lane) -> Stored<Gate> {
        Ok(self.gate_before_room(seat, lane)?.and_then(|()| self.room_gate(seat)))
    }

    /// All gates but quota and free resources.
    pub(crate) fn gate_before_room(&self, seat: Seat, lane: &Lane) -> Stored<Gate> {
        Ok(self.admission_gate(seat, lane)?.and_then(|()| self.health_gate(seat)))
    }

    /// Whether a task could start here, but for quarantine and free resources. It guides choices and decides none.
    pub(crate) fn has_admissible_task(&self, seat: Seat) -> bool {
        self.lanes_for(seat).iter().any(|(lane, _)| matches!(self.admission_gate(seat, lane), Ok(Ok(()))))
    }

    fn admission_gate(&self, seat: Seat, lane: &Lane) -> Stored<Gate> {
        let on_host = self.host_gate(seat, lane).and_then(|()| self.slot_gate(seat, lane));
        // `check.sh` comes last: while another gate is closed it is not asked again, so its last answer says little.
        let (first, last) =
            if matches!(on_host, Err(Wait::Check { .. })) { (Ok(()), on_host) } else { (on_host, Ok(())) };
        match first.and_then(|()| self.progress_gate(seat)) {
            Ok(()) => Ok(self.permit_gate(seat, lane)?.and(last)),
            closed => Ok(closed),
        }
    }

    fn host_gate(&self, seat: Seat, lane: &Lane) -> Gate {
        let (host, status) = (&self.hosts[&seat.host], self.host_status(seat.host));
        if status != HostStatus::Up {
            return Err(Wait::HostDown { host: host.name.clone(), status });
        }
        self.time_gate(seat, lane)?;
        // A vtask that has started may finish on a drained host, if it cannot go elsewhere.
        let may_finish = || lane.admitted && (lane.spot.is_bound() || !self.has_other_host(seat.module, seat.host));
        if host.drained && !may_finish() { Err(Wait::HostDrained { host: host.name.clone() }) } else { Ok(()) }
    }

    fn slot_gate(&self, seat: Seat, lane: &Lane) -> Gate {
        // What holds a slot on the host would hold a new one too.
        let Some(id) = seat.slot else {
            let siblings = self.modules[&seat.module].live.slots.by_host.get(&seat.host);
            return siblings.into_iter().flatten().try_for_each(|slot| {
                self.slots[slot]
                    .live
                    .gate
                    .clone()
                    .map_or(Ok(()), Err)
                    .and_then(|()| self.slot_gate(self.seat(*slot), lane))
            });
        };
        let slot = &self.slots[&id];
        if let Some(reason) = &slot.error {
            return Err(Wait::SlotError { reason: reason.clone() });
        }
        if let Some(reason) = slot.live.shortage.as_ref().filter(|_| self.is_resting(id)) {
            return Err(Wait::Shortage { reason: reason.clone() });
        }
        let lost_member = slot.lost_member.filter(|_| !lane.admitted).and_then(|host| self.hosts.get(&host));
        if let Some(host) = lost_member.filter(|host| host.status == HostStatus::Lost) {
            return Err(Wait::HostDown { host: host.name.clone(), status: HostStatus::Lost });
        }
        match &slot.live.gate {
            Some(Wait::Check { .. }) if slot.live.may_check => Ok(()),
            gate => gate.clone().map_or(Ok(()), Err),
        }
    }

    fn permit_gate(&self, seat: Seat, lane: &Lane) -> Stored<Gate> {
        let module = &self.modules[&seat.module];
        if let Some(head) = self.head_behind_wait_queue(seat.module).filter(|_| !lane.admitted) {
            let busy = module.shown_counts().queued + module.shown_counts().running > 0;
            return Ok(match self.freest_seat(head)? {
                None => Err(self.why_no_seat_binds(head)),
                Some(_) if busy => Err(Wait::SlotsBusy),
                Some(_) => Ok(()),
            });
        }
        let holds_one = lane.admitted && self.role(seat.module) == Some(VtaskRole::Head);
        let Some(semaphore) = self.permit_name(seat).filter(|_| !holds_one) else { return Ok(Ok(())) };
        let value = self.permits(seat.module, &semaphore)?;
        Ok(if value > 0 { Ok(()) } else { Err(Wait::NoPermit { semaphore, value, holders: 0 }) })
    }

    /// Permits are to blame only if some seat of the head is in working order.
    fn why_no_seat_binds(&self, head: ModuleId) -> Wait {
        let lane = Lane::default();
        let fault = |seat| {
            let closed = self.host_gate(seat, &lane).and_then(|()| self.slot_gate(seat, &lane)).err();
            closed.or_else(|| (!self.has_room_in_sight(seat)).then(|| self.why_no_room(seat))?)
        };
        let faults: Option<Vec<_>> = self.seats(head).map(fault).collect();
        let no_permit = || Wait::NoHeadPermit { head: self.modules[&head].live.spec.name.clone() };
        faults.into_iter().flatten().next().unwrap_or_else(no_permit)
    }

    /// Whether a start changes what the gates say next.
    pub(crate) fn counts_starts(&self, module: ModuleId) -> bool {
        let admission = &self.modules[&module].live.spec.admission;
        admission.vtask_size.is_some()
            || !admission.progress_gaps.is_empty()
            || self.head_behind_wait_queue(module).is_some()
    }

    /// Moves the counters that a start moves, apart from a vtask's permit, and says which.
    pub(super) fn take_counters(&mut self, seat: Seat) -> Stored<Vec<(String, i64)>> {
        let mut taken = Vec::new();
        if let Some(name) = self.permit_name(seat).filter(|_| self.role(seat.module).is_none()) {
            self.take_permit(seat.module, &name)?;
            taken.push((name, -1));
        }
        let module = &self.modules[&seat.module];
        if let Some((count, _)) =
            module.live.progress.get(&seat.host).filter(|_| !module.live.spec.admission.progress_by_script)
        {
            let name = self.progress_name(seat.module, seat.host);
            self.set_semaphore(Owner::app(module.app), &name, Some(count.saturating_add(1)))?;
            taken.push((name, 1));
        }
        Ok(taken)
    }

    /// Whether the seat is, or is about to be, in working order.
    pub(crate) fn is_usable(&self, seat: Seat) -> bool {
        self.host_status(seat.host) == HostStatus::Up
            && !self.hosts[&seat.host].drained
            && self.time_gate(seat, &Lane::default()).is_ok()
            && self.slot_gate(seat, &Lane::default()).is_ok()
            && !self.is_set_aside(seat)
            && self.has_room_in_sight(seat)
    }

    /// Whether a task that wants to leave `host` has somewhere to go.
    pub(crate) fn has_other_host(&self, module: ModuleId, host: HostId) -> bool {
        self.hosts.len() > 1 && self.seats(module).any(|seat| seat.host != host && self.is_way_out(seat))
    }

    /// A host on which this slot stands idle is given no second one.
    pub(super) fn has_other_slot(&self, slot: SlotId) -> bool {
        let own = self.seat(slot);
        let is_other = |seat: &Seat| seat.slot.map_or(seat.host != own.host, |other| other != slot);
        self.seats(own.module).filter(is_other).any(|seat| self.is_way_out(seat))
    }

    /// A host that is too far ahead waits for the very host that the task wants to leave.
    fn is_way_out(&self, seat: Seat) -> bool {
        self.is_usable(seat) && self.progress_gate(seat).is_ok()
    }
}
