//! What a slot sees of its host: the mounts that it gets, and where its own directories are.

use super::{Recipe, Runtime};
use crate::container::{Dialect, Image, Mount, PathMap, inside, is_nameable};
use crate::machine::Machine;
use crate::slot_dir::SlotDir;
use crate::wire::SlotPaths;
use anyhow::Context;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(super) const TEMPORARY_DIRS: [&str; 2] = ["/tmp", "/dev/shm"];
/// A mount at or above one of these would hide the image's own programs.
const IMAGE_DIRS: [&str; 14] = [
    "/bin",
    "/dev/pts",
    "/etc",
    "/lib",
    "/lib64",
    "/opt",
    "/run",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/share",
    "/var/lib",
];
/// The engine or the platform fills these, so no directory of the host can keep a path in them.
const RESERVED_DIRS: [&str; 8] = [
    "/proc",
    "/sys",
    "/.scalebox",
    inside::CODE,
    inside::SHARED_CODE,
    inside::WORK_DIR,
    inside::DATA_ROOT,
    inside::HOST_ROOT,
];

/// An engine reaches a source that it cannot name through a link in the slot's directory.
pub(super) fn with_nameable_sources(mounts: &[Mount], dir: &SlotDir) -> std::io::Result<Vec<Mount>> {
    let mut mounts = mounts.to_vec();
    for (number, mount) in mounts.iter_mut().filter(|mount| !is_nameable(&mount.source)).enumerate() {
        let link = dir.path.join(format!("source-{number}"));
        std::os::unix::fs::symlink(&mount.source, &link)?;
        mount.source = link;
    }
    Ok(mounts)
}

impl Recipe {
    /// The slot's mounts, parents first. The module's volumes replace the platform's, and the command's own replace
    /// both.
    pub(super) fn mounts(
        &self,
        machine: &Machine,
        dir: &SlotDir,
        code: Option<&Path>,
        image: &Image,
    ) -> anyhow::Result<Vec<Mount>> {
        let tools = match self.runtime {
            Runtime::Host => return Ok(Vec::new()),
            Runtime::Namespace => machine.tools.for_stock_image()?,
            Runtime::Container { .. } => machine.tools.for_containers()?,
        };
        let (options, data_root) = (&self.spec.launch.options, Path::new(&self.spec.data_root));
        let maps_data = !options.disable_data_mapping && data_root.is_dir();
        // These keep their paths, so that a variable or a task's body means the same in every module.
        let common = Vec::from_iter(TEMPORARY_DIRS.iter().filter(|_| !options.disable_tmp_mapping).map(PathBuf::from));
        let own = self
            .scratch_dirs(machine)
            .into_iter()
            .chain([machine.apps_dir()])
            .chain(maps_data.then(|| data_root.into()));
        let is_shared = |path: &Path| path.parent().is_none() || TEMPORARY_DIRS.iter().any(|dir| path == *dir);
        let own: Vec<_> =
            own.filter(|path| !is_shared(path) && !common.iter().any(|dir| path.starts_with(dir))).collect();
        let kept = common.into_iter().chain(own).filter(|path| path.is_absolute() && path.is_dir());
        let mut mounts: Vec<_> = kept.map(|path| Mount::new(&path, &path)).collect();
        mounts.extend(self.own_temporary_dirs(dir).context("disable_tmp_mapping")?);
        let declared = self.declared_mounts(&mounts);
        mounts.extend(declared.into_iter().chain(self.working_dir_mount()));
        mounts.extend(tools);
        mounts.extend([Mount::new(&dir.path, inside::SLOT_DIR), Mount::new(dir.work_dir(), self.work_dir_inside())]);
        mounts.extend(self.lent_work_dir.as_ref().map(|lent| Mount::new(lent, inside::WORK_DIR)));
        mounts.extend(code.map(|code| Mount::read_only(code, inside::CODE)));
        mounts.extend(self.builtin.map(|name| Mount::read_only(machine.tools.builtin_dir(name), inside::SHARED_CODE)));
        mounts.extend(maps_data.then(|| Mount::new(data_root, inside::DATA_ROOT)));
        mounts.extend((!options.disable_local_mapping).then(|| Mount::new("/", inside::HOST_ROOT)));
        if self.image().is_none_or(|(engine, _)| engine.dialect == Dialect::Apptainer) {
            let lacking =
                inside::FUNCTIONS.into_iter().filter(|path| !image.own_functions.iter().any(|own| own == path));
            mounts.extend(lacking.map(|path| Mount::read_only(machine.tools.functions(), path)));
        }
        for volume in self.spec.launch.volumes.iter().map(|volume| Mount::parse(volume)) {
            // Docker would make a missing source too, but owned by root, and even where the agent's user may not.
            if volume.source.is_absolute() && volume.source.try_exists().is_ok_and(|exists| !exists) {
                std::fs::create_dir_all(&volume.source)
                    .with_context(|| format!("volumes: {} is missing and cannot be made", volume.source.display()))?;
            }
            mounts.push(volume);
        }
        let mut by_target: BTreeMap<_, _> = mounts.into_iter().map(|mount| (mount.target.clone(), mount)).collect();
        for mount in self.template_mounts() {
            by_target.remove(&mount.target);
        }
        self.hide_secrets(machine, dir, &mut by_target).context("cannot hide the host's secrets")?;
        Ok(by_target.into_values().collect())
    }

    /// Under `disable_tmp_mapping`. Docker makes its own, but the other runtimes would show the host's.
    fn own_temporary_dirs(&self, dir: &SlotDir) -> std::io::Result<Vec<Mount>> {
        let is_docker = self.image().is_some_and(|(engine, _)| engine.dialect == Dialect::Docker);
        let targets = TEMPORARY_DIRS.iter().filter(|_| self.spec.launch.options.disable_tmp_mapping && !is_docker);
        let own = |target: &&str| {
            let source = dir.path.join("temporary").join(target.trim_start_matches('/'));
            std::fs::create_dir_all(&source).map(|()| Mount::new(source, target))
        };
        targets.map(own).collect()
    }

    fn work_dir_inside(&self) -> &'static str {
        if self.lent_work_dir.is_some() { inside::NESTED_WORK_DIR } else { inside::WORK_DIR }
    }

    /// Where the slot sees the submitter's directory: at its own path if possible, so that absolute names hold.
    fn working_dir_inside(&self) -> &Path {
        let dir = self.working_dir();
        // A directory that this host lacks has no mount, and keeps its path so that the runner's message names it.
        let keeps_path = self.is_plain() || self.mounts_working_dir_itself() || !dir.is_dir() || self.is_free(dir);
        if keeps_path { dir } else { Path::new(inside::START_DIR) }
    }

    /// Whether a directory of the host can be mounted at its own path.
    fn is_free(&self, dir: &Path) -> bool {
        !IMAGE_DIRS.iter().chain(&RESERVED_DIRS).any(|taken| Path::new(taken).starts_with(dir))
            && !RESERVED_DIRS.iter().any(|taken| dir.starts_with(taken))
            && !self.own_mounts().iter().any(|own| dir.starts_with(&own.target))
            && (self.image().is_none() || is_nameable(dir))
    }

    /// The directories of the module's inputs and outputs, beyond those that it has. A task that finds one missing says so.
    fn declared_mounts(&self, present: &[Mount]) -> Vec<Mount> {
        let wanted = self
            .spec
            .launch
            .files
            .mounts
            .iter()
            .map(|(dir, is_written)| (Path::new(dir).components().as_path(), *is_written));
        let lacking =
            wanted.filter(|(dir, _)| self.is_free(dir) && !present.iter().any(|mount| dir.starts_with(&mount.target)));
        let mount = |(dir, is_written): (&Path, bool)| match is_written {
            true => std::fs::create_dir_all(dir).ok().map(|()| Mount::new(dir, dir)),
            false => dir.is_dir().then(|| Mount::read_only(dir, dir)),
        };
        lacking.filter_map(mount).collect()
    }

    fn mounts_working_dir_itself(&self) -> bool {
        PathMap(self.own_mounts()).on_host(self.working_dir()).is_some_and(|source| source == self.working_dir())
    }

    fn working_dir_mount(&self) -> Option<Mount> {
        let dir = self.working_dir();
        // An image gets the host's root only through `volumes`. Docker would make a missing directory, for root.
        let may_be_mounted = dir.is_dir() && (dir.parent().is_some() || self.image().is_none());
        (self.spec.launch.mounts_working_dir && may_be_mounted && !self.mounts_working_dir_itself())
            .then(|| Mount::new(dir, self.working_dir_inside()))
    }

    /// The module's volumes, and what its command mounts.
    pub(super) fn own_mounts(&self) -> Vec<Mount> {
        self.spec.launch.volumes.iter().map(|volume| Mount::parse(volume)).chain(self.template_mounts()).collect()
    }

    /// With these mounts, all that the slot sees of its host.
    pub(super) fn view(&self, mounts: &[Mount]) -> PathMap {
        let seen_as_it_is = match self.image() {
            None => Some("/".into()),
            Some((engine, _)) => std::env::home_dir().filter(|_| engine.dialect == Dialect::Apptainer),
        };
        let unchanged = seen_as_it_is.map(|path: PathBuf| Mount::new(&path, &path));
        PathMap(unchanged.into_iter().chain(mounts.iter().cloned()).chain(self.template_mounts()).collect())
    }

    pub(super) fn template_mounts(&self) -> Vec<Mount> {
        if self.image().is_some() { self.template.mounts() } else { Vec::new() }
    }

    pub(super) fn paths(&self, machine: &Machine, dir: &SlotDir, code: Option<&Path>, mounts: &[Mount]) -> SlotPaths {
        let scratch = self.scratch_dirs(machine).into_iter().chain([machine.scratch_dir()]);
        let own = [dir.path.clone(), machine.apps_dir(), self.spec.data_root.clone().into()];
        let users = [std::env::home_dir(), code.map(Path::to_owned), Some(self.working_dir().into())];
        let shared = own.into_iter().chain(users.into_iter().flatten());
        let with_and_without_links = |path: PathBuf| [path.canonicalize().ok(), Some(path)].into_iter().flatten();
        let scratch: Vec<_> = scratch.flat_map(with_and_without_links).collect();
        let seen = |on_host: PathBuf, in_container: &str| if self.is_plain() { on_host } else { in_container.into() };
        SlotPaths {
            slot_dir: seen(dir.path.clone(), inside::SLOT_DIR),
            work_dir: seen(dir.work_dir(), self.work_dir_inside()),
            start_dir: match &self.spec.submitter.container {
                Some(view) => view.working_dir.0.clone().into(),
                None if self.is_plain() || self.spec.launch.mounts_working_dir => self.working_dir_inside().into(),
                None => inside::WORK_DIR.into(),
            },
            apps_dir: machine.apps_dir(),
            shared: scratch.iter().cloned().chain(shared.flat_map(with_and_without_links)).collect(),
            scratch,
            to_host: self.view(mounts),
        }
    }
}
