//! Progress for `app wait`, and results as they come. Both are answered when the app has changed, so no client polls.

use super::{explain, problems, stalls, views};
use crate::state::{Effect, Fault, Handled, MILLISECOND, Micros, PeerId, ResultReader, State, Stored, Timer, Watcher};
use scalebox_model::*;
use scalebox_protocol::{Counts, ModuleProgress, Progress, Read, Reply, RequestId, ResultCursor};

const PAUSE: Micros = 100 * MILLISECOND;

/// Even a first look is answered after the next scheduling pass, so that it shows no stall that is none.
pub(crate) fn watch(
    state: &mut State,
    peer: PeerId,
    id: RequestId,
    app: AppId,
    seen: Option<u64>,
) -> Handled<Option<Reply>> {
    state.find_app(app)?;
    let (seen, not_before) = seen.map_or((u64::MAX, state.now()), |seen| (seen, state.now() + PAUSE));
    state.watchers_mut().waiting.push(Watcher { peer, id, app, seen, not_before });
    Ok(None)
}

/// The store is read after this batch's commit, so the read finds every task that has been counted here.
fn release_result_readers(state: &mut State) {
    for reader in std::mem::take(&mut state.watchers_mut().result_readers) {
        let ResultReader { peer, id, app, cursor } = reader;
        match state.find_app(app).map(|_| Some(ended_tasks(state, app))) {
            Ok(ended) if ended == cursor.ended => state.watchers_mut().result_readers.push(reader),
            Ok(ended) => {
                let read = Read::Results { app, cursor: ResultCursor { ended, ..cursor } };
                state.emit(Effect::Read { peer, id, read, only_app: None, hides_commands: false });
            }
            Err(refusal) => state.answer(peer, id, Err(refusal)),
        }
    }
}

fn ended_tasks(state: &State, app: AppId) -> Counts {
    let Counts { succeeded, failed, cancelled, .. } =
        state.app(app).modules.iter().map(|module| state.module(*module).shown_counts()).sum();
    Counts { succeeded, failed, cancelled, ..Counts::default() }
}

pub(crate) fn answer_watchers(state: &mut State) -> Stored<()> {
    release_result_readers(state);
    for watcher in std::mem::take(&mut state.watchers_mut().waiting) {
        if state.apps().contains_key(&watcher.app) && !is_settled(state, watcher.app) {
            let has_changed = version(state, watcher.app) != watcher.seen;
            if !has_changed || state.now() < watcher.not_before {
                if has_changed {
                    state.set_timer_no_later_than(Timer::Watchers, watcher.not_before);
                }
                state.watchers_mut().waiting.push(watcher);
                continue;
            }
        }
        match progress(state, watcher.app) {
            Ok(progress) => state.answer(watcher.peer, watcher.id, Ok(Reply::Progress(progress))),
            Err(Fault::Refused(refusal)) => state.answer(watcher.peer, watcher.id, Err(refusal)),
            Err(Fault::Store(error)) => return Err(error),
        }
    }
    Ok(())
}

fn version(state: &State, app: AppId) -> u64 {
    state.app(app).live.version + state.watchers().epoch
}

/// An ended app's slots must have run their teardown, and any app's deletions must be done, on hosts that are up.
pub(super) fn is_settled(state: &State, id: AppId) -> bool {
    let app = state.app(id);
    if app.live.leased_tasks > 0 || state.has_work_in_pieces(id) || state.has_outgoing(id) {
        return false;
    }
    let is_up = |host: &HostId| state.hosts().contains_key(host) && state.host_status(*host) == HostStatus::Up;
    if app.live.pending_cleanups.iter().any(|(host, count)| *count > 0 && is_up(host)) {
        return false;
    }
    let mut modules = app.modules.iter().map(|module| state.module(*module));
    if app.status.has_ended() {
        return modules.flat_map(|module| &module.live.slots.running).all(|slot| !is_up(&state.slot(*slot).host));
    }
    let gave_up = app.status == AppStatus::Running && modules.any(|module| module.paused);
    gave_up || app.live.open_tasks == 0 && app.open_inputs.is_empty()
}

pub(crate) fn progress(state: &State, id: AppId) -> Handled<Progress> {
    let app = state.find_app(id)?;
    let settled = is_settled(state, id);
    let waiting =
        if !settled && stalls::nothing_runs(state, id) { explain::waiting_in(state, id)? } else { Vec::new() };
    let module = |id: &ModuleId| {
        let module = state.module(*id);
        ModuleProgress {
            name: module.live.spec.name.clone(),
            visible: !module.live.spec.hidden,
            slots_on: views::slots_on(state, &module.live.slots.running),
            tasks: module.shown_counts(),
            expired_tasks: module.history.expired_total(),
        }
    };
    Ok(Progress {
        version: version(state, id),
        status: app.status,
        result: app.result.clone(),
        modules: app.modules.iter().map(module).collect(),
        settled,
        stall: if stalls::is_stalled(state, id, &waiting)? { waiting } else { Vec::new() },
        problems: problems::problems(state, id)?,
    })
}
