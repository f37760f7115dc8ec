//! The directories that a container needs for its module's paths, so that a line works with and without an image.

use super::plan::Plan;
use scalebox_model::{AppSpec, ImageKind, PathTemplate, PathTemplates, full_ancestors, full_path};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// With more directories than this, their parents are mounted in their place.
const MOST_MOUNTS: usize = 64;

pub(super) fn add(app: &mut AppSpec, plan: &Plan, dir: &Path) {
    let dir = &*dir.to_string_lossy();
    let parent = |full: &str| full_ancestors(full).nth(1).unwrap_or("/").to_owned();
    let has_image =
        |number: usize| app.modules[number].launch.image.as_deref().map(ImageKind::of) == Some(ImageKind::Other);
    // For each module, the directories that it reads and those that it writes.
    let mut used = vec![[BTreeSet::new(), BTreeSet::new()]; app.modules.len()];
    if !(0..app.modules.len()).any(has_image) {
        return;
    }
    for (module, used) in app.modules.iter().zip(&mut used) {
        let PathTemplates { inputs, mut outputs } = PathTemplates::of(&module.launch.files);
        outputs.extend(module.launch.log.as_deref().map(PathTemplate::parse));
        for (templates, used) in [inputs, outputs].iter().zip(used) {
            used.extend(templates.iter().map(|template| full_path(dir, template.directory())));
        }
    }
    for task in &plan.tasks {
        let [read, written] = &mut used[task.module];
        written.extend(task.paths.outputs.iter().map(|path| parent(&full_path(dir, path))));
        for input in
            task.paths.inputs.iter().chain(task.is_a_file.then_some(&task.body)).filter(|_| has_image(task.module))
        {
            // Raw data often comes as links to another disk.
            let target = Path::new(dir)
                .join(input)
                .canonicalize()
                .ok()
                .and_then(|path| path.to_str().map(|path| full_path("", path)));
            read.extend(target.into_iter().chain([full_path(dir, input)]).map(|full| parent(&full)));
        }
    }
    let home = full_path(dir, "");
    let all = (0..app.modules.len()).filter(|number| has_image(*number)).map(|number| {
        let followed = &app.modules[number].launch.files.followed;
        let of_followed = app.modules.iter().zip(&used).filter(|(module, _)| followed.contains(&module.name));
        let read =
            of_followed.flat_map(|(_, [_, written])| written).chain(&used[number][0]).map(|path| (path.clone(), false));
        let mut mounts: BTreeMap<_, _> = read.chain(used[number][1].iter().map(|path| (path.clone(), true))).collect();
        mounts.retain(|path, _| !path.starts_with(&home));
        while without_inner(&mut mounts) > MOST_MOUNTS {
            let deepest = mounts.keys().map(|path| full_ancestors(path).count()).max();
            for (path, is_written) in
                Vec::from_iter(mounts.extract_if(.., |path, _| Some(full_ancestors(path).count()) == deepest))
            {
                *mounts.entry(parent(&path)).or_default() |= is_written;
            }
        }
        (number, mounts)
    });
    for (number, mounts) in Vec::from_iter(all) {
        app.modules[number].launch.files.mounts = mounts;
    }
}

/// Drops each directory that another one provides, and says how many are left.
fn without_inner(mounts: &mut BTreeMap<String, bool>) -> usize {
    let all = mounts.clone();
    // The root and its like cannot be mounted, so they provide nothing.
    let provides = |above: &str, is_written: bool| {
        full_ancestors(above).count() > 2 && all.get(above).is_some_and(|is_writable| *is_writable || !is_written)
    };
    mounts.retain(|path, is_written| !full_ancestors(path).skip(1).any(|above| provides(above, *is_written)));
    mounts.len()
}
