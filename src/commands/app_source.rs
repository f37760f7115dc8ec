//! From the words of a command to a checked app or cluster file, and `validate`.

use crate::client::Client;
use crate::exit::Exit;
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_appfile::{
    AppFile, AppSource, CodeApp, DEFAULT_APP_FILE, Report, is_git_address, read_app, read_named_files,
};
use scalebox_model::{Invocation, counted};
use scalebox_protocol::{Home, ask};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

#[derive(clap::Args, Default)]
pub struct FileOptions {
    /// The app file [default: app.yaml]
    #[arg(long, short = 'f', alias = "file", value_name = "FILE")]
    pub app_file: Option<PathBuf>,
    #[arg(from_global)]
    env_file: Vec<PathBuf>,
    #[arg(skip)]
    pub earlier: Invocation,
    /// `run --cluster`.
    #[arg(skip)]
    pub chosen_cluster: Option<String>,
    #[arg(skip)]
    shows_notes: bool,
}

#[derive(clap::Args)]
pub struct Validate {
    /// The app's directory, file or git address [default: app.yaml]
    #[arg(value_name = "DIR|FILE", conflicts_with = "app_file")]
    place: Option<PathBuf>,
    #[command(flatten)]
    files: FileOptions,
}

/// Whether reading a file may start a server, to ask it for a cluster's data root.
#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    Start,
    OnlyIfRunning,
}

impl FileOptions {
    /// The source that the flag or else `place` names.
    pub fn source(&self, place: Option<&Path>) -> Option<AppSource> {
        self.app_file.as_deref().or(place).map(source_at)
    }

    pub fn read(&self, source: &AppSource, server: Server) -> Result<AppFile> {
        self.checked(server, |context, report| read_app(source, context, report))
    }

    /// Prints every error and warning that `build` finds, and fails if there was an error.
    pub fn checked<T>(
        &self,
        server: Server,
        build: impl FnOnce(&scalebox_appfile::Context, &mut Report) -> Option<T>,
    ) -> Result<T> {
        let home = Home::from_env()?;
        let data_root = |cluster: &str| data_root(cluster, &home, server).map_err(|error| format!("{error:#}"));
        let context = scalebox_appfile::Context::of_process(&home.0, self.env_file.clone(), data_root);
        let mut context = context.context("cannot find the working directory")?;
        (context.attributes, context.earlier) = (scalebox_agent::own_attributes()?, self.earlier.clone());
        context.cluster.clone_from(&self.chosen_cluster);
        let mut report = if self.shows_notes { Report::with_notes() } else { Report::default() };
        let built = build(&context, &mut report);
        output::write_error(report.render(false).as_bytes());
        built.ok_or_else(|| Exit::FAILED.into())
    }
}

/// `-e FILE` on a command that reads no app: it supplies the variables that are not set, such as `APP_ID`.
pub fn supply_variables(env_file: Vec<PathBuf>) -> Result<()> {
    let files = FileOptions { env_file, ..FileOptions::default() };
    for (name, value) in files.checked(Server::OnlyIfRunning, read_named_files)? {
        if std::env::var_os(&name).is_none() {
            // SAFETY: no command has started a thread yet.
            unsafe { std::env::set_var(name, value) };
        }
    }
    Ok(())
}

impl Validate {
    pub fn execute(mut self) -> Result<()> {
        self.files.shows_notes = true;
        let file = match self.files.source(self.place.as_deref()).or_else(source_here) {
            Some(source) => self.files.read(&source, Server::OnlyIfRunning)?,
            None => self
                .files
                .checked(Server::OnlyIfRunning, |context, report| CodeApp::default().build(context, report))?,
        };
        let clusters = file.clusters.iter();
        let clusters = clusters.map(|cluster| ("cluster", &cluster.name, counted(cluster.hosts.len() as u64, "host")));
        let apps = file.app.iter().map(|app| ("app", &app.name, counted(app.modules.len() as u64, "module")));
        clusters
            .chain(apps)
            .try_for_each(|(kind, name, parts)| output::line(format_args!("{kind} {name} is valid: {parts}")))
    }
}

pub fn source_at(place: &Path) -> AppSource {
    match place.to_str() {
        Some(address) if is_git_address(address) => AppSource::Git(address.into()),
        _ if place.is_dir() => AppSource::Dir(place.into()),
        _ => AppSource::File(place.into()),
    }
}

/// The app file in the working directory, if there is one. A broken link counts, so that it is reported.
pub fn source_here() -> Option<AppSource> {
    std::fs::symlink_metadata(DEFAULT_APP_FILE).ok().map(|_| AppSource::File(DEFAULT_APP_FILE.into()))
}

/// Whether a word of `run` names an app, and not a task's body.
pub fn names_an_app(word: &OsStr) -> bool {
    let path = Path::new(word);
    let is_yaml = |ending: &OsStr| ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml");
    path.extension().is_some_and(is_yaml) || !matches!(source_at(path), AppSource::File(_))
}

fn data_root(cluster: &str, home: &Home, server: Server) -> Result<String> {
    let mut client = Client::from_env();
    if server == Server::Start || client.finds_server()? {
        let clusters = client.call(ask::Clusters)?;
        if let Some(known) = clusters.into_iter().find(|known| known.name == cluster) {
            return Ok(known.data_root);
        }
    }
    Ok(home.default_data_root().to_string_lossy().into())
}
