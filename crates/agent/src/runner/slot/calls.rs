//! Which task a `scalebox` call belongs to, and who answers it.

use super::{Program, Slot};
use crate::runner::AgentLink;
use crate::wire::FromRunner;
use scalebox_model::{NewTask, TaskId};
use scalebox_protocol::{Added, Answer, Call, Change, Query, Refusal, RefusalKind, Reply, Request};

impl Slot {
    /// Answers what the runner can answer itself, and passes the rest on.
    pub fn take_call(&mut self, agent: &mut AgentLink, mut call: Call, named: Option<TaskId>) -> Option<Answer> {
        let task = match (self.resident_caller(&call.request, named), &mut self.running, &mut self.serving.script) {
            (Err(refusal), ..) => return Some(Err(refusal)),
            (_, Some((Program::Task(task), _)), _) => Some((task.attempts[0], &mut task.emits)),
            (Ok(Some(index)), _, Some(script)) => {
                script.asked.get_mut(index).map(|asked| (asked.attempt, &mut asked.emits))
            }
            _ => None,
        };
        let is_within_gang = matches!(call.request, Request::Gang(_));
        match (&mut call.request, task) {
            (Request::Query(Query::ModuleNames(app)), _) if *app == self.config.app => {
                Some(Ok(Reply::Names(self.config.module_names.to_vec())))
            }
            (
                Request::Change(Change::AddTasks { app, tasks, direct: false })
                | Request::ChangeEachAttempt(Change::AddTasks { app, tasks, direct: false }),
                Some((_, emits)),
            ) => {
                let other_app = Some(*app).filter(|app| *app != self.config.app);
                let added = Reply::Added(Added { created: tasks.len() as u64, ..Added::default() });
                let tasks = tasks.drain(..).map(|task| NewTask { app: task.app.or(other_app), ..task }).collect();
                let kept = emits.add_all(&self.config, tasks);
                Some(kept.map(|()| added).map_err(|cause| RefusalKind::Invalid.because(cause)))
            }
            (_, task) => {
                let attempt = task.map(|(attempt, _)| attempt);
                // A command in another member is part of the task's own work.
                if !is_within_gang {
                    self.declared.note_call();
                }
                agent.send(&FromRunner::Call(attempt, call));
                None
            }
        }
    }

    /// Which of a resident script's tasks makes a call. A change that is recorded against a task is refused if that is
    /// unclear.
    fn resident_caller(&self, request: &Request, named: Option<TaskId>) -> Result<Option<usize>, Refusal> {
        let Some(asked) = self.serving.script.as_ref().map(|script| &script.asked) else { return Ok(None) };
        let is_recorded =
            matches!(request, Request::Change(Change::AddTasks { .. } | Change::Shared(_) | Change::BindVtask));
        let refuse = |message| Err(RefusalKind::Invalid.because(message));
        match named.map(|task| (task, asked.iter().position(|asked| asked.task == task))) {
            Some((_, Some(index))) => Ok(Some(index)),
            Some((task, None)) if is_recorded => {
                refuse(format!("task {task} is not one that this resident script is working on"))
            }
            None if is_recorded && asked.len() > 1 => {
                refuse("this resident script has several tasks: name one with --task-id".into())
            }
            _ => Ok((!asked.is_empty()).then_some(0)),
        }
    }
}
