//! The deterministic state machine that decides what runs where.
//!
//! A batch is any number of [`Engine::apply`] and [`Engine::schedule`] calls and then one [`Engine::commit`], which
//! gives the batch's effects only once its writes are durable. After a store error the engine is spent: roll the
//! store back and [`Engine::load`] again.
//!
//! The modules are layers, and each uses only those before it: `state`, `feasibility`, `policy`, `ops`, `api`, `engine`.

mod api;
mod engine;
mod feasibility;
mod ops;
mod policy;
mod state;

pub use api::access::authorize;
pub use engine::Engine;
pub use state::{
    AttemptRecord, CallKey, CallRecord, Config, Departed, Effect, Errand, Finding, HistoryStore, Input, JOB_LABEL,
    Lane, Lease, Listed, Login, MILLISECOND, Micros, NODE_LABEL, Now, Owner, PeerId, Queue, QueueItem, SECOND, SPECS,
    SharedStore, Store, StoreError, Stored, Target, Task, TaskExtra, TaskState, TaskStore, Ticket, Trace, Vtask,
};
