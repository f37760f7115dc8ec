//! What an attempt is told of the tasks before it, and what its success leaves for those after it.

use crate::state::{GroupKey, Node, Relation, State, Stored, Task, TaskList, result_hash};
use scalebox_model::*;

/// A larger group is read by its host, in pages, so that no turn reads it whole.
const MOST_MEMBERS_SENT: usize = 256;
const MOST_BYTES_SENT: usize = 1 << 20;

pub(crate) fn upstream_of(state: &State, task: &Task) -> Stored<Option<Box<Upstream>>> {
    let Some(lineage) = task.lineage() else { return Ok(None) };
    let has_after = !state.module(task.module).live.spec.declared.after.is_empty();
    if !lineage.is_derived && !has_after && lineage.after.is_empty() && lineage.line.is_none() {
        return Ok(None);
    }
    let mut after = lineage.line.as_ref().map_or(0, |line| line.hash);
    if has_after {
        after = after.wrapping_add(state.peek_group(task.app, GroupKey::of_after(task.module))?.hash);
    }
    for id in &lineage.after {
        after = after.wrapping_add(result_hash(*id, state.task(*id)?.lineage()));
    }
    let ids = match lineage.group {
        Some(key) => {
            let list = TaskList(Node::Group(key), Relation::Members);
            state.store().listed(task.app, list, TaskId(0), MOST_MEMBERS_SENT + 1)?
        }
        None if lineage.is_derived => lineage.parents.clone(),
        None => Vec::new(),
    };
    Ok(Some(Upstream { members: members(state, &ids, lineage.group.is_some())?, after: after.to_le_bytes() }.into()))
}

fn members(state: &State, ids: &[TaskId], is_group: bool) -> Stored<Option<Vec<Member>>> {
    if ids.len() > MOST_MEMBERS_SENT {
        return Ok(None);
    }
    let (mut members, mut bytes) = (Vec::new(), 0);
    for id in ids {
        let task = state.task(*id)?;
        bytes += task.text_bytes();
        if bytes > MOST_BYTES_SENT {
            return Ok(None);
        }
        members.push(task.as_member(&state.module(task.module).live.spec.name));
    }
    if is_group {
        members.sort_by(|a, b| a.order.cmp(&b.order));
    }
    Ok(Some(members))
}

/// For a task that is about to succeed.
pub(crate) fn keep_product(task: &mut Task, product: Option<Box<Product>>, has_stdout: bool) {
    if task.lineage().is_some() {
        let lineage = task.lineage_mut();
        (lineage.product, lineage.has_stdout) = (product.map(|product| *product), has_stdout);
    }
}
