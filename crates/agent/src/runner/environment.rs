//! The variables of a slot's scripts, put together from their layers.

use super::spawn::variable;
use crate::wire::{Environment, SLOT_DIR_VARIABLE};
use scalebox_model::{OPTIONAL_DIRECTORIES, OsText, TASK_VARIABLES, displaced_name};
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The variables that are the same for all of a slot's tasks.
pub fn slot_variables(layers: &Environment, start_dir: &Path) -> BTreeMap<OsString, OsString> {
    let pair = |(name, value): &(String, String)| (OsString::from(name), OsString::from(value));
    let mut environment: BTreeMap<_, _> = layers.defaults.iter().map(pair).collect();
    match &layers.inherited {
        Some(inherited) => {
            environment.extend(inherited.iter().cloned().map(|(OsText(name), OsText(value))| (name, value)))
        }
        None => environment.extend(std::env::vars_os()),
    }
    // A shell would correct a stale `PWD`, but other programs believe it.
    if let Some(dir) = environment.get_mut(OsStr::new("PWD"))
        && Path::new(dir).canonicalize().ok().as_deref() != Some(start_dir)
    {
        *dir = start_dir.into();
    }
    environment.extend(layers.platform.iter().map(pair));
    for name in TASK_VARIABLES.into_iter().filter(|name| !layers.is_overridden(name)).chain([SLOT_DIR_VARIABLE]) {
        environment.remove(OsStr::new(name));
    }
    for (name, value) in layers.module.iter().map(pair) {
        if value.is_empty() {
            environment.remove(&name)
        } else {
            environment.insert(name, value)
        };
    }
    let path = environment.remove(OsStr::new("PATH")).filter(|path| !path.is_empty()).unwrap_or(DEFAULT_PATH.into());
    let parts = [layers.first_on_path.as_path(), path.as_ref()].into_iter();
    let parts: Vec<_> = parts.chain(layers.last_on_path.iter().map(PathBuf::as_path)).map(Path::as_os_str).collect();
    environment.insert("PATH".into(), parts.join(OsStr::new(":")));
    // A login's or a job's temporary directory goes when that ends, and an app may outlast it.
    if let Some(dir) = environment.get_mut(OsStr::new("TMPDIR")).filter(|dir| Path::new(dir).is_absolute())
        && std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir).is_err()
    {
        *dir = "/tmp".into();
    }
    environment
}

/// The name under which each of [`TASK_VARIABLES`] is passed. None where the module's `environments` has it.
pub struct TaskVariables([Option<String>; TASK_VARIABLES.len()]);

impl TaskVariables {
    pub fn new(layers: &Environment) -> Self {
        Self(TASK_VARIABLES.map(|name| match () {
            () if layers.module.iter().any(|(set, _)| set == name) => None,
            () if layers.is_overridden(name) => Some(displaced_name(name)),
            () => Some(name.into()),
        }))
    }

    pub fn with_values(&self, values: [OsString; TASK_VARIABLES.len()]) -> io::Result<Vec<CString>> {
        let named = self.0.iter().zip(values).filter_map(|(name, value)| Some((name.as_deref()?, value)));
        let set = named.filter(|(name, value)| !(value.is_empty() && OPTIONAL_DIRECTORIES.contains(name)));
        set.map(|(name, value)| variable(name.as_ref(), &value)).collect()
    }
}
