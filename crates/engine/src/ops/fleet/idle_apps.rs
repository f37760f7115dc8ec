//! Ending the slots of apps that have had nothing to do for a while.

use super::slots;
use crate::state::{Micros, SECOND, State, Stored, Timer, seconds};
use scalebox_model::*;

/// How long slots stay warm once their app has nothing to do. Those of `run -- CMD` have no set-up to save.
const IDLE_TIME: Micros = 300 * SECOND;
const FILTER_IDLE_TIME: Micros = SECOND;

/// Sets or cancels the timers that end an idle app's slots, and that run its `on_end`.
pub(crate) fn note_activity(state: &mut State, id: AppId) {
    let app = state.app(id);
    let is_idle = app.live.open_tasks == 0 || app.status != AppStatus::Running && app.live.leased_tasks == 0;
    if app.live.spec.on_end.is_some() && app.live.leased_tasks == 0 {
        // Work that waits may start in a moment, and it takes long to find out whether it will.
        let pause = if app.live.open_tasks == 0 { 0 } else { SECOND };
        state.set_timer_no_later_than(Timer::Rest(id), state.now() + pause);
    }
    if state.set_app_idle(id, is_idle) {
        set_idle_timers(state, id);
    }
}

/// Call it too when the app has a new spec.
pub(crate) fn set_idle_timers(state: &mut State, id: AppId) {
    let app = state.app(id);
    let is_idle = app.live.was_idle;
    let usual = if app.live.spec.every_line_is_a_task { FILTER_IDLE_TIME } else { IDLE_TIME };
    for module in &app.modules.clone() {
        let idle_time = state.module(*module).live.spec.slots.idle_seconds.map_or(usual, seconds);
        match is_idle {
            true => state.set_timer(Timer::ModuleIdle(*module), state.now() + idle_time),
            false => state.cancel_timer(Timer::ModuleIdle(*module)),
        }
    }
}

pub(crate) fn on_module_idle(state: &mut State, id: ModuleId) -> Stored<()> {
    let Some(module) = state.modules().get(&id) else { return Ok(()) };
    if module.live.spec.launch.options.always_running || module.live.spec.service.is_some() {
        return Ok(());
    }
    put_to_sleep(state, id);
    Ok(())
}

pub(crate) fn put_to_sleep(state: &mut State, id: ModuleId) {
    state.set_asleep(id, true);
    for slot in state.slots_of(id) {
        slots::stop_slot(state, slot);
    }
}
