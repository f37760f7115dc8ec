//! Inputs that wait for a long list: those with one of their own, and whatever must not overtake those.

use crate::api::long_lists::LongInput;
use crate::api::{long_lists, many_semaphores};
use crate::state::{Input, PeerId, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{Call, FromAgent, Query, Request};
use std::collections::{BTreeMap, VecDeque};

/// Inputs keep their order within one slot of an agent, and among a client's changes. With no slot it stands for all
/// that the peer has sent.
type Sender = (PeerId, Option<SlotId>);

#[derive(Default)]
pub(super) struct Backlog {
    current: Option<(Sender, LongInput)>,
    waiting: VecDeque<(Sender, Input)>,
    /// How many inputs of each sender are current or waiting.
    counts: BTreeMap<Sender, usize>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Gives the input back if it can be applied now.
    pub fn admit(&mut self, state: &State, input: Input) -> Option<Input> {
        let must_wait = must_wait(state, &input);
        if !must_wait && self.is_empty() {
            return Some(input);
        }
        match sender_of(state, &input) {
            Some(sender) if must_wait || self.holds_back(sender) => {
                *self.counts.entry(sender).or_default() += 1;
                self.waiting.push_back((sender, input));
                None
            }
            _ => Some(input),
        }
    }

    fn holds_back(&self, sender: Sender) -> bool {
        match sender {
            (_, Some(_)) => self.counts.contains_key(&sender),
            (peer, None) => self.counts.range(sender..).next().is_some_and(|((other, _), _)| *other == peer),
        }
    }

    /// Stages a piece of the first long list.
    pub fn do_piece(&mut self, state: &mut State) -> Stored<()> {
        if self.current.is_none()
            && state.staged_list().is_none()
            && let Some((sender, input)) =
                self.waiting.pop_front_if(|(_, input)| long_lists::has_long_list(state, input))
        {
            let begun = LongInput::begin(state, input)?;
            self.keep(sender, begun);
        }
        if let Some((sender, input)) = self.current.take() {
            let rest = input.proceed(state)?;
            self.keep(sender, rest);
        }
        Ok(())
    }

    /// The first waiting input, if nothing holds it back any more. `budget` is the rows left to this turn.
    pub fn pop(&mut self, state: &State, budget: &mut usize) -> Option<Input> {
        let is_free = self.current.is_none() && *budget > 0;
        let (sender, input) = self.waiting.pop_front_if(|(_, input)| is_free && !must_wait(state, input))?;
        self.forget(sender);
        *budget = match &input {
            Input::Agent(_, FromAgent::Finished(report)) => budget.saturating_sub(1 + report.emits.len()),
            // A change may write a whole turn's rows.
            Input::Call(..) | Input::Agent(_, FromAgent::Call { .. }) => 0,
            _ => *budget - 1,
        };
        Some(input)
    }

    fn keep(&mut self, sender: Sender, input: Option<LongInput>) {
        match input {
            Some(input) => self.current = Some((sender, input)),
            None => self.forget(sender),
        }
    }

    fn forget(&mut self, sender: Sender) {
        let count = self.counts.get_mut(&sender).expect("each input is counted");
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&sender);
        }
    }
}

fn must_wait(state: &State, input: &Input) -> bool {
    long_lists::has_long_list(state, input) || many_semaphores::meets_staged(state, input)
}

/// None for an input whose order does not matter.
fn sender_of(state: &State, input: &Input) -> Option<Sender> {
    let (peer, message) = match input {
        Input::Agent(peer, FromAgent::Goodbye)
        | Input::Gone(peer)
        | Input::Call(
            peer,
            _,
            Call {
                request: Request::Change(_) | Request::ChangeEachAttempt(_) | Request::Query(Query::Shared(_)), ..
            },
        ) => return Some((*peer, None)),
        Input::Agent(peer, message) => (*peer, message),
        _ => return None,
    };
    let of_attempt = |attempt: &AttemptId| state.attempts().get(attempt).map(|held| held.slot);
    let slot = match message {
        FromAgent::Finished(report) => of_attempt(&report.attempt),
        FromAgent::Started(attempt) => of_attempt(attempt),
        FromAgent::Syncing { attempts, .. } | FromAgent::Returned(attempts) => attempts.iter().find_map(of_attempt),
        FromAgent::SlotEnded(runner, _) | FromAgent::Gate(runner, _) | FromAgent::Call { runner, .. } => {
            state.slot_of_runner(state.host_of_peer(peer)?, *runner)
        }
        _ => None,
    };
    Some((peer, Some(slot?)))
}
