//! End-to-end tests of the binary that need nothing but a Linux machine. One topic a file.

#[path = "../support/mod.rs"]
pub mod support;

mod agent_life;
mod app_files;
mod bad_input;
mod builtins;
mod disk_gates;
mod examples;
mod git_code;
mod hooks;
mod module_contract;
mod processes;
mod routing;
mod shared_state;
mod shell_functions;
mod slot_rules;
mod user_text;
