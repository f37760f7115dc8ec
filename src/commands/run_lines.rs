//! What `run -- CMD` has of `parallel`: lists after `:::`, columns, job numbers, `-j`, `--tag` and `--dry-run`.

use crate::input::Input;
use crate::job_limit::JobLimit;
use crate::new_tasks::{TaskOptions, Template};
use crate::output;
use crate::sources::{self, Format, Rows, Separator, Source};
use crate::tags::Tagger;
use anyhow::{Result, anyhow, ensure};
use scalebox_appfile::has_own_placeholders;
use scalebox_model::{Launch, LineCommand, LineSyntax, Run, Subject, shell_line};
use std::ffi::OsString;

#[derive(clap::Args)]
#[group(requires = "command")]
pub struct LineOptions {
    /// As --slots, and also 0 for no limit or 50% of the CPUs
    #[arg(long, short = 'j', value_name = "N", conflicts_with = "slots", value_parser = JobLimit::parse)]
    jobs: Option<JobLimit>,
    /// Cut each line at this regex into {1}, {2} and so on; with `--header :` the first line names them, for {name}
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, value_parser = Separator::parse)]
    colsep: Option<Separator>,
    /// Start each line of output with the task's line and a tab
    #[arg(long)]
    pub tag: bool,
}

/// The input of a command, as rows.
pub struct Lines {
    pub syntax: LineSyntax,
    has_numbers: bool,
    rows: Rows,
}

impl LineOptions {
    pub fn slots(&self, is_on_a_cluster: bool) -> Result<Option<u32>> {
        match self.jobs {
            Some(limit) if is_on_a_cluster => limit.on_a_cluster(),
            limit => limit.map(JobLimit::on_this_machine).transpose(),
        }
    }

    /// Takes the lists off the command. None where each piped line is simply a body.
    pub fn open(&self, command: &mut Vec<String>, tasks: &mut TaskOptions, is_dry_run: bool) -> Result<Option<Lines>> {
        if command.is_empty() {
            return Ok(None);
        }
        let start = command.iter().position(|word| sources::starts_a_source(word.as_ref()));
        let start = start.filter(|start| !has_own_placeholders(&command[..*start])).unwrap_or(command.len());
        let lists: Vec<_> = command.drain(start..).map(OsString::from).collect();
        ensure!(!command.is_empty(), "no command comes before `{}`", lists[0].display());
        let has_header = tasks.takes_header_row();
        let plain = LineCommand::new(command, LineSyntax::default());
        let has_numbers = plain.placeholders().any(|placeholder| placeholder.subject == Subject::JobNumber);
        if lists.is_empty() && self.colsep.is_none() && !(has_header || has_numbers || is_dry_run) {
            return Ok(None);
        }
        ensure!(
            tasks.graph.is_none(),
            "--graph gives the command its tasks, so it takes no `:::`, --colsep, header row or {{#}}"
        );
        let mut sources: Vec<_> = tasks.task_file.iter().map(Source::file).chain(Source::all_in(&lists)).collect();
        if sources.is_empty() {
            ensure!(lists.is_empty(), "no file follows `::::`");
            sources.push(Source::file(if crate::input::may_read_stdin() { "-" } else { "/dev/null" }));
        }
        let has_columns = sources.len() > 1 || self.colsep.is_some() || has_header;
        let format = Format {
            delimiter: vec![if tasks.null { 0 } else { b'\n' }],
            separator: self.colsep.clone(),
            has_header,
            skips_blank_lines: false,
            tidies_files: !tasks.null,
            links_all: false,
        };
        let (names, rows) = sources::open(sources, format)?;
        Ok(Some(Lines { syntax: LineSyntax { has_columns, names, only_body: false }, has_numbers, rows }))
    }
}

impl Lines {
    pub fn into_input(self, template: Template) -> Result<Input> {
        let Self { syntax, has_numbers, rows } = self;
        Input::of_bodies(rows.map(move |row| Ok(syntax.body(row?))), has_numbers, template)
    }

    /// `--dry-run`: each task's command, as a shell would need it.
    pub fn print_commands(self, launch: &Launch, has_tags: bool) -> Result<()> {
        let (Some(Run::Argv(argv)), Some(syntax)) = (&launch.run, &launch.line) else {
            unreachable!("it is a command's")
        };
        let command = LineCommand::new(argv, syntax.clone());
        for (row, number) in self.rows.zip(1_u64..) {
            let (row, number) = (row?, number.to_string());
            let mut tagger = Tagger::new(has_tags.then(|| row.join(&b' ')));
            let argv = command.argv(&syntax.body(row), Some(&number), "1", |_| Ok(()));
            let argv = argv.map_err(|cause| anyhow!("task {number}: {cause}"))?;
            output::write(&tagger.tagged(&[shell_line(&argv), b"\n".into()].concat()))?;
        }
        Ok(())
    }
}
