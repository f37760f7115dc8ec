//! End-to-end tests of the binary that need nothing but a Linux machine. One topic a file.

#[path = "../support/mod.rs"]
pub mod support;

mod admission;
mod agent_life;
mod app_files;
mod autoscaling;
mod backup;
mod bad_input;
mod bad_slots;
mod builtins;
mod capacity;
mod commands;
mod disk_gates;
mod examples;
mod filter;
mod getting_hosts;
mod getting_started;
mod git_code;
mod hooks;
mod hosts;
mod http;
mod manual;
mod module_contract;
mod once;
mod placement;
mod processes;
mod python;
mod records;
mod remote;
mod resident;
mod resources;
mod retries;
mod routing;
mod security;
mod server_life;
mod services;
mod shared_commands;
mod shared_state;
mod shell_functions;
mod slot_rules;
mod steering;
mod streaming;
mod terminal;
mod user_text;
mod vtask_recovery;
mod vtasks;
