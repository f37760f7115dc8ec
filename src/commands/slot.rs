//! `slot`.

use super::example;
use crate::context::{Context, variable};
use crate::exit::not_found;
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_model::{SlotId, SlotStatus};
use scalebox_protocol::ask;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List an app's slots
    #[command(visible_alias = "ls", after_help = example!("scalebox slot list --module reduce --status ERROR"))]
    List(List),
    #[command(hide = true)]
    Status {
        #[command(flatten)]
        slot: OneSlot,
        #[command(flatten)]
        list: List,
    },
    /// Show a slot and the output of its hooks
    #[command(after_help = example!("scalebox slot show 5"))]
    Show(OneSlot),
    /// Turn a slot off, once its task has ended, or on again
    #[command(after_help = example!("scalebox slot set-status --slot-id 5 --status OFF"))]
    SetStatus {
        #[command(flatten)]
        slot: OneSlot,
        #[arg(long, ignore_case = true, value_parser = ["READY", "OFF"])]
        status: String,
    },
    /// Put slots that are in ERROR or quarantine back to work: all, or those that the options select
    #[command(after_help = example!("scalebox slot recover 5", "scalebox slot recover --app-id 3 --module reduce"))]
    Recover {
        #[command(flatten)]
        slot: OneSlot,
        #[command(flatten)]
        filter: Filter,
    },
}

#[derive(clap::Args)]
pub struct OneSlot {
    /// The slot
    id: Option<SlotId>,
    /// The same, as a flag
    #[arg(long, value_name = "ID", conflicts_with = "id")]
    slot_id: Option<SlotId>,
}

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    filter: Filter,
    /// Only slots that are READY, STARTING, ON, OFF or in ERROR
    #[arg(long)]
    status: Option<SlotStatus>,
    /// Print the slots that claim resources as `plan` and `simulate` read them; of all apps, unless one is named
    #[arg(long)]
    csv: bool,
}

#[derive(clap::Args)]
pub struct Filter {
    /// Only slots of this module
    #[arg(long, alias = "module-name")]
    module: Option<String>,
    /// Only slots on this host
    #[arg(long)]
    host: Option<String>,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::List(options) | Self::Status { slot: OneSlot { id: None, slot_id: None }, list: options } => {
                list(options, context)
            }
            Self::SetStatus { slot, status } => {
                context.change(ask::SwitchSlot { slot: slot.or_own()?, is_off: status.eq_ignore_ascii_case("OFF") })
            }
            Self::Show(slot) | Self::Status { slot, .. } => {
                let (id, app) = (slot.or_own()?, context.named_app()?);
                let slots = context.client.call(ask::Slots(app))?;
                let slot = slots.iter().find(|slot| slot.id == id);
                context.format().show(slot.ok_or_else(|| not_found(format!("there is no slot {id}")))?)
            }
            Self::Recover { slot, filter: Filter { mut module, host } } => {
                let app = context.named_app()?;
                if let Some(app) = app {
                    module = context.module_filter(app, module)?;
                }
                recover(ask::RecoverSlots { app, module, slot: slot.id.or(slot.slot_id), host }, context)
            }
        }
    }
}

impl OneSlot {
    fn or_own(&self) -> Result<SlotId> {
        self.id.or(self.slot_id).or(variable("SLOT_ID")?).context("which slot? Give its id")
    }
}

pub fn recover(change: ask::RecoverSlots, context: &mut Context) -> Result<()> {
    output::json(&serde_json::json!({"num_slots": context.change(change)?}))
}

fn list(List { filter, status, csv }: List, context: &mut Context) -> Result<()> {
    let app = if csv { context.named_app()? } else { context.app_to_list()? };
    let module = match app {
        Some(app) => context.module_filter(app, filter.module)?,
        None if csv => filter.module,
        None => return Ok(()),
    };
    let mut slots = context.client.call(ask::Slots(app))?;
    slots.retain(|slot| {
        module.as_ref().is_none_or(|module| slot.module == *module)
            && filter.host.as_ref().is_none_or(|host| slot.host == *host)
            && status.is_none_or(|status| slot.status == status)
    });
    if csv {
        return super::live::print_slots(&slots, context);
    }
    context.format().list(&slots, &["id", "module", "host", "seq", "status", "task", "reason"])
}
