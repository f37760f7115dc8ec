//! What the agent asks of a container engine before and after a slot: an image, and the removal of a container.

use super::engine::{ContainerEngine, Dialect, REGISTRY_SCHEME, is_image_file};
use super::mounts::inside;
use crate::hash::stable_hash;
use crate::processes::Mark;
use anyhow::Context;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::Value;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The time limit of any call but a pull.
const TIMEOUT: Duration = Duration::from_secs(60);
const REMOVAL_TRIES: u32 = 20;

/// An image that is on this host.
#[derive(Clone, Debug, Default)]
pub struct Image {
    pub name: String,
    /// It changes when the image does. It is empty if the engine cannot be asked.
    pub digest: String,
    /// The paths at which the image has a `functions.sh` of its own, under an engine whose containers the runner cannot
    /// write to.
    pub own_functions: Vec<String>,
    /// Apptainer would mount the image with FUSE, which this user may not use.
    pub must_be_unpacked: bool,
    /// The program that has the image is Podman, under whatever name.
    pub engine_is_podman: bool,
    /// None unless the engine was asked.
    pub controllers: Option<Controllers>,
}

/// The limits that an engine can keep. A rootless one often lacks some, and then refuses or ignores their options.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Controllers {
    pub cpu: bool,
    pub memory: bool,
}

impl Controllers {
    /// Reads the output of `info`. Docker has a flag for each limit and Podman a list, and either may go by the other's
    /// name.
    fn read(info: &Value) -> Self {
        let listed = info["host"]["cgroupControllers"].as_array();
        let has = |flag: &str, name: &str| info[flag] == true || listed.into_iter().flatten().any(|item| item == name);
        Self { cpu: has("CpuCfsQuota", "cpu"), memory: has("MemoryLimit", "memory") }
    }
}

/// The engine's daemon is down or hangs. Unlike other faults of a launch, that may pass.
#[derive(Debug, thiserror::Error)]
#[error("the container engine does not answer: {0}")]
pub struct EngineUnavailable(String);

impl ContainerEngine {
    /// Runs one of the engine's commands. Gives its standard output, or an error in the engine's own words.
    fn call(&self, arguments: &[&str], timeout: Duration) -> anyhow::Result<String> {
        let mut command = self.command(&self.words);
        // SAFETY: it is one system call. A pull that outlived its agent would race with the next agent's.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        scalebox_outside::run(command.args(arguments), std::io::empty(), timeout)
            .with_context(|| format!("{} {} failed", self.words.join(" "), arguments[0]))
    }

    /// Runs a command that only a fault of the engine itself can fail.
    fn ask(&self, arguments: &[&str]) -> Result<String, EngineUnavailable> {
        self.call(arguments, TIMEOUT).map_err(|error| EngineUnavailable(error.root_cause().to_string()))
    }

    /// None if this host lacks the image. A file or a sandbox directory goes by its size and modification time.
    pub fn digest(&self, image: &str) -> Option<String> {
        match self.dialect {
            _ if self.words.is_empty() => None,
            Dialect::Docker => {
                self.call(&["image", "inspect", "--format={{.Id}}", image], TIMEOUT).ok().map(|id| id.trim().into())
            }
            Dialect::Apptainer => {
                let file = Path::new(image).metadata().ok()?;
                Some(format!(
                    "{} {}",
                    file.len(),
                    file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos()
                ))
            }
        }
    }

    /// Pulls the image if this host lacks it. It may take long.
    pub fn fetch(&self, image: &str, images_dir: &Path, needs_controllers: bool) -> anyhow::Result<Image> {
        let image = image.strip_prefix(REGISTRY_SCHEME).filter(|_| self.dialect == Dialect::Docker).unwrap_or(image);
        let mut fetched = Image { name: image.into(), ..Image::default() };
        match self.dialect {
            _ if self.words.is_empty() => {
                // The engine behind a wrapper cannot be asked, so it is taken to keep both limits.
                fetched.controllers = Some(Controllers { cpu: true, memory: true });
            }
            Dialect::Docker => {
                let mut digest = self.digest(image);
                // The daemon may have come up only after the first look.
                if digest.is_none() {
                    digest = self.ask(&["version"]).map(|_| self.digest(image))?;
                }
                if digest.is_none() {
                    fetched.name = self.pull(image).or_else(|error| Err(self.ask(&["version"]).map(|_| error)?))?;
                    digest = self.digest(image);
                }
                fetched.digest = digest.unwrap_or_default();
                // The podman-docker package installs Podman as `docker`.
                fetched.engine_is_podman = self.ask(&["--version"])?.to_lowercase().contains("podman version");
                if needs_controllers {
                    let info = serde_json::from_str(&self.ask(&["info", "--format={{json .}}"])?);
                    fetched.controllers = Some(Controllers::read(&info.context("the engine's `info` is not JSON")?));
                }
            }
            Dialect::Apptainer => {
                if !is_image_file(image) && !Path::new(image).exists() {
                    fetched.name = self.pull_to_file(image, images_dir)?.to_string_lossy().into();
                }
                fetched.digest = self.digest(&fetched.name).unwrap_or_default();
                let list = r#"for file; do if [ -e "$file" ]; then echo "$file"; fi; done"#;
                let words = [&[&fetched.name, "/bin/sh", "-c", list, "sh"], &inside::FUNCTIONS[..]].concat();
                // Apptainer may have to unpack the image, so there is no time limit. If it cannot run this, the slot's
                // own launch says why.
                let exec = |verb: &[&str]| self.call(&[verb, &words].concat(), Duration::MAX);
                let mut found = exec(&["exec"]);
                // Apptainer unpacks by itself only where squashfuse is not installed.
                if found.as_ref().is_err_and(|error| error.root_cause().to_string().contains("fuse: ")) {
                    found = exec(&["exec", "--unsquash"]);
                    fetched.must_be_unpacked = true;
                }
                fetched.own_functions = found.unwrap_or_default().lines().map(String::from).collect();
            }
        }
        Ok(fetched)
    }

    /// Gives the name under which the engine has the image. Podman refuses a name with no registry unless the site's
    /// settings say where to look, and it is then sent where Docker would look.
    fn pull(&self, image: &str) -> anyhow::Result<String> {
        let pull = |name: String| self.call(&["pull", "--quiet", &name], Duration::MAX).map(|_| name);
        match pull(image.into()) {
            Err(error) if error.root_cause().to_string().contains("short-name") => pull(format!("docker.io/{image}")),
            pulled => pulled,
        }
    }

    fn pull_to_file(&self, image: &str, images_dir: &Path) -> anyhow::Result<PathBuf> {
        let name = format!("{:x}.sif", stable_hash(image));
        let file = images_dir.join(&name);
        if !file.exists() {
            let partial = format!("partial-{name}");
            let address = if image.contains("://") { image.into() } else { format!("{REGISTRY_SCHEME}{image}") };
            std::fs::create_dir_all(images_dir)?;
            // Without `--dir`, even an absolute name would be put under the user's APPTAINER_PULLDIR.
            self.call(&["pull", "--force", "--dir", &images_dir.to_string_lossy(), &partial, &address], Duration::MAX)?;
            std::fs::File::open(images_dir.join(&partial))?.sync_all()?;
            std::fs::rename(images_dir.join(partial), &file)?;
        }
        Ok(file)
    }

    /// A container ends with its runner and removes itself. This removes one that has not.
    pub fn remove_container(&self, mark: Mark, is_reserved: bool) -> Result<(), EngineUnavailable> {
        if self.dialect == Dialect::Apptainer || self.words.is_empty() {
            return Ok(());
        }
        let (which, verb): (_, &[_]) =
            if is_reserved { ("-q", &["kill"]) } else { ("-qa", &["rm", "--force", "--volumes"]) };
        for _ in 0..REMOVAL_TRIES {
            let ids = self.ask(&["ps", which, &format!("--filter=label={}", Self::label(mark))])?;
            let ids: Vec<_> = ids.split_whitespace().collect();
            // It fails while the engine is removing the container itself.
            if ids.is_empty() || self.call(&[verb, &ids].concat(), TIMEOUT).is_ok() {
                break;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn each_engine_says_which_limits_it_keeps() {
        for (info, cpu, memory) in [
            (json!({"MemoryLimit": true, "CpuCfsQuota": true}), true, true),
            (json!({"MemoryLimit": true, "CpuCfsQuota": false}), false, true),
            (json!({"host": {"cgroupControllers": ["memory", "pids", "cpuset"]}}), false, true),
            (json!({"host": {"cgroupControllers": null}}), false, false),
        ] {
            assert_eq!(Controllers::read(&info), Controllers { cpu, memory }, "{info}");
        }
    }
}
