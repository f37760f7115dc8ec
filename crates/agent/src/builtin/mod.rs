//! The built-in modules. Each is a run script like any other, and reaches the engine through its runner.

mod cron;
mod dir_list;
mod file_copy;
pub mod location;
mod relay;
mod schedule;
mod transfer;

use crate::files::append;
use anyhow::{Context, anyhow, bail};
use scalebox_model::{AppId, Builtin, Headers, NewTask, Text, VtaskRole, headers_json, parse_headers, parse_task_line};
use scalebox_protocol::{Ask, Call, Channel, FromReply, FromServer, SLOT_SOCKET_VARIABLE, ToServer, ask, connect_unix};
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

pub const ENTRY: &str = "internal-builtin";

/// The tool's exit code becomes the task's, so that `retry_rules` can tell a broken link from a missing file.
#[derive(Debug, thiserror::Error)]
#[error("{0} ended with {1}")]
pub struct ToolFailed(&'static str, pub std::process::ExitStatus);

struct Task {
    app: AppId,
    body: Text,
    headers: Headers,
    runner: Channel<UnixStream>,
    /// A script of the module's own has called it, and goes on afterwards.
    is_nested: bool,
}

/// `NAME BODY HEADERS`.
pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let argument = |position: usize| arguments.get(position).cloned().unwrap_or_default();
    let builtin: Builtin = argument(0).to_string_lossy().parse().map_err(|cause: String| anyhow!(cause))?;
    let socket = std::env::var_os(SLOT_SOCKET_VARIABLE).context("a built-in module runs only in a slot")?;
    let headers = arguments.get(2).map_or(Ok(Headers::new()), |json| parse_headers(&json.to_string_lossy()));
    let runner = connect_unix(socket.as_ref())?;
    let mut task = Task {
        is_nested: rustix::process::getppid() != Some(rustix::net::sockopt::socket_peercred(&runner)?.pid),
        app: std::env::var("APP_ID")?.parse().context("APP_ID")?,
        body: Text(argument(1).into_encoded_bytes()),
        headers: headers.map_err(|cause| anyhow!(cause))?,
        runner: Channel::new(runner),
    };
    match builtin {
        Builtin::DirList => dir_list::run(&mut task),
        Builtin::FileCopy => file_copy::run(&mut task),
        Builtin::Cron => cron::run(&mut task),
        Builtin::WaitQueue => start_vtask(&mut task),
    }
    .context(builtin)
}

impl Task {
    /// The header, else the variable of that name in upper case.
    fn option(&self, name: &str) -> Option<String> {
        self.spelled_option(&[name])
    }

    /// The same for an option with several spellings. A header of any spelling comes before every variable.
    fn spelled_option(&self, names: &[&str]) -> Option<String> {
        let headers = names.iter().filter_map(|name| self.headers.get(*name).cloned());
        let variables = names.iter().filter_map(|name| std::env::var(name.to_ascii_uppercase()).ok());
        headers.chain(variables).find(|value| !value.is_empty())
    }

    fn call<A: Ask>(&mut self, ask: A) -> anyhow::Result<A::Reply> {
        self.runner.send(&ToServer::Call(Call::new(ask)))?;
        match self.runner.receive()? {
            FromServer::Answer(_, answer) => Ok(FromReply::from_answer(answer)?),
            other => bail!("the runner answered {other:?}"),
        }
    }

    /// Adds follow-on tasks, which commit with this task's result. Those of a nested call go to `sink-tasks.txt`,
    /// where the calling script may discard them.
    fn emit(&mut self, mut tasks: Vec<NewTask>) -> anyhow::Result<()> {
        if self.is_nested {
            let modules = self.call(ask::ModuleNames(self.app))?;
            let lines = tasks.iter().map(|task| task_line(task, &modules)).collect::<anyhow::Result<Vec<_>>>()?;
            return add_to_work_file("sink-tasks.txt", &lines.concat());
        }
        if let Some(action) = std::env::var("CONFLICT_ACTION").ok().filter(|action| !action.is_empty()) {
            tasks
                .iter_mut()
                .for_each(|task| _ = task.headers.entry("conflict_action".into()).or_insert(action.clone()));
        }
        self.call(ask::AddTasks { app: self.app, tasks, direct: false }).map(drop)
    }
}

fn work_dir() -> anyhow::Result<PathBuf> {
    Ok(std::env::var_os("WORK_DIR").context("WORK_DIR is not set")?.into())
}

fn add_to_work_file(name: &str, lines: &[u8]) -> anyhow::Result<()> {
    append(&work_dir()?.join(name), lines).with_context(|| format!("cannot write {name}"))
}

/// The shortest line that is read back as this task.
fn task_line(task: &NewTask, modules: &[String]) -> anyhow::Result<Vec<u8>> {
    let (sink, headers) = (std::env::var("SINK_MODULE").ok(), format!(",{}", headers_json(&task.headers)));
    for module in [&task.module, &task.module.clone().or(sink)] {
        for headers in ["", &headers] {
            let start = module.as_ref().map(|module| format!("{module},")).unwrap_or_default();
            let line = [start.as_bytes(), &task.body.0, headers.as_bytes(), b"\n"].concat();
            let read = parse_task_line(&line, |name| modules.iter().any(|module| module == name));
            if read == Ok(Some(NewTask { module: module.clone(), ..task.clone() })) && !task.body.0.contains(&b'\n') {
                return Ok(line);
            }
        }
    }
    bail!("the body {:?} cannot be a line of sink-tasks.txt", task.body.to_string())
}

/// `wait-queue`. The engine offers it a task only while a permit is free, so it never waits itself.
fn start_vtask(task: &mut Task) -> anyhow::Result<()> {
    let modules = task.call(ask::Modules(Some(task.app)))?;
    let head = modules.into_iter().find(|module| module.vtask_role == Some(VtaskRole::Head));
    let module = Some(head.context("the app has no module with `vtask_role: head`")?.name);
    task.call(ask::BindVtask)?;
    let is_about_this_hop = |name: &str| ["from_", "last_from_", "to_"].iter().any(|start| name.starts_with(start));
    let mut headers = task.headers.clone();
    headers
        .retain(|name, _| !is_about_this_hop(name) && !["task_id", "_vtask_id", "_vtask_size_sema"].contains(&&**name));
    task.emit(vec![NewTask { module, body: task.body.clone(), headers, ..NewTask::default() }])
}
