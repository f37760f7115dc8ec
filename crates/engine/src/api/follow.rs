//! The output of running tasks. It stays with their runners, and passes through here only when someone asks for it.

use crate::state::{Handled, PeerId, State};
use scalebox_model::*;
use scalebox_protocol::{LiveOutput, OutputCursor, Reply, RequestId, ToAgent};

/// None when the answer comes from the task's host.
pub(super) fn ask_for_output(
    state: &mut State,
    peer: PeerId,
    id: RequestId,
    task: TaskId,
    cursor: OutputCursor,
) -> Handled<Option<Reply>> {
    let task = state.find_task(task)?;
    let holder = task.attempt.zip(task.extra.lease).and_then(|(attempt, lease)| {
        let slot = state.slots().get(&lease.slot)?;
        state.host(slot.host).live.peer.and(Some((attempt, slot.host, slot.runner?)))
    });
    let Some((attempt, host, runner)) = holder else { return Ok(Some(Reply::LiveOutput(None))) };
    state.followers_mut().insert((peer, task.app), (id, host));
    state.tell(host, ToAgent::ShowOutput(runner, id, cursor.in_attempt(attempt)));
    Ok(None)
}

pub(super) fn on_live_output(state: &mut State, host: HostId, id: RequestId, output: Option<LiveOutput>) {
    let asker = state.followers_mut().extract_if(.., |_, question| *question == (id, host)).next();
    if let Some(((peer, _), _)) = asker {
        state.answer(peer, id, Ok(Reply::LiveOutput(output)));
    }
}
