//! Commands that one member of a gang starts in another, as a launcher such as `mpirun` would over SSH.
//!
//! Nothing of them is stored. An agent sends an unanswered call again, and a member runs a command with a known id once.

use crate::state::{GangCommand, Handled, State, Task};
use scalebox_model::*;
use scalebox_protocol::{Answer, GangCall, RefusalKind, RemoteCommand, Reply, RequestId};

/// With a rank, the name of a member that has no address of its own.
pub(super) const MEMBER_PREFIX: &str = "member-";
/// So many of a member's commands that have ended are remembered, in case an answer was lost.
const ENDED_COMMANDS_KEPT: usize = 16;

/// None when the answer comes later.
pub(crate) fn on_call(
    state: &mut State,
    caller: Option<AttemptId>,
    id: RequestId,
    call: GangCall,
) -> Handled<Option<Reply>> {
    if let Some(leader) = caller.filter(|it| call == GangCall::AwaitOthers && state.leader_of(*it) == Some(*it)) {
        state.gang_mut(leader).awaited_by = Some(id);
        dismiss_listeners(state, leader);
        tell_of_others(state, leader);
        return Ok(None);
    }
    let is_launched = |attempt: &AttemptId| {
        let module = state.slot(state.attempts()[attempt].slot).module;
        state.module(module).live.spec.needs.gang_start == GangStart::First
    };
    let Some((caller, leader)) =
        caller.and_then(|attempt| Some((attempt, state.leader_of(attempt).filter(is_launched)?)))
    else {
        return Err(RefusalKind::Invalid.because("this is only for a task with `gang` and `gang_start: first`").into());
    };
    match call {
        GangCall::RunInMember { name, line } => {
            let unknown = || RefusalKind::NotFound.because(format!("`{name:.200}` is no member in $GANG_HOSTFILE"));
            let member = member_named(state, leader, &name).ok_or_else(unknown)?;
            let commands = state.gang_mut(leader).commands.entry(member).or_default();
            if let Some(known) = commands.iter().find(|known| known.command.id == id) {
                return Ok(known.code.map(Reply::Number));
            }
            let mut ended = commands.iter().filter(|known| known.code.is_some()).count();
            commands.retain(|known| {
                let goes = known.code.is_some() && ended > ENDED_COMMANDS_KEPT;
                ended -= usize::from(goes);
                !goes
            });
            commands.push(GangCommand { command: RemoteCommand { id, line }, caller, given_to: None, code: None });
            serve_listener(state, leader, member);
        }
        GangCall::AwaitOthers => return Err(RefusalKind::Invalid.because("this is only for member 0").into()),
        GangCall::NextCommand if state.gang(leader).report.is_some() || state.gang(leader).awaited_by.is_some() => {
            return Ok(Some(Reply::RemoteCommand(None)));
        }
        GangCall::NextCommand => {
            state.gang_mut(leader).listeners.insert(caller, id);
            serve_listener(state, leader, caller);
        }
        GangCall::CommandEnded { id, code } => {
            let mut commands = state.gang_mut(leader).commands.get_mut(&caller).into_iter().flatten();
            if let Some(known) = commands.find(|known| known.command.id == id) {
                known.code = Some(code);
                let launcher = known.caller;
                answer(state, launcher, id, Ok(Reply::Number(code)));
            }
            return Ok(Some(Reply::Done));
        }
    }
    Ok(None)
}

fn member_named(state: &State, leader: AttemptId, name: &str) -> Option<AttemptId> {
    let mut others = state.task_of(leader)?.gang()?.others.iter();
    let found = match name.strip_prefix(MEMBER_PREFIX).and_then(|rank| rank.parse::<u64>().ok()) {
        Some(rank) => others.find(|(member, _)| member.0 - leader.0 == rank),
        None => others.find(|(_, slot)| state.host(state.slot(*slot).host).address.as_deref() == Some(name)),
    };
    found.map(|(member, _)| *member)
}

fn serve_listener(state: &mut State, leader: AttemptId, member: AttemptId) {
    let gang = state.gang_mut(leader);
    let Some(&call) = gang.listeners.get(&member) else { return };
    let mut commands = gang.commands.get_mut(&member).into_iter().flatten();
    let Some(next) = commands.find(|known| known.given_to.is_none_or(|earlier| earlier == call)) else { return };
    next.given_to = Some(call);
    let command = next.command.clone();
    gang.listeners.remove(&member);
    answer(state, member, call, Ok(Reply::RemoteCommand(Some(command))));
}

/// Member 0 has ended, so no more commands will come.
pub(super) fn dismiss_listeners(state: &mut State, leader: AttemptId) {
    for (member, call) in std::mem::take(&mut state.gang_mut(leader).listeners) {
        answer(state, member, call, Ok(Reply::RemoteCommand(None)));
    }
}

/// Answers member 0's `AwaitOthers`, if it has asked and they have all ended.
pub(super) fn tell_of_others(state: &mut State, leader: AttemptId) {
    let (gang, lease) = (state.gang(leader), state.task_of(leader).and_then(Task::gang).expect("a gang has its lease"));
    let Some(call) = gang.awaited_by.filter(|_| gang.ended.len() >= lease.others.len()) else { return };
    let verdict = match lease.failure {
        Some(_) => Err(RefusalKind::Stale.because("another member has failed")),
        None => Ok(Reply::Done),
    };
    answer(state, leader, call, verdict);
}

fn answer(state: &mut State, member: AttemptId, call: RequestId, answer: Answer) {
    if let Some(peer) = state.attempts().get(&member).and_then(|held| state.host(state.slot(held.slot).host).live.peer)
    {
        state.answer(peer, call, answer);
    }
}
