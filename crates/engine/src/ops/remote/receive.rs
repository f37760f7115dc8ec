//! The receiving end of a stream of tasks from another server.

use crate::ops::tasks::emit;
use crate::ops::tasks::emit::{List, Source};
use crate::state::{Fault, Handled, State};
use scalebox_model::*;
use scalebox_protocol::{Delivery, REMOTE_LINE, Refusal, RefusalKind, RemoteApp, Reply};

pub(super) fn receive(
    state: &mut State,
    Delivery { to, stream, round, list, first, tasks }: Delivery,
) -> Handled<Reply> {
    let app = receiver(state, &to, stream)?;
    let status = state.app(app).status;
    let arrived =
        state.app(app).inflows.get(&stream).and_then(|inflow| inflow.arrived.get(&round)).map_or(0, |last| *last);
    let fresh: Vec<_> = (first..).zip(tasks).filter(|(number, _)| *number > arrived).collect();
    if status.has_ended() && !fresh.is_empty() {
        return Err(RefusalKind::Invalid.because(format!("its app {app} is {status} and takes no tasks")).into());
    }
    let last = fresh.last().map_or(arrived, |(number, _)| *number);
    let fresh: Vec<_> = fresh.into_iter().map(|(number, task)| (number, localise(state, app, task))).collect();
    let mut refusals = Vec::new();
    let source = Source { list: list.map_or(List::Numbered, List::Stream), ..Source::default() };
    add_delivered(state, app, &source, &fresh, &mut refusals)?;
    let inflow = state.edit_app(app).inflows.entry(stream).or_default();
    inflow.arrived.insert(round, last);
    inflow.refusals.retain(|(number, _)| (first..=arrived).contains(number));
    inflow.refusals.extend(refusals);
    Ok(Reply::Texts(inflow.refusals.iter().map(|(number, why)| (number.to_string(), why.clone())).collect()))
}

/// A stream stays with the app at which it began, whatever newer app has the name.
fn receiver(state: &State, to: &RemoteApp, stream: u64) -> Result<AppId, Refusal> {
    let name = match to {
        RemoteApp::Id(app) => return state.find_app(*app).map(|_| *app),
        RemoteApp::Named(name) => name,
    };
    let named = state.apps().iter().filter(|(_, app)| app.live.spec.name == *name);
    let best = named.max_by_key(|(id, app)| (app.inflows.contains_key(&stream), !app.status.has_ended(), **id));
    best.map(|(id, _)| *id).ok_or_else(|| RefusalKind::NotFound.because(format!("it has no app named `{name}`")))
}

fn localise(state: &State, app: AppId, mut task: NewTask) -> NewTask {
    let is_line = task.headers.remove(REMOTE_LINE).is_some() && !state.app(app).live.spec.every_line_is_a_task;
    if let Some(comma) = task.body.0.iter().position(|byte| *byte == b',').filter(|_| is_line)
        && let Ok(name) = str::from_utf8(&task.body.0[..comma])
        && state.find_module(app, name).is_ok()
    {
        task.module = Some(name.into());
        task.body.0.drain(..=comma);
    }
    NewTask { app: None, ..task }
}

/// One bad task must not hold up the stream, so a refused group is halved until the fault stands alone.
fn add_delivered(
    state: &mut State,
    app: AppId,
    source: &Source,
    tasks: &[(u64, NewTask)],
    refusals: &mut Vec<(u64, String)>,
) -> Handled<()> {
    match (emit::add_tasks(state, app, source, tasks.iter().map(|(_, task)| task.clone()).collect()), tasks) {
        (Err(Fault::Refused(refusal)), [(number, task)]) => {
            refusals.push((*number, format!("`{}` with {}: {refusal}", task.body, headers_json(&task.headers))));
            Ok(())
        }
        (Err(Fault::Refused(_)), _) => {
            let (early, late) = tasks.split_at(tasks.len() / 2);
            add_delivered(state, app, source, early, refusals)?;
            add_delivered(state, app, source, late, refusals)
        }
        (added, _) => added.map(drop),
    }
}
