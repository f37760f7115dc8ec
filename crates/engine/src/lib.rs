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
    ATTEMPT_ROW_BYTES, AttemptRecord, AttemptsKept, BatchQueue, CallKey, CallRecord, CommandId, Config, Effect,
    EndCommand, EndedJob, GraphStore, GroupKey, HistoryStore, Input, InputKind, JobReceipt, JobRequest, JobState,
    KnownJob, Lane, Lease, LineRecord, LineState, Lineage, MILLISECOND, Micros, Node, Now, OutputRecord, OutputStore,
    Owner, PeerId, ProviderCommand, ProviderResult, QueueItem, QueuedJob, ReadableApps, Relation, SECOND, SPECS,
    SharedStore, SshLogin, Store, StoreError, Stored, TASK_ROW_BYTES, Target, Task, TaskExtra, TaskList, TaskState,
    TaskStore, Trace, Vtask,
};
