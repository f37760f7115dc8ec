//! Which of the host's paths a container sees, and where.

use crate::any_path;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// Fixed paths inside a container.
pub mod inside {
    pub const CODE: &str = "/app/bin";
    pub const SHARED_CODE: &str = "/app/share/bin";
    pub const WORK_DIR: &str = "/work";
    /// That of a nested app's slot, which sees its lender's in the usual place.
    pub const NESTED_WORK_DIR: &str = "/.scalebox/work";
    pub const DATA_ROOT: &str = "/cluster_data_root";
    pub const HOST_ROOT: &str = "/local_data_root";
    pub const SLOT_DIR: &str = "/.scalebox/slot";
    /// The submitter's directory, where it cannot have its own path.
    pub const START_DIR: &str = "/.scalebox/start";
    pub const TOOLS: &str = "/.scalebox/tools";
    pub const FUNCTIONS: [&str; 2] = ["/usr/local/bin/functions.sh", "/usr/local/lib/scalebox/functions.sh"];
}

/// Whether every container engine takes the path as it is. Engines trim blanks, and pass paths on in JSON.
pub fn is_nameable(path: &Path) -> bool {
    path.to_str().is_some_and(|text| !text.contains(char::is_control) && text.trim_end() == text)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// Not absolute: the name of an engine's own volume.
    #[serde(with = "any_path")]
    pub source: PathBuf,
    #[serde(with = "any_path")]
    pub target: PathBuf,
    /// As the engine reads them: `ro,z`.
    pub options: String,
}

impl Mount {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: target.into(), options: String::new() }
    }

    pub fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { options: "ro".into(), ..Self::new(source, target) }
    }

    /// `SOURCE[:TARGET[:OPTIONS]]`. A source may hold colons, as long as none comes before a slash.
    pub fn parse(volume: &str) -> Self {
        let Some((source, rest)) = volume.split_once(":/") else { return Self::new(volume, volume) };
        let (target, options) = rest.rsplit_once(':').unwrap_or((rest, ""));
        Self { source: source.into(), target: Path::new("/").join(target), options: options.into() }
    }

    pub fn is_read_only(&self) -> bool {
        self.options.split(',').any(|option| option == "ro" || option == "readonly")
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum HostPath {
    Shared(PathBuf),
    /// A mount point, or under a read-only one.
    Protected,
    /// The path exists only inside the container.
    Private,
}

/// Turns a path as a slot sees it into the host's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathMap(pub Vec<Mount>);

impl PathMap {
    /// The innermost mount that holds the path, and the rest of the path.
    pub fn mount_of<'a>(&self, path: &'a Path) -> Option<(&Mount, &'a Path)> {
        let holding = self.0.iter().filter_map(|mount| Some((mount, path.strip_prefix(&mount.target).ok()?)));
        holding
            .max_by_key(|(mount, _)| mount.target.components().count())
            .filter(|(mount, _)| mount.source.is_absolute())
    }

    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        self.mount_of(path).map(|(mount, rest)| mount.source.components().chain(rest.components()).collect())
    }

    /// Where a path that is to be removed lies on the host, or why it has no such place.
    pub fn locate(&self, path: &Path) -> HostPath {
        match self.mount_of(path) {
            None => HostPath::Private,
            Some((mount, rest)) if mount.is_read_only() || rest.as_os_str().is_empty() => HostPath::Protected,
            Some((mount, rest)) => HostPath::Shared(mount.source.join(rest)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides_a_path() {
        let volumes = ["/:/local_data_root", "/a (b):/in:ro", "/x:y:/in/out", "cache:/cache"];
        let map = PathMap(volumes.map(Mount::parse).into());
        let locate = |path: &str| map.locate(path.as_ref());
        assert_eq!(locate("/local_data_root/data/f"), HostPath::Shared("/data/f".into()));
        assert_eq!(locate("/in/out/f"), HostPath::Shared("/x:y/f".into()));
        assert_eq!([locate("/in/f"), locate("/in/out")], [HostPath::Protected, HostPath::Protected]);
        assert_eq!([locate("/etc/passwd"), locate("/cache/f")], [HostPath::Private, HostPath::Private]);
        assert_eq!(map.on_host("/in".as_ref()), Some("/a (b)".into()));
    }
}
