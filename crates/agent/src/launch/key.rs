//! The part of its tasks' keys that a slot's spec and image give.

use super::Recipe;
use super::layout::TEMPORARY_DIRS;
use crate::container::{ContainerEngine, Image, Mount, PathMap, Template, inside};
use crate::reuse::ModuleKey;
use scalebox_model::{ImageKind, Launch, Submitter, has_expressions};
use std::path::Path;

impl Recipe {
    pub(super) fn key(&self, image: &Image, code_dir: Option<&Path>) -> Option<ModuleKey> {
        let spec = &self.spec;
        ModuleKey::new(
            &spec.launch,
            &spec.submitter,
            Some([&spec.globals, &spec.parameters]),
            Some(&image.digest),
            code_dir,
        )
    }
}

/// The same for `run --dry-run`, as far as this machine can tell with no slot and no pull.
pub fn foretell_key(launch: &Launch, submitter: &Submitter) -> Option<ModuleKey> {
    let image = launch.image.as_deref().filter(|image| ImageKind::of(image) == ImageKind::Other);
    let template = launch.command.as_ref().and_then(|text| Template::parse(text, |word| Ok(word.into())).ok());
    let digest = match image {
        None => Some(String::new()),
        Some(image) if has_expressions(image) => None,
        Some(image) => {
            let engine =
                ContainerEngine::choose(image, template.as_ref(), None, std::env::var_os("PATH").unwrap_or_default());
            engine.ok().and_then(|engine| engine.digest(image))
        }
    };
    let code_dir = launch.code.as_ref().map(|code| code.path.as_ref());
    let mut key = ModuleKey::new(launch, submitter, None, digest.as_deref(), code_dir)?;
    key.mounts = image.map(|_| known_mounts(launch, submitter, template.as_ref()));
    Some(key)
}

/// Those of a container's mounts that do not depend on its host.
fn known_mounts(launch: &Launch, submitter: &Submitter, template: Option<&Template>) -> PathMap {
    let temporary = TEMPORARY_DIRS.iter().filter(|_| !launch.options.disable_tmp_mapping).map(Path::new);
    let kept = temporary.chain(launch.files.mounts.keys().map(Path::new)).chain([Path::new(&submitter.working_dir.0)]);
    let kept = kept.filter(|dir| dir.parent().is_some()).map(|dir| Mount::new(dir, dir));
    let root = (!launch.options.disable_local_mapping).then(|| Mount::new("/", inside::HOST_ROOT));
    let volumes = launch.volumes.iter().map(|volume| Mount::parse(volume));
    PathMap(kept.chain(root).chain(volumes).chain(template.into_iter().flat_map(Template::mounts)).collect())
}
