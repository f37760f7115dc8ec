//! `event`.

use super::{example, task};
use crate::context::{Context, variable};
use crate::exit::not_found;
use anyhow::{Context as _, Result};
use scalebox_model::{SlotId, TaskId};
use scalebox_protocol::{EventView, NewEvent, ask};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List events, oldest first: all, or those of the app that is named
    #[command(visible_alias = "ls", after_help = example!("scalebox event list --app-id 3"))]
    List {
        #[arg(from_global)]
        task_id: Option<TaskId>,
    },
    /// Show an event
    #[command(after_help = example!("scalebox event show 12"))]
    Show { id: u64 },
    /// Record an event about a task
    #[command(after_help = example!("scalebox event task-add checksum WARN 3 'second read differs'"))]
    TaskAdd {
        #[command(flatten)]
        words: Words,
        #[arg(from_global)]
        task_id: Option<TaskId>,
    },
    /// Record an event about a slot
    #[command(after_help = example!("scalebox event slot-add gpu ERROR 1 'no device'"))]
    SlotAdd {
        #[command(flatten)]
        words: Words,
        /// The slot [default: $SLOT_ID]
        #[arg(long, value_name = "ID")]
        slot_id: Option<SlotId>,
    },
    /// Record any other event
    #[command(after_help = example!("scalebox event misc-add archive INFO 0 mounted '{\"tape\":7}'"))]
    MiscAdd(Words),
}

#[derive(clap::Args)]
pub struct Words {
    tag: String,
    level: String,
    #[arg(allow_negative_numbers = true)]
    code: Option<i64>,
    text: Option<String>,
    /// Further facts, as JSON
    #[arg(value_name = "JSON")]
    details: Option<String>,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let event = match self {
            Self::List { task_id } => return list(task_id, context),
            Self::Show { id } => return show(id, context),
            Self::TaskAdd { words, task_id } => NewEvent { task: Some(task::or_own_task(task_id)?), ..words.event()? },
            Self::SlotAdd { words, slot_id } => {
                let slot = slot_id.or(variable("SLOT_ID")?).context("which slot? Give --slot-id")?;
                NewEvent { slot: Some(slot), ..words.event()? }
            }
            Self::MiscAdd(words) => words.event()?,
        };
        let app = context.named_app()?;
        context.change(ask::AddEvent(NewEvent { app, ..event }))
    }
}

impl Words {
    fn event(self) -> Result<NewEvent> {
        let json = self.details.filter(|json| !json.is_empty());
        if let Some(json) = &json {
            serde_json::from_str::<serde::de::IgnoredAny>(json).context("the event's last argument is not JSON")?;
        }
        let Self { tag, level, code, text, .. } = self;
        Ok(NewEvent { tag, level, code, text: text.unwrap_or_default(), json, ..NewEvent::default() })
    }
}

fn list(task: Option<TaskId>, context: &mut Context) -> Result<()> {
    let app = context.named_app()?;
    let columns = ["id", "time", "app_id", "task_id", "level", "tag", "code", "text"];
    context.format().list_pages(&columns, |last: Option<&EventView>| {
        context.client.call(ask::Events { app, task, after: last.map_or(0, |event| event.id) })
    })
}

fn show(id: u64, context: &mut Context) -> Result<()> {
    let read = ask::Events { app: context.named_app()?, task: None, after: id.saturating_sub(1) };
    let event = context.client.call(read)?.into_iter().find(|event| event.id == id);
    context.format().show(&event.ok_or_else(|| not_found(format!("there is no event {id}")))?)
}
