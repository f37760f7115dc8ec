//! Which container engine runs an image, and the words of its launch command.

use super::mounts::Mount;
use super::template::{ENVS, IMAGE, Template, VOLUMES};
use crate::files::find_program;
use crate::processes::Mark;
use anyhow::bail;
use rustix::process::{Resource, geteuid, getrlimit};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

const DOCKERS: [&str; 3] = ["docker", "podman", "nerdctl"];
const APPTAINERS: [&str; 2] = ["apptainer", "singularity"];
/// Apptainer needs it before the name of an image in a registry, and Docker refuses it.
pub(super) const REGISTRY_SCHEME: &str = "docker://";
pub const TEMPORARY_DIR_VARIABLES: [&str; 2] = ["APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Dialect {
    Docker,
    Apptainer,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContainerEngine {
    pub dialect: Dialect,
    /// The words before a verb. Empty when the launch command is a wrapper that names no engine.
    pub(super) words: Vec<String>,
    search_path: OsString,
}

pub(super) fn is_image_file(image: &str) -> bool {
    image.ends_with(".sif") || image.ends_with(".simg") || image.starts_with('/')
}

/// As root, Podman would ask for higher limits, which a batch job or an outer container does not grant.
fn podman_limits() -> impl Iterator<Item = String> {
    // Podman lowers its own limit on processes to `pid_max`.
    let most_pids = std::fs::read_to_string("/proc/sys/kernel/pid_max").ok().and_then(|text| text.trim().parse().ok());
    let processes = getrlimit(Resource::Nproc).maximum.into_iter().chain(most_pids).min();
    let limits = [("nofile", getrlimit(Resource::Nofile).maximum), ("nproc", processes)];
    limits.into_iter().filter_map(|(name, limit)| Some(format!("--ulimit={name}={0}:{0}", limit?)))
}

/// What Podman needs beside the default launch command.
pub fn podman_options() -> Vec<String> {
    // Rootless Podman would drop the user's other groups, and with them the files that a team shares.
    let groups = (!geteuid().is_root()).then(|| "--group-add=keep-groups".into());
    podman_limits().chain(groups).collect()
}

impl ContainerEngine {
    pub fn choose(
        image: &str,
        template: Option<&Template>,
        default_runtime: Option<&str>,
        search_path: OsString,
    ) -> anyhow::Result<Self> {
        let named = |dialect, names| Some((dialect, template?.engine(names)?));
        if let Some((dialect, words)) = named(Dialect::Apptainer, &APPTAINERS).or(named(Dialect::Docker, &DOCKERS)) {
            return Ok(Self { dialect, words, search_path });
        }
        let is_installed = |name: &&str| find_program(name.as_ref(), &search_path).is_some();
        let runtime = default_runtime.map(str::to_ascii_lowercase);
        let (dialect, names) = match runtime.as_deref() {
            Some(name) if APPTAINERS.contains(&name) => (Dialect::Apptainer, [&[name], &APPTAINERS[..]].concat()),
            _ if is_image_file(image) => (Dialect::Apptainer, APPTAINERS.into()),
            Some(name) if DOCKERS.contains(&name) => (Dialect::Docker, vec![name]),
            None if image.starts_with(REGISTRY_SCHEME) && !APPTAINERS.iter().any(is_installed) => {
                (Dialect::Docker, DOCKERS[..2].into())
            }
            None if image.contains("://") => (Dialect::Apptainer, APPTAINERS.into()),
            Some(name) => bail!("default_runtime is `{name}`, not one of docker, podman, apptainer and singularity"),
            None => (Dialect::Docker, DOCKERS[..2].into()),
        };
        let words = match names.iter().find(|name| is_installed(name)) {
            _ if template.is_some() => Vec::new(),
            Some(&name) => vec![name.into()],
            None => bail!("image {image} needs a container engine, but {} is not found on PATH", names.join(" or ")),
        };
        Ok(Self { dialect, words, search_path })
    }

    pub fn default_template(&self) -> Template {
        let words: &[&str] = match self.dialect {
            // SELinux would keep the runner from its socket and the task from the host's files.
            Dialect::Docker => &["run", "--network", "host", "--security-opt", "label=disable", ENVS, VOLUMES, IMAGE],
            Dialect::Apptainer => &["exec", "--cleanenv", ENVS, VOLUMES, IMAGE],
        };
        Template([self.words.clone(), Template::of(words).0].concat())
    }

    pub fn mount_words(&self, mount: &Mount) -> [String; 2] {
        let (source, target) = (mount.source.to_string_lossy(), mount.target.to_string_lossy());
        if [&source, &target].iter().any(|path| path.contains([':', ',', '\\'])) {
            let field = |name, path: &str| format!("\"{name}={}\"", path.replace('"', "\"\""));
            let access = if mount.is_read_only() { ",readonly" } else { "" };
            return [
                "--mount".into(),
                format!("type=bind,{},{}{access}", field("source", &source), field("destination", &target)),
            ];
        }
        let (flag, options) = match self.dialect {
            Dialect::Docker => ("-v", mount.options.as_str()),
            Dialect::Apptainer => ("--bind", if mount.is_read_only() { "ro" } else { "" }),
        };
        [flag.into(), format!("{source}:{target}:{options}").trim_end_matches(':').into()]
    }

    pub(super) fn label(mark: Mark) -> String {
        format!("scalebox.slot={mark}")
    }

    pub fn run_options(&self, template: &Template, mark: Mark, is_reserved: bool) -> Vec<String> {
        if self.dialect == Dialect::Apptainer {
            return Vec::new();
        }
        let mut options = vec![format!("--label={}", Self::label(mark))];
        options.extend((!is_reserved).then(|| "--rm".into()));
        // The container starts as root, which the runner gives up before it starts any script.
        options.extend(template.values(&["-u", "--user"]).next().is_none().then(|| "--user=0:0".into()));
        // The image's health check would run as root, for a service that is not started. nerdctl runs none.
        let keeps_check = template.0.iter().any(|word| word.starts_with("--health-") || word.ends_with("nerdctl"));
        options.extend((!keeps_check).then(|| "--no-healthcheck".into()));
        options
    }

    /// A slot's own place for what Apptainer unpacks, which it leaves behind when it is killed.
    pub fn temporary_dir(&self, mark: Mark) -> Option<PathBuf> {
        let chosen =
            TEMPORARY_DIR_VARIABLES.iter().find_map(|name| std::env::var_os(name).filter(|dir| !dir.is_empty()));
        let parent = chosen.map_or_else(std::env::temp_dir, PathBuf::from);
        (self.dialect == Dialect::Apptainer).then(|| parent.join(format!("scalebox-image-{mark}")))
    }

    /// The command keeps the agent's variables, which carry the site's configuration.
    pub fn command(&self, words: &[String]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env("PATH", &self.search_path).env_remove("SCALEBOX_JOIN");
        // A batch job inherits the name of a login's directory, which its node lacks. Without it, Podman finds another.
        if std::env::var_os("XDG_RUNTIME_DIR").is_some_and(|dir| !Path::new(&dir).is_dir()) {
            command.env_remove("XDG_RUNTIME_DIR").env_remove("DBUS_SESSION_BUS_ADDRESS");
        }
        command
    }
}
