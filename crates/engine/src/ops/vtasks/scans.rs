//! Going through an app's unfinished vtasks, of which there may be any number, a piece per turn.

use super::{evacuation, lifecycle, recovery};
use crate::state::{State, Stored, Vtask, VtaskScan};
use scalebox_model::*;

const UNFINISHED: [VtaskStatus; 4] =
    [VtaskStatus::Running, VtaskStatus::Waiting, VtaskStatus::Failed, VtaskStatus::Cancelled];
/// Recovering a vtask reads and writes each of its members several times.
const ROWS_PER_MEMBER: usize = 4;

pub(crate) fn recover_vtasks(state: &mut State, lost: HostId) -> Stored<()> {
    let mut budget = state.rows_per_piece();
    state.apps().ids().into_iter().try_for_each(|app| begin_scan(state, app, Some(lost), &mut budget))
}

/// Ends the vtasks of a cancelled app that have no task whose end would do it.
pub(crate) fn cancel_vtasks(state: &mut State, app: AppId) -> Stored<()> {
    begin_scan(state, app, None, &mut state.rows_per_piece())
}

/// A scan that is under way starts again, so that many hosts which are lost together share one.
fn begin_scan(state: &mut State, app: AppId, lost: Option<HostId>, budget: &mut usize) -> Stored<()> {
    if state.module_with_role(app, VtaskRole::Head).is_none() {
        return Ok(());
    }
    let mut scan = VtaskScan { after: VtaskId(0), ..state.app(app).vtask_scan.clone().unwrap_or_default() };
    scan.lost_hosts.extend(lost);
    scan.ended_hosts.extend(lost.filter(|host| state.has_ended_as_planned(*host)));
    do_piece(state, app, scan, budget)
}

/// Has the app's vtasks on the host looked at in the next turn, for the purpose that `add` gives the scan.
pub(super) fn plan_scan(state: &mut State, app: AppId, host: HostId, add: impl FnOnce(&mut VtaskScan)) {
    if state.app(app).live.running_vtasks.by_host.contains_key(&host) {
        let mut scan = VtaskScan { after: VtaskId(0), ..state.app(app).vtask_scan.clone().unwrap_or_default() };
        add(&mut scan);
        state.set_vtask_scan(app, Some(scan));
    }
}

pub(crate) fn continue_scans(state: &mut State) -> Stored<()> {
    let mut budget = state.rows_per_piece();
    while budget > 0
        && let Some((app, scan)) = state.next_vtask_scan()
    {
        do_piece(state, app, scan, &mut budget)?;
    }
    Ok(())
}

fn do_piece(state: &mut State, app: AppId, mut scan: VtaskScan, budget: &mut usize) -> Stored<()> {
    let limit = *budget;
    let page = if limit > 0 { unfinished_vtasks(state, app, scan.after, limit)? } else { Vec::new() };
    let mut is_done = page.len() < limit;
    for vtask in page {
        if *budget == 0 {
            is_done = false;
            break;
        }
        let rows = if visit(state, &scan, &vtask)? { ROWS_PER_MEMBER * (1 + vtask.members as usize) } else { 1 };
        (scan.after, *budget) = (vtask.id, budget.saturating_sub(rows));
    }
    *budget = budget.saturating_sub(UNFINISHED.len());
    state.set_vtask_scan(app, if is_done { None } else { Some(scan) });
    Ok(())
}

/// Says whether the scan concerns the vtask.
fn visit(state: &mut State, scan: &VtaskScan, vtask: &Vtask) -> Stored<bool> {
    let lost: Vec<_> = vtask.hosts.iter().filter(|(host, _)| scan.lost_hosts.contains(host)).collect();
    let is_cancelled = vtask.status == VtaskStatus::Running && state.app(vtask.app).status == AppStatus::Cancelled;
    if lost.is_empty() && !is_cancelled {
        let is_concerned = evacuation::visit(state, scan, vtask)?;
        return lifecycle::settle_vtasks(state).map(|()| is_concerned);
    }
    // Settling a vtask that has been touched ends it if its app is cancelled.
    state.vtask_mut(vtask.id)?.outlived.extend(lost.iter().map(|(host, _)| **host));
    if let Some((host, name)) = lost.first() {
        recovery::recover_vtask(state, vtask.id, **host, name, scan.ended_hosts.contains(host))?;
    }
    lifecycle::settle_vtasks(state).map(|()| true)
}

/// In id order, so that a vtask whose status changes between two pieces is still met.
pub(super) fn unfinished_vtasks(state: &State, app: AppId, after: VtaskId, limit: usize) -> Stored<Vec<Vtask>> {
    let mut vtasks = Vec::new();
    for status in UNFINISHED {
        vtasks.extend(state.store().vtasks_after(app, status, after, limit)?);
    }
    vtasks.sort_by_key(|vtask| vtask.id);
    vtasks.truncate(limit);
    Ok(vtasks)
}
