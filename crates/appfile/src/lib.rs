//! Text to a checked app or cluster, with every error at its line.
//!
//! Each entry point adds its errors and warnings to a [`Report`], and gives None if there was an error.

mod app;
mod backend;
mod cluster;
mod command_name;
mod context;
mod env_file;
mod git;
mod idle_settings;
mod implied;
mod left_out;
mod module;
mod needs;
mod parallel;
mod pipeline;
mod placeholders;
mod reader;
mod report;
mod schema;
mod scripts;
mod semaphores;
mod setting_table;
mod setting_values;
mod settings;
mod shell;
mod slot_rules;
mod text_file;
mod variables;
mod volumes;
mod yaml;

pub use app::{AppFile, AppSource, DEFAULT_APP_FILE, read_app, read_app_from_text};
pub use command_name::name_of_shell_line;
pub use context::Context;
pub use git::is_git_address;
pub use implied::{CodeApp, CommandApp};
pub use pipeline::{Plan, PlannedTask};
pub use placeholders::has_own_placeholders;
pub use report::Report;
pub use schema::json_schema;
pub use semaphores::{parse_semaphores, read_semaphore_file};
pub use setting_table::DATA_ROOT;
pub use variables::{read_named_files, read_reviver};
