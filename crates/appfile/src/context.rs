//! What the caller knows: where the command was typed, and with which variables.

use scalebox_model::Invocation;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Gives the data root of the named cluster.
type DataRoot<'a> = dyn Fn(&str) -> Result<String, String> + 'a;

pub struct Context<'a> {
    /// Absolute. Paths on the command line are relative to it.
    pub working_dir: PathBuf,
    pub environment: BTreeMap<String, String>,
    /// Tasks get it, so that their files are as private or as shared as the submitter's own.
    pub umask: Option<u32>,
    /// `-e FILE`. A later one is stronger.
    pub env_files: Vec<PathBuf>,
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
    /// The context of this process, whose state directory is `home`. Variables that are not UTF-8 are left out.
    pub fn of_process(
        home: &Path,
        env_files: Vec<PathBuf>,
        data_root: impl Fn(&str) -> Result<String, String> + 'a,
    ) -> std::io::Result<Self> {
        let as_text = std::env::vars_os().map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut site_env_files = vec![PathBuf::from("/etc/scalebox/environments")];
        site_env_files.extend(std::env::home_dir().map(|user| user.join(".scalebox/environments")));
        site_env_files.push(home.join("environments"));
        site_env_files.dedup();
        Ok(Self {
            working_dir: std::env::current_dir()?,
            environment: as_text.flatten().collect(),
            umask: None,
            env_files,
            earlier: Invocation::default(),
            site_env_files,
            git_cache: home.join("git"),
            data_root: Box::new(data_root),
        })
    }
}
