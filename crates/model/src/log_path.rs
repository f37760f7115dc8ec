//! A module's `log`, and the path that it gives for one task.

use crate::{PathRole, PathTemplate, Subject, TaskPaths, TaskValues, full_path};

/// It stands for the task's id.
pub const TASK_ID_PLACEHOLDER: &str = "{#}";

/// With no placeholder, all of a module's tasks add to one file.
pub fn is_shared_log(template: &str) -> bool {
    PathTemplate::parse(template).template.placeholders().next().is_none()
}

pub fn check_log(template: &str) -> Result<(), String> {
    if matches!(template.rsplit('/').next(), Some("" | "." | "..")) {
        return Err("it must end in the name of a file".into());
    }
    if template.contains('$') {
        return Err("no shell reads the path: write `{name}` for a field, `{}` for the body, `{#}` for the id".into());
    }
    let parsed = PathTemplate::parse(template);
    let stray =
        parsed.template.placeholders().find(|it| matches!(it.subject, Subject::Column(_) | Subject::SlotNumber));
    stray.map_or(Ok(()), |placeholder| Err(format!("`{placeholder}` means nothing in a path")))
}

/// A log is emptied when its task starts, so it may be no file that the task names. Relative paths start at `dir`.
pub fn log_path(template: &str, id: u64, values: TaskValues, paths: &TaskPaths, dir: &str) -> Result<String, String> {
    let template = PathTemplate::parse(&template.replace(TASK_ID_PLACEHOLDER, &id.to_string()));
    let Ok([path]) = <[String; 1]>::try_from(template.expand(PathRole::Log, values, paths)?) else {
        return Err(format!("the log `{}` names a list, and must give one path", template.text));
    };
    let full = full_path(dir, &path);
    let own = paths.inputs.iter().chain(&paths.outputs).chain(values.fields.values());
    let named = own.chain(values.lists.values().flatten()).map(String::as_str);
    match named.chain(str::from_utf8(values.body).ok()).find(|other| full_path(dir, other) == full) {
        Some(other) => Err(format!("the log `{}` would replace `{other}`, which the task names", template.text)),
        None => Ok(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(template: &str, body: &str) -> Result<String, String> {
        let (fields, lists) =
            ([("sample".into(), "s1".into())].into(), [("align".into(), vec!["s1.out".into()])].into());
        let paths = TaskPaths { inputs: Vec::new(), outputs: vec!["out/a.bam".into()] };
        log_path(template, 7, TaskValues { body: body.as_bytes(), fields: &fields, lists: &lists }, &paths, "/w")
    }

    #[test]
    fn a_log_is_named_after_its_task_and_replaces_nothing_of_it() {
        assert_eq!(path("logs/{sample}-{/.}-{#}.log", "in/x.fq").unwrap(), "logs/s1-x-7.log");
        assert_eq!(path("{output}.log", "x").unwrap(), "out/a.bam.log");
        assert!(path("logs/{}.log", "../x").unwrap_err().contains("out of its directory"));
        assert!(path("{.}.log", "./old.log").unwrap_err().contains("would replace"));
        assert!(path("{sample}.out", "x").unwrap_err().contains("would replace"));
        assert!(path("{lane}.log", "x").unwrap_err().contains("{lane}"));
    }
}
