//! The part of its tasks' keys that a slot's spec and image give.

use super::Recipe;
use crate::container::{ContainerEngine, Image, Template};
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
    let digest = match launch.image.as_deref().filter(|image| ImageKind::of(image) == ImageKind::Other) {
        None => Some(String::new()),
        Some(image) if has_expressions(image) => None,
        Some(image) => {
            let template = launch.command.as_ref().and_then(|text| Template::parse(text, |word| Ok(word.into())).ok());
            let engine =
                ContainerEngine::choose(image, template.as_ref(), None, std::env::var_os("PATH").unwrap_or_default());
            engine.ok().and_then(|engine| engine.digest(image))
        }
    };
    ModuleKey::new(launch, submitter, None, digest.as_deref(), launch.code.as_ref().map(|code| code.path.as_ref()))
}
