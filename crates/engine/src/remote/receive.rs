//! The receiving end of a stream of tasks from another server.

use crate::tasks::{List, Source};
use crate::{Engine, Fault, Handled};
use scalebox_model::*;
use scalebox_protocol::{Delivery, REMOTE_LINE, Refusal, RefusalKind, RemoteApp, Reply};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Inflow {
    /// By round, the number of the last task that has arrived.
    arrived: BTreeMap<u64, u64>,
    /// What was refused of tasks that the sender may still send again, for when our answer is lost.
    refusals: Vec<(u64, String)>,
}

impl Engine {
    pub(super) fn receive(&mut self, Delivery { to, stream, round, list, first, tasks }: Delivery) -> Handled<Reply> {
        let app = self.receiver(&to, stream)?;
        let status = self.apps[&app].status;
        let arrived =
            self.apps[&app].inflows.get(&stream).and_then(|inflow| inflow.arrived.get(&round)).map_or(0, |last| *last);
        let fresh: Vec<_> = (first..).zip(tasks).filter(|(number, _)| *number > arrived).collect();
        if status.has_ended() && !fresh.is_empty() {
            return Err(RefusalKind::Invalid.because(format!("its app {app} is {status} and takes no tasks")).into());
        }
        let last = fresh.last().map_or(arrived, |(number, _)| *number);
        let fresh: Vec<_> = fresh.into_iter().map(|(number, task)| (number, self.localise(app, task))).collect();
        let mut refusals = Vec::new();
        let source = Source { list: list.map_or(List::Numbered, List::Stream), ..Source::default() };
        self.add_delivered(app, &source, &fresh, &mut refusals)?;
        let inflow = self.apps.edit(&app).inflows.entry(stream).or_default();
        inflow.arrived.insert(round, last);
        inflow.refusals.retain(|(number, _)| (first..=arrived).contains(number));
        inflow.refusals.extend(refusals);
        Ok(Reply::Texts(inflow.refusals.iter().map(|(number, why)| (number.to_string(), why.clone())).collect()))
    }

    /// A stream stays with the app at which it began, whatever newer app has the name.
    fn receiver(&self, to: &RemoteApp, stream: u64) -> Result<AppId, Refusal> {
        let name = match to {
            RemoteApp::Id(app) => return self.find_app(*app).map(|_| *app),
            RemoteApp::Named(name) => name,
        };
        let named = self.apps.iter().filter(|(_, app)| app.live.spec.name == *name);
        let best = named.max_by_key(|(id, app)| (app.inflows.contains_key(&stream), !app.status.has_ended(), **id));
        best.map(|(id, _)| *id).ok_or_else(|| RefusalKind::NotFound.because(format!("it has no app named `{name}`")))
    }

    fn localise(&self, app: AppId, mut task: NewTask) -> NewTask {
        let is_line = task.headers.remove(REMOTE_LINE).is_some() && !self.apps[&app].live.spec.every_line_is_a_task;
        if let Some(comma) = task.body.0.iter().position(|byte| *byte == b',').filter(|_| is_line)
            && let Ok(name) = str::from_utf8(&task.body.0[..comma])
            && self.find_module(app, name).is_ok()
        {
            task.module = Some(name.into());
            task.body.0.drain(..=comma);
        }
        NewTask { app: None, ..task }
    }

    /// One bad task must not hold up the stream, so a refused group is halved until the fault stands alone.
    fn add_delivered(
        &mut self,
        app: AppId,
        source: &Source,
        tasks: &[(u64, NewTask)],
        refusals: &mut Vec<(u64, String)>,
    ) -> Handled<()> {
        match (self.add_tasks(app, source, tasks.iter().map(|(_, task)| task.clone()).collect()), tasks) {
            (Err(Fault::Refused(refusal)), [(number, task)]) => {
                refusals.push((*number, format!("`{}` with {}: {refusal}", task.body, headers_json(&task.headers))));
                Ok(())
            }
            (Err(Fault::Refused(_)), _) => {
                let (early, late) = tasks.split_at(tasks.len() / 2);
                self.add_delivered(app, source, early, refusals)?;
                self.add_delivered(app, source, late, refusals)
            }
            (added, _) => added.map(drop),
        }
    }
}
