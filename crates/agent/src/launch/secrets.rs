//! Hiding `SCALEBOX_HOME` and `~/.ssh` where the platform's mounts would show them to a container.

use super::Recipe;
use crate::container::{Dialect, Mount, is_nameable};
use crate::machine::Machine;
use crate::slot_dir::SlotDir;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// The rest of a path under `dir`. None for `dir` itself, as for a path outside it.
fn beneath<'a>(path: &'a Path, dir: &Path) -> Option<&'a Path> {
    path.strip_prefix(dir).ok().filter(|rest| !rest.as_os_str().is_empty())
}

fn existing(paths: impl IntoIterator<Item = PathBuf>) -> BTreeSet<PathBuf> {
    paths.into_iter().filter_map(|path| path.canonicalize().ok()).filter(|path| path.is_dir()).collect()
}

impl Recipe {
    /// Covers each secret directory with an empty, read-only one, and mounts again what tasks need from inside it.
    /// What the module's own mounts show is left alone, since the module has asked for it.
    pub(super) fn hide_secrets(
        &self,
        machine: &Machine,
        dir: &SlotDir,
        mounts: &mut BTreeMap<PathBuf, Mount>,
    ) -> io::Result<()> {
        let data_root = (!self.spec.launch.options.disable_data_mapping).then(|| self.spec.data_root.clone().into());
        let scratch = self.scratch_dirs(machine).into_iter().chain([machine.scratch_dir()]);
        let needed = existing(scratch.chain(data_root).chain([self.working_dir().into()]));
        let covered = self.secrets_in_sight(machine, mounts.values().cloned().collect());
        for (number, (target, secret)) in covered.iter().filter(|(_, secret)| !needed.contains(*secret)).enumerate() {
            let within: Vec<_> = needed.iter().filter_map(|path| beneath(path, secret)).collect();
            let is_outermost = |rest: &Path| within.iter().all(|other| beneath(rest, other).is_none());
            for rest in within.iter().filter(|rest| is_outermost(rest) && is_nameable(rest)) {
                mounts.entry(target.join(rest)).or_insert(Mount::new(secret.join(rest), target.join(rest)));
            }
            let cover = dir.path.join("covers").join(number.to_string());
            fs::create_dir_all(&cover)?;
            // No engine can make a mount point in a read-only directory.
            for inner in mounts.values().cloned().chain(self.template_mounts()) {
                let Some(point) = beneath(&inner.target, target).map(|rest| cover.join(rest)) else { continue };
                let is_file = inner.source.metadata().is_ok_and(|source| !source.is_dir());
                fs::create_dir_all(point.parent().filter(|_| is_file).unwrap_or(&point))?;
                is_file.then(|| fs::write(&point, "")).transpose()?;
            }
            mounts.insert(target.clone(), Mount::read_only(cover, target));
        }
        Ok(())
    }

    /// Each path inside the container that leads to a secret directory, with that directory.
    fn secrets_in_sight(&self, machine: &Machine, mounts: Vec<Mount>) -> BTreeMap<PathBuf, PathBuf> {
        let user_homes =
            || std::env::home_dir().into_iter().chain(self.spec.submitter.variable("HOME").map(PathBuf::from));
        let states = existing(user_homes().map(|home| home.join(".scalebox")).chain([machine.home().into()]));
        // The stock image and the built-in modules copy over SSH.
        let keys = existing(user_homes().map(|home| home.join(".ssh")).filter(|_| self.image().is_some()));
        let keeps_home = self.image().is_some_and(|(engine, _)| engine.dialect == Dialect::Apptainer);
        let (own, view) = (self.own_mounts(), self.view(&mounts));
        let mut found = BTreeMap::new();
        for mount in view.0.iter().filter(|mount| !own.iter().any(|own| own.target == mount.target)) {
            let Ok(source) = mount.source.canonicalize() else { continue };
            for secret in states.iter().chain(&keys) {
                let Some(target) = beneath(secret, &source).map(|rest| mount.target.join(rest)) else { continue };
                let is_in_own_home = keeps_home && keys.contains(secret) && target == *secret;
                if !is_in_own_home && view.mount_of(&target).is_some_and(|(innermost, _)| innermost == mount) {
                    found.insert(target, secret.clone());
                }
            }
        }
        found
    }
}
