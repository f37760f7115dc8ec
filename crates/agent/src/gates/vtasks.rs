//! The vtasks that have a directory on this host: what each has reserved, and how much it has written.

use super::limits::{DiskLimits, Scope};
use crate::copies::Copies;
use crate::files::{entries, for_each_file, remove_all};
use crate::wire::{app_dir, vtask_at, vtask_path};
use scalebox_model::{AppId, Wait};
use scalebox_protocol::{VtaskDir, VtaskSpace};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// Further files of a vtask count twice, as written and as reserved.
const MOST_DECLARED_FILES: usize = 4_096;

#[derive(Default)]
pub struct Vtask {
    pub space: VtaskSpace,
    /// The limits under which its head was admitted here.
    pub reservation: Option<DiskLimits>,
    /// The server has been asked to remove its files, and has not answered.
    pub is_evicted: bool,
    /// Why it cannot resume, as the server was last told.
    pub closed: Option<Wait>,
    /// The outputs that its members have declared.
    declared: BTreeSet<PathBuf>,
}

pub struct Vtasks {
    pub all: BTreeMap<VtaskDir, Vtask>,
    apps_dir: PathBuf,
    /// Holds each reservation for the next agent, laid out like `apps_dir`.
    records_dir: PathBuf,
}

impl Vtasks {
    /// The reservations of an earlier agent count until the server says otherwise.
    pub fn load(apps_dir: PathBuf, records_dir: PathBuf) -> Self {
        let paths = [&apps_dir, &records_dir].into_iter().flat_map(|dir| entries(dir)).flat_map(|app| entries(&app));
        let load = |dir| {
            let record = fs::read(vtask_path(&records_dir, dir)).ok();
            let reservation = record.and_then(|record| serde_json::from_slice(&record).ok());
            (dir, Vtask { space: VtaskSpace::Reserved, reservation, ..Vtask::default() })
        };
        Self { all: paths.filter_map(|path| vtask_at(&path)).map(load).collect(), apps_dir, records_dir }
    }

    pub fn reserve(&mut self, dir: VtaskDir, limits: DiskLimits) {
        let path = vtask_path(&self.records_dir, dir);
        let saved = fs::create_dir_all(app_dir(&self.records_dir, dir.app))
            .and_then(|()| fs::write(&path, serde_json::to_vec(&limits)?));
        if let Err(error) = saved {
            crate::log::warn(format_args!("cannot write {}: {error}", path.display()));
        }
        let vtask = self.all.entry(dir).or_default();
        (vtask.space, vtask.reservation) = (VtaskSpace::Reserved, Some(limits));
    }

    pub fn declare(&mut self, dir: VtaskDir, files: impl Iterator<Item = PathBuf>) {
        if let Some(vtask) = self.all.get_mut(&dir).filter(|vtask| vtask.reservation.is_some()) {
            vtask.declared.extend(files.take(MOST_DECLARED_FILES - vtask.declared.len()));
        }
    }

    pub fn forget(&mut self, dir: VtaskDir) {
        if self.all.remove(&dir).is_some_and(|vtask| vtask.reservation.is_some()) {
            // A record that stays is listed by the next agent, and the server has it removed then.
            let _ = remove_all(&vtask_path(&self.records_dir, dir));
        }
    }

    pub fn forget_app(&mut self, app: AppId) {
        self.all.retain(|dir, _| dir.app != app);
        let _ = remove_all(&app_dir(&self.records_dir, app));
    }

    /// Whether the sizes of vtasks can change a verdict.
    pub fn affect_verdicts(&self) -> bool {
        self.all.values().any(|vtask| vtask.reservation.is_some() || matches!(vtask.space, VtaskSpace::Kept(_)))
    }

    /// The job that measures them all. It walks their files, so it belongs on another thread.
    pub fn measurement(&self) -> impl FnOnce() -> Sizes + Send + use<> {
        let describe = |(&dir, vtask): (_, &Vtask)| (dir, vtask_path(&self.apps_dir, dir), vtask.declared.clone());
        let (vtasks, started) = (Vec::from_iter(self.all.iter().map(describe)), Instant::now());
        move || {
            let parts = vtasks.into_iter().map(|(dir, path, declared)| (dir, measure(path, declared))).collect();
            Sizes { parts, started, ended: Instant::now() }
        }
    }
}

/// A file or a directory of a vtask.
struct Part {
    path: PathBuf,
    device: u64,
    length: u64,
    /// Without its holes, which take no free space.
    allocated: u64,
}

pub struct Sizes {
    parts: BTreeMap<VtaskDir, Vec<Part>>,
    pub started: Instant,
    pub ended: Instant,
}

impl Sizes {
    pub fn bytes_of(&self, dir: VtaskDir, scope: &Scope) -> u64 {
        let counted = |part: &Part| match scope {
            Scope::Tree(_, dir) if part.path.starts_with(dir) => part.length,
            Scope::FileSystem(device) if *device == Some(part.device) => part.allocated,
            _ => 0,
        };
        self.parts.get(&dir).into_iter().flatten().map(counted).sum()
    }
}

fn measure(vtask_dir: PathBuf, declared: BTreeSet<PathBuf>) -> Vec<Part> {
    let paths = Copies::of(&vtask_dir).paths().chain(declared).chain([vtask_dir]);
    let mut parts: Vec<Part> = Vec::new();
    // In this order a directory comes right before what it holds.
    for path in BTreeSet::from_iter(paths.filter_map(|path| path.canonicalize().ok())) {
        if parts.last().is_none_or(|outer| !path.starts_with(&outer.path)) {
            parts.extend(measure_part(&path).ok());
        }
    }
    parts
}

fn measure_part(path: &Path) -> std::io::Result<Part> {
    let mut part = Part { path: path.into(), device: path.metadata()?.dev(), length: 0, allocated: 0 };
    for_each_file(path, |file| {
        part.length += file.len();
        part.allocated += file.blocks() * 512;
    })?;
    Ok(part)
}
