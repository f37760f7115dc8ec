//! End-to-end tests of the binary that need nothing but a Linux machine. One topic a file.

#[path = "../support/mod.rs"]
pub mod support;

mod app_files;
mod bad_input;
mod examples;
mod git_code;
mod module_contract;
mod routing;
mod shared_state;
mod slot_rules;
mod user_text;
