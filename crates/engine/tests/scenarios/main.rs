//! Short stories that drive the engine through its public interface, with no processes and no real time.

mod access;
mod archive;
mod calls;
mod dispatch;
mod explain;
mod harness;
mod host_loss;
mod identity;
mod inputs;
mod links;
mod placement;
mod preemption;
mod prefetch;
mod quarantine;
mod quota;
mod restart;
mod restore;
mod retries;
mod services;
mod slot_faults;
mod syncs;
mod targets;
mod usual_spans;
mod vtask_recovery;
mod vtasks;
mod wait_queue;
