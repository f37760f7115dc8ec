//! Carrying out autoscaling's decisions.

use super::slots;
use crate::feasibility;
use crate::policy::autoscaling;
use crate::state::{State, Stored, Timer, seconds};
use scalebox_model::*;

pub(crate) fn watch_scale(state: &mut State, id: ModuleId) {
    let module = &state.module(id).live;
    if let Some(settings) = module.spec.slots.autoscaling
        && !module.asleep
    {
        state.set_timer_no_later_than(Timer::Autoscale(id), state.now() + seconds(settings.check_interval_seconds));
    }
}

pub(crate) fn autoscale(state: &mut State, id: ModuleId) -> Stored<()> {
    let settings = state.modules().get(&id).and_then(|module| module.live.spec.slots.autoscaling);
    let Some(settings) = settings.filter(|_| feasibility::module_gate(state, id).is_ok()) else { return Ok(()) };
    for host in state.hosts().ids() {
        if let Some(scaling) = autoscaling::scaling_on(state, id, host, &settings) {
            state.note_scaled(id, host);
            state.insert_event(&scaling.event)?;
            slots::keep_slots_on(state, id, host, scaling.slots)?;
        }
    }
    watch_scale(state, id);
    Ok(())
}
