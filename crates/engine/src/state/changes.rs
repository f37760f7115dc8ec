//! What the mutators of the state record. The engine's one table turns each change into wake-ups.

use super::{State, Target};
use scalebox_model::*;

#[derive(Clone, PartialEq)]
pub(crate) enum StateChange {
    /// The app's record or spec.
    App(AppId),
    /// The number of the app's unfinished tasks.
    AppActivity(AppId),
    /// The app has nothing to do, so its slots are up only in case more comes.
    AppIdle(AppId),
    /// Something that all of the module's tasks depend on: its pause, request, health or progress, or a slot's end.
    Module(ModuleId),
    /// The same on one host only.
    ModuleOnHost(ModuleId, HostId),
    /// A verdict on the module, or a slot's error or gate. These also concern the head of its vtasks.
    Health(ModuleId),
    /// The module has got its first task with a sort key.
    ModuleOrdered(ModuleId),
    TasksReady(ModuleId, Target),
    /// A module that holds room has fewer ready tasks.
    HolderNeedsLess(ModuleId),
    Permits(ModuleId, Target),
    SlotUp(SlotId),
    /// The slot takes no more tasks, and waiters may count on its claim.
    SlotStopping(SlotId),
    /// The slot has one attempt less, or may ask `check.sh` again.
    SlotFree(SlotId),
    /// A host's record, connection or capacity.
    Host,
    /// Resources have come free. `by` is a module that has given them up and needs no telling.
    RoomFreed {
        host: HostId,
        by: Option<ModuleId>,
    },
    /// A module uses or holds more of a host. It may have taken held room, and others may now evict it.
    RoomTaken {
        host: HostId,
        by: ModuleId,
    },
    /// A slot has memory that it will not give up, so learned claims must leave that out.
    MemoryKept,
    /// The project uses less of its quota.
    QuotaFreed(String),
    /// The module uses more of its project's quota.
    QuotaTaken(ModuleId),
}

impl State {
    pub(super) fn note(&mut self, change: StateChange) {
        // A task's move records the same change for its old state and its new one.
        if !self.changes.iter().rev().take(2).any(|last| *last == change) {
            self.changes.push(change);
        }
    }

    /// For a rule that opens by the passing of time, which changes no field.
    pub fn note_rule_opened(&mut self, module: ModuleId) {
        self.note(StateChange::Module(module));
    }

    /// Exchanges the recorded changes for an empty buffer.
    pub fn swap_changes(&mut self, empty: &mut Vec<StateChange>) {
        std::mem::swap(&mut self.changes, empty);
    }
}
