//! `status` and `explain`.

use crate::context::Context;
use crate::listing::Format;
use crate::output;
use crate::progress::{describe_counts, describe_waiting};
use anyhow::Result;
use scalebox_model::TaskId;
use scalebox_protocol::{Explanation, ask};
use serde_json::json;

#[derive(clap::Args)]
pub struct Explain {
    /// Only this module
    #[arg(long)]
    module: Option<String>,
    #[arg(from_global)]
    task_id: Option<TaskId>,
}

pub fn status(context: &mut Context) -> Result<()> {
    let status = context.client.call(ask::Status)?;
    if context.format() == Format::Json {
        return output::json(&status);
    }
    let server = &status.server;
    let mut lines = vec![format!("server  pid {}, version {}, in {}", server.pid, server.version, server.home)];
    lines.extend(server.listen.iter().map(|address| format!("listen  {address}")));
    lines.push(format!("store   {}", server.store));
    lines.extend(server.unwritable.iter().map(|reason| format!("store   refuses changes: {reason}")));
    lines.push(format!("hosts   {} up of {}", status.hosts_up, status.hosts));
    lines.push(format!("slots   {} on", status.slots_on));
    lines.push(format!("apps    {}", status.apps));
    lines.push(format!("tasks   {}", describe_counts(&status.tasks)));
    output::line(lines.join("\n"))
}

impl Explain {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let app = match self.module {
            Some(_) if self.task_id.is_none() => Some(context.app_or_newest()?),
            _ => context.named_app()?,
        };
        let module = match app {
            Some(app) => context.module_filter(app, self.module)?,
            None => self.module,
        };
        let explanation = context.client.call(ask::Explain { app, module, task: self.task_id })?;
        match context.format() {
            Format::Json => output::json(&with_messages(&explanation)),
            Format::Plain(_) => output::line(in_words(&explanation)),
        }
    }
}

/// Each reason as its numbers, and beside them as a sentence.
fn with_messages(explanation: &Explanation) -> serde_json::Value {
    let mut value = json!(explanation);
    for (index, waiting) in explanation.waiting.iter().enumerate() {
        value["waiting"][index]["message"] = waiting.message().into();
    }
    value
}

fn in_words(explanation: &Explanation) -> String {
    let stalled = explanation.stalled.iter();
    let mut lines: Vec<_> =
        stalled.map(|app| format!("app {app} is stalled: nothing runs and nothing can start")).collect();
    lines.extend(explanation.waiting.iter().map(describe_waiting));
    lines.extend(explanation.note.clone());
    if lines.is_empty() { "nothing waits".into() } else { lines.join("\n") }
}
