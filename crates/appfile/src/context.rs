//! What the caller knows: where the command was typed, and with which variables.

use scalebox_model::{Invocation, Submitter};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// Gives the data root of the named cluster.
type DataRoot<'a> = dyn Fn(&str) -> Result<String, String> + 'a;

pub struct Context<'a> {
    /// Absolute. Paths on the command line are relative to it.
    pub working_dir: PathBuf,
    pub environment: BTreeMap<OsString, OsString>,
    /// What tasks inherit besides the directory and the variables, which the reader fills in.
    pub attributes: Submitter,
    /// `-e FILE`. A later one is stronger.
    pub env_files: Vec<PathBuf>,
    /// `--cluster`, which replaces the file's own `cluster`.
    pub cluster: Option<String>,
    /// For an update: how the file was read before. It fills in what is not given again.
    pub earlier: Invocation,
    /// The user's and the machine's env files, weakest first. They need not exist.
    pub site_env_files: Vec<PathBuf>,
    /// Where checkouts from git are kept. It is made when first needed.
    pub git_cache: PathBuf,
    /// It is called only if `${CLUSTER_DATA_DIR}` is used, and the file does not declare that cluster's data root.
    pub data_root: Box<DataRoot<'a>>,
}

impl<'a> Context<'a> {
    /// An update keeps the `--cluster` that the app was started with.
    pub(crate) fn chosen_cluster(&self) -> Option<&String> {
        self.cluster.as_ref().or(self.earlier.cluster.as_ref())
    }

    /// The context of this process, whose state directory is `home`.
    pub fn of_process(
        home: &Path,
        env_files: Vec<PathBuf>,
        data_root: impl Fn(&str) -> Result<String, String> + 'a,
    ) -> std::io::Result<Self> {
        let mut site_env_files = vec![PathBuf::from("/etc/scalebox/environments")];
        site_env_files.extend(std::env::home_dir().map(|user| user.join(".scalebox/environments")));
        site_env_files.push(home.join("environments"));
        site_env_files.dedup();
        Ok(Self {
            working_dir: std::env::current_dir()?,
            environment: std::env::vars_os().collect(),
            attributes: Submitter::default(),
            env_files,
            cluster: None,
            earlier: Invocation::default(),
            site_env_files,
            git_cache: home.join("git"),
            data_root: Box::new(data_root),
        })
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&OsStr> {
        self.environment.get(OsStr::new(name)).map(OsString::as_os_str)
    }
}
