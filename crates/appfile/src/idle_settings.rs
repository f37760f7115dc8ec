//! Settings that can do nothing where they stand. One that a correct result or a guard depends on is an error.

use crate::reader::Reader;
use crate::report::{Severity, Span};
use scalebox_model::{Builtin, ImageKind, Launch, ModuleSpec, VtaskRole, near_miss};

/// `place_of` finds a setting that was written.
pub(crate) fn check_settings(reader: &mut Reader, spec: &ModuleSpec, place_of: impl Fn(&str) -> Option<Span>) {
    // A limit of 0 has been switched off on purpose.
    let has_no_space_limit = place_of("dir_quota_gb").or(place_of("free_space_gb")).is_none();
    let idle = [
        (
            "task_disk_gb",
            spec.launch.disk.task_disk_gb > 0.0 && has_no_space_limit,
            Severity::Error,
            "without `dir_quota_gb` or `free_space_gb` to reserve against",
        ),
        (
            "vtask_size",
            matches!(spec.admission.vtask_role, Some(VtaskRole::Core | VtaskRole::Tail)),
            Severity::Warning,
            "on a `core` or `tail` module: the head's limits the whole vtask",
        ),
        (
            "retry_delay_seconds",
            spec.faults.retry_delay_seconds.is_some() && spec.faults.retry_rules.0.is_empty(),
            Severity::Warning,
            "without `retry_rules`",
        ),
    ];
    for (name, is_idle, severity, why) in idle {
        if let Some(at) = place_of(name).filter(|_| is_idle) {
            reader.add(severity, at, format!("`{name}` does nothing {why}"));
        }
    }
}

/// A plain process would read and write the host's own directory at a volume's target.
pub(crate) fn check_volumes(reader: &mut Reader, launch: &Launch, at: Span) {
    if launch.image.is_some() || launch.volumes.is_empty() {
        return;
    }
    let moves_a_path = |volume: &String| {
        let mut paths = volume.split(':').map(std::path::Path::new);
        paths.next().zip(paths.next()).is_some_and(|(source, target)| source != target)
    };
    let severity = if launch.volumes.iter().any(moves_a_path) { Severity::Error } else { Severity::Warning };
    let message = "`volumes` does nothing without `base_image`: a plain process sees the host's own paths. \
                   `base_image: scalebox/agent` gives it volumes, and needs no container engine";
    reader.add(severity, at, message);
}

/// The options of the built-in module that does this module's work.
pub(crate) fn builtin_options(launch: &Launch) -> &'static [&'static str] {
    match launch.image.as_deref().map(ImageKind::of).filter(|_| launch.code.is_none() && launch.run.is_none()) {
        Some(ImageKind::Builtin(Builtin::DirList)) => &["PREFIX_URL", "REGEX_FILTER", "ENTRY_TYPE"],
        Some(ImageKind::Builtin(Builtin::FileCopy)) => &["SOURCE_URL", "TARGET_URL", "KEEP_SOURCE", "KEEP_SOURCE_FILE"],
        Some(ImageKind::Builtin(Builtin::Cron)) => &["SCHEDULE", "CRON", "CRON_EXPRESSION", "COUNT"],
        _ => &[],
    }
}

/// Without its mistyped filter, `dir-list` would list everything.
pub(crate) fn check_builtin_options(reader: &mut Reader, launch: &Launch, at: Span) {
    for (name, _) in &launch.environments {
        if let Some(meant) = near_miss(name, builtin_options(launch).iter().copied()) {
            reader.error(at, format!("the built-in module has no option `{name}`; did you mean `{meant}`?"));
        }
    }
}
