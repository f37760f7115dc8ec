//! The options of `parallel`, under GNU parallel's names.

use super::halt::Halt;
use crate::job_limit::JobLimit;
use crate::requests::RequestOptions;
use crate::sources::Separator;
use clap::builder::{OsStringValueParser, TypedValueParser as _};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Parallel {
    /// The command, then lists after ::: and files of lines after ::::, which ::::+ and :::+ pair up
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    pub(super) words: Vec<OsString>,
    /// Quote the command's words too, so that the shell reads none as code
    #[arg(long, short = 'q')]
    pub(super) quote: bool,
    /// Use this text in place of {}
    #[arg(short = 'I', value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) body_mark: Option<OsString>,
    /// Scripts give these to GNU parallel to keep it quiet.
    #[arg(long, hide = true, aliases = ["no-notice", "gnu"])]
    will_cite: bool,
    #[command(flatten, next_help_heading = "Input")]
    pub(super) input: InputOptions,
    #[command(flatten, next_help_heading = "Output")]
    pub(super) output: OutputOptions,
    #[command(flatten, next_help_heading = "Control")]
    pub(super) control: ControlOptions,
    #[command(flatten, next_help_heading = "Resources")]
    pub(super) request: RequestOptions,
    /// Run the jobs on this cluster's hosts, not only on this machine
    #[arg(long, value_name = "NAME", value_parser = crate::commands::agent::name, help_heading = "Resources")]
    pub(super) cluster: Option<String>,
    /// Run the jobs in this container image, which sees the working directory
    #[arg(long, value_name = "IMAGE", help_heading = "Resources")]
    pub(super) image: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct InputOptions {
    /// Read lines from this file, as after ::::
    #[arg(long, short = 'a', alias = "argfile", value_name = "FILE")]
    pub arg_file: Vec<PathBuf>,
    /// Take one value from each source, not every combination
    #[arg(long, alias = "xapply")]
    pub link: bool,
    /// Lines end with a NUL byte, as from `find -print0`
    #[arg(long, short = '0', overrides_with = "delimiter")]
    pub null: bool,
    /// Lines end with this text, which may hold \t, \n, \r and octal codes
    #[arg(long, short = 'd', value_name = "TEXT", allow_hyphen_values = true,
        value_parser = OsStringValueParser::new().try_map(delimiter))]
    pub delimiter: Option<Box<[u8]>>,
    /// Cut each line at this regex into the columns {1}, {2} and so on
    #[arg(long, short = 'C', alias = "col-sep", value_name = "REGEX", allow_hyphen_values = true,
        value_parser = Separator::parse)]
    pub colsep: Option<Separator>,
    /// The first line names the columns, for {name}
    #[arg(long, value_name = ":", value_parser = [":", "1"], hide_possible_values = true)]
    pub header: Option<String>,
    /// Skip blank lines
    #[arg(long, short = 'r', alias = "norunifempty")]
    pub no_run_if_empty: bool,
    /// Give each job this many lines
    #[arg(long, short = 'n', alias = "maxargs", value_name = "N")]
    pub max_args: Option<usize>,
    /// The same, and repeat the word around {} for each
    #[arg(long, short = 'N', alias = "maxreplaceargs", value_name = "N")]
    pub max_replace_args: Option<usize>,
    /// Give each job as many lines as fit, and spread the last ones over the jobs that run at once
    #[arg(short = 'm')]
    pub many: bool,
    /// The same, and repeat the word around {} for each
    #[arg(short = 'X')]
    pub many_in_context: bool,
}

#[derive(clap::Args)]
pub(super) struct OutputOptions {
    /// Print outputs in the order of the input
    #[arg(long, short = 'k', aliases = ["keeporder", "keep"])]
    pub keep_order: bool,
    /// Start each line of output with the job's values and a tab
    #[arg(long)]
    pub tag: bool,
    /// The same with this text, which may hold placeholders
    #[arg(long, alias = "tag-string", value_name = "TEXT", allow_hyphen_values = true)]
    pub tagstring: Option<OsString>,
    /// Print each job's output whole when it ends, which is the default
    #[arg(long, conflicts_with = "ungroup")]
    pub group: bool,
    /// Print whole lines while the jobs run
    #[arg(long, aliases = ["lb", "linebuffer", "line-buffered", "linebuffered"], conflicts_with = "ungroup")]
    pub line_buffer: bool,
    /// Print output while the jobs run, with no tags
    #[arg(long, short = 'u')]
    pub ungroup: bool,
    /// Write the outputs under this directory, to files that placeholders name, or to a .csv, .tsv or .json file
    #[arg(long, aliases = ["result", "res"], value_name = "NAME", allow_hyphen_values = true)]
    pub results: Option<OsString>,
    /// Write a line for each job that has ended; +FILE appends
    #[arg(long, alias = "jl", value_name = "FILE")]
    pub joblog: Option<OsString>,
    /// Show a progress bar, after reading all of the input
    #[arg(long)]
    pub bar: bool,
    /// Show the time that is left, after reading all of the input
    #[arg(long)]
    pub eta: bool,
    /// Print the commands, and run none
    #[arg(long, aliases = ["dryrun", "dr"])]
    pub dry_run: bool,
}

#[derive(clap::Args)]
pub(super) struct ControlOptions {
    /// Run this many at once: N, 0 for no limit, 50% of the CPUs, or -1 for all but one [default: 100%]
    #[arg(long, short = 'j', short_alias = 'P', aliases = ["max-procs", "maxprocs"], value_name = "N",
        allow_hyphen_values = true, value_parser = JobLimit::parse)]
    pub jobs: Option<JobLimit>,
    /// Try a job this many times in all; 0 is until it succeeds
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// End a job after this long: seconds, or a time such as 1h30m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Leave this long between the starts of two jobs
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub delay: Option<Duration>,
    /// Stop early: now or soon, then fail, success or done and a count, as in now,fail=1 or soon,fail=20%
    #[arg(long, aliases = ["halt-on-error", "haltonerror"], value_name = "WHEN", allow_hyphen_values = true,
        value_parser = Halt::parse, default_value = "never")]
    pub halt: Halt,
    /// Skip the jobs that the --joblog or --results has
    #[arg(long)]
    pub resume: bool,
    /// Skip the jobs that have succeeded according to the --joblog
    #[arg(long, alias = "resumefailed")]
    pub resume_failed: bool,
}

fn delimiter(text: OsString) -> Result<Box<[u8]>, &'static str> {
    if text.is_empty() { Err("an empty delimiter is not supported") } else { Ok(unescaped(text.as_bytes()).into()) }
}

/// Reads `\t`, `\n`, `\r` and octal codes such as `\033`. Any other backslash is text.
pub(super) fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    loop {
        let (byte, length) = match text {
            [] => return plain,
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b'0'..=b'7', ..] => {
                let digits = text[1..].iter().take(3).take_while(|digit| (b'0'..=b'7').contains(*digit));
                digits.fold((0_u8, 1), |(code, length), digit| (code << 3 | (digit - b'0'), length + 1))
            }
            [byte, ..] => (*byte, 1),
        };
        plain.push(byte);
        text = &text[length..];
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    const UNITS: [(char, f64); 4] = [('d', 86_400.0), ('h', 3_600.0), ('m', 60.0), ('s', 1.0)];
    let seconds = |part: &str| {
        let (unit, size) = UNITS.into_iter().find(|(unit, _)| part.ends_with(*unit)).unwrap_or(('s', 1.0));
        Some(part.trim_end_matches(unit).parse::<f64>().ok()? * size)
    };
    let sum: Option<f64> = text.split_inclusive(UNITS.map(|(unit, _)| unit)).map(seconds).sum();
    let sum = sum.ok_or("it must be seconds, or a time such as 1h30m; a percentage and `auto` are not supported")?;
    crate::commands::seconds(&sum.to_string())
}
