//! How long a module's work keeps a host: a task's run, or for a head the life of its whole vtask.

use super::{MILLISECOND, Micros, State, StateChange};
use scalebox_model::*;

/// The mean follows about this many of the latest spans.
const SPANS_AVERAGED: u64 = 8;
/// Shorter spans count as this, so that their noise wakes no one.
const SHORTEST_ALLOWANCE: Micros = 100 * MILLISECOND;

#[derive(Default)]
pub(crate) struct UsualSpan {
    seen: u64,
    mean: Micros,
    /// The time that new work should have before it: the mean and a margin. It is 0 until a span has been seen.
    pub allowance: Micros,
}

impl State {
    pub fn note_span(&mut self, module: ModuleId, span: Micros) {
        let usual = &mut self.catalog.modules.live(&module).usual_span;
        usual.seen = (usual.seen + 1).min(SPANS_AVERAGED);
        usual.mean = usual.mean.saturating_mul(usual.seen - 1).saturating_add(span) / usual.seen;
        let wanted = (usual.mean / 4).saturating_add(usual.mean).max(SHORTEST_ALLOWANCE);
        // A fall may open a host that is near its end, and wakes the module. So the allowance falls in steps.
        if wanted < usual.allowance - usual.allowance / 4 {
            usual.allowance = wanted;
            self.note(StateChange::Module(module));
        } else {
            usual.allowance = usual.allowance.max(wanted);
        }
    }
}
