//! The engine misses no wake-up: once it has nothing more to schedule, waking everything starts nothing.

use super::{Check, Checked};
use crate::agent::Agent;
use crate::world::World;
use scalebox_engine::Effect;
use scalebox_model::Cause;
use scalebox_protocol::{FromServer, ToAgent};

impl World {
    /// For the moment after a commit. Gives the other effects of the pass, which the server must still carry out.
    pub fn check_wakeups(&mut self) -> Checked<Vec<Effect>> {
        let effects = self.server.wake_all(self.net.now)?;
        for effect in &effects {
            let Effect::Send(_, FromServer::Agent(order)) = effect else { continue };
            let what = match order {
                ToAgent::Run(runner, tasks) => format!("hands task {} to runner {runner}", tasks[0].task),
                ToAgent::StartSlot(slot) => format!("starts slot {} of module {}", slot.slot, slot.module_name),
                ToAgent::StopSlot(runner) => {
                    let slot = self.agents.iter().flat_map(Agent::slots).find(|slot| slot.runner == *runner);
                    slot.map_or(format!("stops runner {runner}"), |slot| format!("stops slot {}", slot.slot))
                }
                ToAgent::Stop(attempt, Cause::Preempted) => format!("preempts attempt {attempt}"),
                _ => continue,
            };
            return Err(Check::Woken.violated(format!("at {} µs, waking everything {what}", self.net.now)));
        }
        Ok(effects)
    }
}
