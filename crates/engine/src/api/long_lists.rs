//! Results and requests whose lists of tasks take more than a turn. One at a time is staged, and is recorded or answered
//! only when its whole list has been checked.

use super::access::authorize;
use super::many_semaphores;
use super::many_semaphores::ManySemaphores;
use crate::ops::apps::subject::Subject;
use crate::ops::apps::{archive, specs};
use crate::ops::fleet::slot_faults;
use crate::ops::tasks::emit::Source;
use crate::ops::tasks::staging::Staging;
use crate::ops::tasks::{results, staging};
use crate::state::{Fault, Handled, Input, PeerId, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{Added, Answer, Call, Change, FromAgent, Refusal, Reply, Report, Request, RequestId};

/// An input whose list is being staged.
pub(crate) enum LongInput {
    Tasks(Box<ManyTasks>),
    Semaphores(Box<ManySemaphores>),
    /// The answer waits for the list's last row, so that its client finds all of the tasks.
    Decided(PeerId, RequestId, Box<Answer>),
}

pub(crate) struct ManyTasks {
    staging: Staging,
    peer: PeerId,
    purpose: Purpose,
}

enum Purpose {
    FollowOn(Box<Report>),
    AddTasks { request: RequestId, app: AppId },
    CreateApp { request: RequestId, app: AppId, warnings: Vec<String> },
}

/// A stream's requests and a task's direct adds are left out, since the command line sends those in batches. So is any
/// input that would be ignored or refused without a look at its list.
pub(crate) fn has_long_list(state: &State, input: &Input) -> bool {
    match input {
        _ if state.is_read_only() => false,
        _ if many_semaphores::creates_many(state, input) => true,
        Input::Agent(peer, FromAgent::Finished(report)) => {
            staging::is_long(state, &report.emits) && may_succeed(state, *peer, report)
        }
        Input::Call(peer, role, Call { request: request @ Request::Change(change), .. }) => {
            let tasks = match change {
                Change::AddTasks { app, tasks, .. } if state.input_of(*peer, *app).is_none() => tasks,
                Change::CreateApp { tasks, input: None, .. } => tasks,
                _ => return false,
            };
            staging::is_long(state, tasks) && authorize(*role, request).is_ok()
        }
        _ => false,
    }
}

fn attempts_of(report: &Report) -> Vec<AttemptId> {
    [&[report.attempt], &report.batch[..]].concat()
}

fn may_succeed(state: &State, peer: PeerId, report: &Report) -> bool {
    let Some(host) = state.host_of_peer(peer).filter(|_| report.outcome.is_success()) else { return false };
    let is_current = |attempt| state.holds_attempt(host, attempt) && !results::is_called_off(state, attempt);
    attempts_of(report).into_iter().all(is_current)
}

impl LongInput {
    /// For an input that [`has_long_list`]. None if it has been answered at once.
    pub fn begin(state: &mut State, input: Input) -> Stored<Option<Self>> {
        Ok(match many_semaphores::creates_many(state, &input) {
            true => ManySemaphores::begin(state, input)?.map(|begun| Self::Semaphores(begun.into())),
            false => ManyTasks::begin(state, input)?.map(|begun| Self::Tasks(begun.into())),
        })
    }

    /// Gives itself back while its list has more pieces.
    pub fn proceed(self, state: &mut State) -> Stored<Option<Self>> {
        Ok(match self {
            Self::Tasks(tasks) => tasks.proceed(state)?,
            Self::Decided(..) if state.staged_list().is_some() => Some(self),
            Self::Decided(peer, request, answer) => {
                state.answer(peer, request, *answer);
                None
            }
            Self::Semaphores(semaphores) => semaphores.proceed(state)?.map(|rest| Self::Semaphores(rest.into())),
        })
    }
}

impl ManyTasks {
    fn begin(state: &mut State, input: Input) -> Stored<Option<Self>> {
        match input {
            Input::Agent(peer, FromAgent::Finished(mut report)) => {
                let (attempts, mut lines) = (attempts_of(&report), std::mem::take(&mut report.emits));
                let forward = std::mem::take(&mut report.forward);
                let source = results::source_of_follow_on(state, &attempts, forward, &mut lines)?;
                let app = state.app_of_slot(state.attempts()[&report.attempt].slot);
                let staging = Staging::begin(state, app, source, lines);
                Ok(Some(Self { staging, peer, purpose: Purpose::FollowOn(report) }))
            }
            Input::Call(peer, _, Call { id, request: Request::Change(change) }) => {
                let answer = match state.stored_answer(id)? {
                    Some(reply) => Ok(reply),
                    None => match refusal_of(begin_change(state, id, change))? {
                        Ok((staging, purpose)) => return Ok(Some(Self { staging, peer, purpose })),
                        Err(refusal) => Err(refusal),
                    },
                };
                state.answer(peer, id, answer);
                Ok(None)
            }
            _ => unreachable!("no other input has a long list"),
        }
    }

    fn proceed(mut self, state: &mut State) -> Stored<Option<LongInput>> {
        let is_current = match &self.purpose {
            Purpose::FollowOn(report) => may_succeed(state, self.peer, report),
            Purpose::AddTasks { .. } | Purpose::CreateApp { .. } => true,
        };
        let checked = if is_current { refusal_of(self.staging.do_piece(state))?.transpose() } else { None };
        if is_current && checked.is_none() {
            return Ok(Some(LongInput::Tasks(self.into())));
        }
        let (request, answer) = match self.purpose {
            Purpose::FollowOn(report) => return record_result(state, self.peer, *report, checked).map(|()| None),
            Purpose::AddTasks { request, app } => {
                slot_faults::recheck_soon(state, app);
                (request, checked.expect("a request stays current").map(Reply::Added))
            }
            Purpose::CreateApp { request, app, warnings } => {
                let checked = checked.expect("a request stays current");
                let started =
                    checked.map_err(Fault::from).and_then(|added| specs::start_app(state, app, added, warnings));
                (request, refusal_of(started)?)
            }
        };
        staging::decide(state, answer.is_ok())?;
        if let Ok(reply) = &answer {
            state.store_answer(request, reply)?;
        }
        Ok(Some(LongInput::Decided(self.peer, request, answer.into())))
    }
}

fn begin_change(state: &mut State, request: RequestId, change: Change) -> Handled<(Staging, Purpose)> {
    match change {
        Change::AddTasks { app, tasks, .. } => {
            archive::unarchive_subject(state, Subject::App(app))?;
            state.find_app(app)?;
            Ok((Staging::begin(state, app, Source::default(), tasks), Purpose::AddTasks { request, app }))
        }
        Change::CreateApp { spec, tasks, .. } => {
            let (app, warnings) = specs::insert_app(state, *spec)?;
            let staging = Staging::begin(state, app, Source::default(), tasks);
            state.edit_staged_list().new_app = Some(app);
            Ok((staging, Purpose::CreateApp { request, app, warnings }))
        }
        _ => unreachable!("no other change has a long list"),
    }
}

/// `checked` is None if the attempt was called off, or its agent's connection ended, before the end of its list.
fn record_result(
    state: &mut State,
    peer: PeerId,
    mut report: Report,
    checked: Option<Result<Added, Refusal>>,
) -> Stored<()> {
    match checked {
        Some(Ok(_)) => {}
        Some(Err(refusal)) => {
            report.outcome = Outcome::of(Cause::BadFollowOn);
            report.measured.details_mut().message = Some(refusal.message);
        }
        None => report.outcome = Outcome::of(Cause::Interrupted),
    }
    let has_succeeded = match state.host_of_peer(peer) {
        Some(host) => results::record_report(state, host, report)?,
        None => false,
    };
    staging::decide(state, has_succeeded)
}

/// Passes a store error on, and gives a refusal as a value.
fn refusal_of<T>(handled: Handled<T>) -> Stored<Result<T, Refusal>> {
    match handled {
        Ok(value) => Ok(Ok(value)),
        Err(Fault::Refused(refusal)) => Ok(Err(refusal)),
        Err(Fault::Store(error)) => Err(error),
    }
}
