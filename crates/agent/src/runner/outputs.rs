//! Making way for a task's declared outputs, and removing what a failed attempt has left of them.

use super::removals::check_is_not_spared;
use crate::files::remove_all;
use crate::reuse::{check_origins, place_of};
use crate::wire::SlotPaths;
use scalebox_model::TaskPaths;
use scalebox_protocol::{OutputClaim, OutputFate};
use std::path::{Path, PathBuf};

/// Gives what must be removed before the task starts, or why it cannot start. It changes nothing.
pub fn check(slot: &SlotPaths, paths: &TaskPaths, claim: &OutputClaim) -> Result<Vec<PathBuf>, String> {
    let places = check_origins(paths, claim)?;
    for place in &places {
        check_is_not_spared(slot, place)
            .map_err(|cause| format!("{} cannot be an output: {cause}", place.display()))?;
    }
    Ok(places)
}

/// Says whether the outputs can outlast their host's scratch.
pub fn make_way(slot: &SlotPaths, outputs: &[String], existing: &[PathBuf]) -> Result<bool, String> {
    for place in existing {
        remove_all(place).map_err(|error| format!("cannot remove the earlier output {}: {error}", place.display()))?;
    }
    let mut are_lasting = true;
    for output in outputs {
        let make =
            || std::fs::create_dir_all(Path::new(output).parent().unwrap_or(".".as_ref())).map(|()| place_of(output));
        let place = place_of(output).map_or_else(make, |place| Ok(Some(place)));
        let place = place.map_err(|error| format!("cannot make the directory of the output `{output}`: {error}"))?;
        let place = place.ok_or_else(|| format!("the output `{output}` names no file"))?;
        let on_host = slot.to_host.on_host(&place).ok_or_else(|| {
            format!("the output `{output}` would be lost with the container: add its directory to `volumes`")
        })?;
        are_lasting &=
            !place.starts_with(&slot.work_dir) && !slot.scratch.iter().any(|scratch| on_host.starts_with(scratch));
    }
    Ok(are_lasting)
}

/// A directory stays until the next attempt, since it may be large and may show what went wrong.
pub fn remove_files(outputs: &[String]) -> OutputFate {
    let is_gone = |output: &&String| {
        place_of(output).is_none_or(|place| std::fs::remove_file(&place).is_ok() || place.symlink_metadata().is_err())
    };
    if outputs.iter().filter(is_gone).count() == outputs.len() { OutputFate::Removed } else { OutputFate::Made(None) }
}
