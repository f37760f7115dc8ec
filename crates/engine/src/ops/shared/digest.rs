//! The hashes by which recorded calls are found again. Stores keep them, so they must not change with the protocol.

use scalebox_protocol::{Change, SharedChange};

const ADD_TASKS: u8 = 6;
const SHARED: u8 = 10;

pub(crate) fn digest(value: &impl serde::Serialize) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(&postcard::to_stdvec(value).expect("plain data")).to_le_bytes()
}

/// None for a change that is not recorded. Setting a variable is one: repeating it is harmless, and a retry may need
/// to set it again.
pub(crate) fn call_digest(change: &Change) -> Option<[u8; 16]> {
    let change = match change {
        Change::Shared(change) => change,
        Change::AddTasks { app, tasks, direct, .. } => {
            let lines: Vec<_> = tasks.iter().map(|task| (&task.module, task.app, &task.body, &task.headers)).collect();
            let hash = digest(&(ADD_TASKS, app, lines, direct));
            let is_plain = tasks.iter().all(|task| task.fields.is_empty() && task.after.is_none());
            let rest = || Vec::from_iter(tasks.iter().map(|task| (&task.fields, &task.after)));
            return Some(if is_plain { hash } else { digest(&(hash, rest())) });
        }
        _ => return None,
    };
    Some(match change {
        SharedChange::CreateSemaphores { scope, values, conflict } => digest(&(SHARED, 0_u8, scope, values, conflict)),
        SharedChange::AddToSemaphore { scope, name, delta, auto_create } => {
            digest(&(SHARED, 1_u8, scope, &name.text, delta, auto_create))
        }
        SharedChange::DeleteSemaphore { scope, name } => digest(&(SHARED, 2_u8, scope, &name.text)),
        SharedChange::StepGroup { scope, pattern, member } => digest(&(SHARED, 3_u8, scope, pattern, member)),
        SharedChange::SetVariable { .. } | SharedChange::DeleteVariable { .. } => return None,
        SharedChange::Push { queue, value, priority } => digest(&(SHARED, 6_u8, queue, value, priority)),
        SharedChange::Pull { queue } => digest(&(SHARED, 7_u8, queue)),
        SharedChange::AddToSemaphores { scope, deltas, auto_create } => {
            digest(&(SHARED, 8_u8, scope, deltas, auto_create))
        }
        SharedChange::Purge { queue } => digest(&(SHARED, 9_u8, queue)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use scalebox_model::{AppId, ConflictAction, NewTask, VtaskId};
    use scalebox_protocol::{Extreme, Scope};

    /// The bytes are those of the same calls in protocol 1, which stores of format 1 have hashed.
    #[test]
    fn calls_are_hashed_as_every_release_has_hashed_them() {
        let (scope, queue) = (Scope::App(AppId(3)), || "q".to_owned());
        let conflict = Some(ConflictAction::Overwrite);
        let shared: [(_, &[u8]); 6] = [
            (
                SharedChange::CreateSemaphores { scope, values: vec![("a".into(), 2)], conflict },
                b"\x0a\x00\x01\x03\x01\x01a\x04\x01\x01",
            ),
            (
                SharedChange::AddToSemaphore { scope, name: "a".into(), delta: -1, auto_create: false },
                b"\x0a\x01\x01\x03\x01a\x01\x00",
            ),
            (
                SharedChange::DeleteSemaphore { scope: Scope::Vtask(VtaskId(4)), name: "a".into() },
                b"\x0a\x02\x02\x04\x01a",
            ),
            (
                SharedChange::StepGroup { scope, pattern: "a".into(), member: Extreme::Max },
                b"\x0a\x03\x01\x03\x01a\x01",
            ),
            (
                SharedChange::Push { queue: queue(), value: "v".into(), priority: 0.0 },
                b"\x0a\x06\x01q\x01v\0\0\0\0\0\0\0\0",
            ),
            (SharedChange::Pull { queue: queue() }, b"\x0a\x07\x01q"),
        ];
        let tasks = vec![NewTask { body: "b".into(), ..NewTask::default() }];
        let add = (Change::AddTasks { app: AppId(3), tasks, direct: true }, &b"\x06\x03\x01\0\0\x01b\0\x01"[..]);
        for (change, bytes) in shared.map(|(change, bytes)| (Change::Shared(change), bytes)).into_iter().chain([add]) {
            assert_eq!(call_digest(&change), Some(xxhash_rust::xxh3::xxh3_128(bytes).to_le_bytes()), "{change:?}");
        }
    }
}
