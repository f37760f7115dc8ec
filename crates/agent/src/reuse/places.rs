//! Whether what lies at a task's output paths may be removed.

use scalebox_model::{TaskPaths, WallTime};
use scalebox_protocol::{Origin, OutputClaim};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The clock that stamps files lags by up to a tick.
const TICK_US: i64 = 10_000;
const SECOND_US: i64 = 1_000_000;

/// Where an output lies. Links on the way are followed, and the output's own is not, even with a `/` after its name.
pub fn place_of(output: &str) -> Option<PathBuf> {
    let path = Path::new(output);
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
    Some(parent.canonicalize().ok()?.join(path.file_name()?))
}

fn is_newer(file: &Metadata, time: WallTime) -> bool {
    let born = file.created().map_or(WallTime(file.ctime() * SECOND_US + file.ctime_nsec() / 1_000), WallTime::from);
    born.0 + if born.0 % SECOND_US == 0 { SECOND_US } else { TICK_US } >= time.0
}

/// Gives the places of the outputs that exist, or why one of them must stay.
pub fn check_origins(paths: &TaskPaths, claim: &OutputClaim) -> Result<Vec<PathBuf>, String> {
    let mut places = Vec::new();
    for (output, origin) in paths.outputs.iter().zip(&claim.origins) {
        let Ok(file) = Path::new(output).components().as_path().symlink_metadata() else { continue };
        let place = place_of(output).ok_or_else(|| format!("the output `{output}` names no file"))?;
        let lies_there = |path: &&String| {
            [Path::new(path).canonicalize().ok(), place_of(path)]
                .into_iter()
                .flatten()
                .any(|path| path.starts_with(&place))
        };
        // An input that is reached through this link would go with it.
        let is_behind =
            |path: &&String| file.is_symlink() && Path::new(path).ancestors().any(|above| above == Path::new(output));
        if let Some(input) = paths.inputs.iter().find(|input| lies_there(input) || is_behind(input)) {
            return Err(format!("the output `{output}` is or holds the input `{input}`"));
        }
        let is_a_tasks = match *origin {
            Origin::Unknown => false,
            Origin::TaskSince(time) => is_newer(&file, time),
            Origin::Task => true,
        };
        let exists = |path: &&String| file.is_dir() && Path::new(path).symlink_metadata().is_ok();
        let obstacle = match claim.inner.iter().filter(exists).find(lies_there) {
            Some(inner) => Some(format!("holds {inner}, which is another task's output")),
            None => (!is_a_tasks).then(|| "exists, and no recorded task made it".into()),
        };
        if let Some(obstacle) = obstacle.filter(|_| !claim.replaces_any) {
            return Err(format!(
                "the output `{output}` {obstacle}: move it away, or replace it with `run --force MODULE`"
            ));
        }
        places.push(place);
    }
    Ok(places)
}
