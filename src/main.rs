//! The `scalebox` command line.

mod batches;
mod client;
mod commands;
mod context;
mod exit;
mod graph_input;
mod input;
mod job_limit;
mod leader;
mod left_out;
mod listing;
mod maths;
mod new_tasks;
mod other_release;
mod output;
mod progress;
mod requests;
mod sources;
mod tags;

use clap::Parser;
use commands::CommandLine;
use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments = match scalebox_agent::command_line(std::env::args_os().collect()) {
        Ok(arguments) => arguments,
        Err(usage) => return exit::report(&anyhow::anyhow!(usage)),
    };
    if let Some(code) =
        scalebox_agent::run_internal(&arguments).or_else(|| commands::parallel::run_if_named(&arguments))
    {
        return code;
    }
    match CommandLine::from_shortcut(&arguments).map_or_else(|| CommandLine::try_parse_from(&arguments), Ok) {
        Ok(line) => line.execute().map_or_else(|error| exit::report(&error), |()| ExitCode::SUCCESS),
        Err(error) if let Some(why) = left_out::explain(&arguments, &error) => exit::report(&anyhow::anyhow!(why)),
        Err(error) => {
            let _ = error.print();
            // clap's own code for bad usage is 2, which scripts read as "not found".
            if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
        }
    }
}
