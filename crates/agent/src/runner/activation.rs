//! A module's `activate`: a shell runs the text once, and the slot's scripts get the variables that it is left with.

use super::shell_line::{check_and_lists, is_bash, quoted};
use crate::files::find_program;
use crate::wire::RunnerConfig;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

type Variables = BTreeMap<OsString, OsString>;

/// In the slot's directory, from the shell's end until the runner has read it.
const VARIABLES_FILE: &str = "activated";
/// They describe the shell that ran the text.
const SHELLS_OWN: [&str; 4] = ["_", "SHLVL", "PWD", "OLDPWD"];
/// These commands are shell functions, which only a login shell has. Each comes with the text that defines it.
const FUNCTIONS: [(&str, &str); 3] = [
    (
        "module ",
        r#"command -v module >/dev/null || for _scalebox in "${MODULESHOME-/usr/share/modules}/init/sh" /etc/profile.d/modules.sh /etc/profile.d/*lmod.sh; do if [ -r "$_scalebox" ]; then . "$_scalebox"; break; fi; done"#,
    ),
    ("conda activate", r#"eval "$("${CONDA_EXE:-conda}" shell.posix hook 2>/dev/null)""#),
    ("micromamba activate", r#"eval "$("${MAMBA_EXE:-micromamba}" shell hook -s posix 2>/dev/null)""#),
];
/// A command of the text itself must succeed. Files that it sources are seldom written for `set -e`.
const STOP_AT_FAILURE: &str = r#"trap '_scalebox=$?; [ -n "${BASH_SOURCE-}" ] || exit "$_scalebox"' ERR"#;
const STOP_UNLESS_SUCCEEDED: &str = r#"_scalebox=$?; [ "$_scalebox" = 0 ] || exit "$_scalebox""#;

pub struct Activation {
    pub shell: PathBuf,
    text: String,
    file: PathBuf,
    first_on_path: PathBuf,
    before: Variables,
}

impl Activation {
    pub fn of(config: &RunnerConfig, shell: &Path, variables: &Variables) -> Option<Self> {
        Some(Self {
            text: config.activate.clone().filter(|text| !text.trim().is_empty())?,
            shell: shell.into(),
            file: config.paths.slot_dir.join(VARIABLES_FILE),
            first_on_path: config.environment.first_on_path.clone(),
            before: variables.clone(),
        })
    }

    /// Gives the text for the shell's `-c`. Call it in the start directory.
    pub fn prepare(&self) -> io::Result<String> {
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.file)?;
        let text = self.text.trim();
        let definitions = FUNCTIONS.iter().filter(|(command, _)| text.contains(command));
        let mut code: String = definitions.map(|(_, definition)| format!("{definition}; ")).collect();
        code += if is_bash(&self.shell) { STOP_AT_FAILURE } else { "set -e" };
        // A script that ran as a command of its own could set nothing.
        let text = match std::path::absolute(text).ok().filter(|path| path.is_file()) {
            Some(script) => format!(". {}", quoted(&script.to_string_lossy())),
            None => check_and_lists(text, STOP_UNLESS_SUCCEEDED),
        };
        let cat = find_program("cat".as_ref(), &self.before[OsStr::new("PATH")]).unwrap_or("/bin/cat".into());
        let [cat, file] = [&cat, &self.file].map(|path| quoted(&path.to_string_lossy()));
        // The last command is checked even in a text whose lists cannot be found.
        Ok(format!("{code}; {text}\n{STOP_UNLESS_SUCCEEDED}; {cat} /proc/self/environ >|{file}"))
    }

    /// Call it once the shell has succeeded.
    pub fn variables(self) -> Result<Variables, String> {
        let listed = std::fs::read(&self.file).and_then(|listed| std::fs::remove_file(&self.file).map(|()| listed));
        let listed = listed.map_err(|error| format!("its variables cannot be read: {error}"))?;
        if listed.is_empty() {
            return Err("it ended its shell, as `exit` and `exec` do, so its variables are lost".into());
        }
        let pair = |entry: &[u8]| {
            let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
        };
        let mut variables: Variables = listed.split(|byte| *byte == 0).filter_map(pair).collect();
        for name in SHELLS_OWN.map(OsStr::new) {
            variables.remove(name);
            variables.extend(self.before.get(name).map(|value| (name.into(), value.clone())));
        }
        // A task's `scalebox` must stay the one that belongs to its runner.
        let path = variables.remove(OsStr::new("PATH")).unwrap_or_default();
        let others = std::env::split_paths(&path).filter(|dir| *dir != self.first_on_path && dir.as_os_str() != "");
        let dirs = [self.first_on_path.clone()].into_iter().chain(others).map(PathBuf::into_os_string);
        variables.insert("PATH".into(), dirs.collect::<Vec<_>>().join(OsStr::new(":")));
        Ok(variables)
    }
}
