//! `for_each: {files: PATTERN}`: the paths that match, and what each `{name}` stands for in them.

use regex::Regex;
use scalebox_model::{Fields, Form, PathTemplate, Piece, Placeholder, Row, Subject, limits};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

/// One part of the pattern, between slashes.
enum Part<'a> {
    Literal(&'a str),
    /// `**`: any number of directories.
    Directories,
    /// With the name of each of its groups, and whether it may match hidden files.
    Wild(Regex, Vec<String>, bool),
}

fn read_part(text: &str) -> Result<Part<'_>, String> {
    if !text.contains(['{', '*', '?']) {
        return Ok(Part::Literal(text));
    } else if text == "**" {
        return Ok(Part::Directories);
    }
    let (mut regex, mut names) = ("(?s)^".to_owned(), Vec::new());
    for piece in PathTemplate::parse(text).template.pieces {
        match piece {
            Piece::Text(text) => {
                regex += &regex::escape(&String::from_utf8_lossy(&text)).replace(r"\*", ".*").replace(r"\?", ".");
            }
            Piece::Placeholder(Placeholder { subject: Subject::Name(name), form: Form::Whole }) => {
                regex += "(.+)";
                names.push(name);
            }
            Piece::Placeholder(other) => return Err(format!("`{other}` names no field: write `{{name}}`, or `*`")),
        }
    }
    Ok(Part::Wild(
        limits::regex(&regex).and(Regex::new(&(regex + "$")).map_err(|error| error.to_string()))?,
        names,
        text.starts_with('.'),
    ))
}

/// The names in a directory, and whether each is a directory that is no link.
fn entries(dir: &Path, shown: &str) -> Result<Vec<(OsString, bool)>, String> {
    let read = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry?;
        Ok((entry.file_name(), entry.file_type()?.is_dir()))
    };
    match dir.join(shown).read_dir().and_then(|entries| entries.map(read).collect()) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Vec::new()),
        entries => entries.map_err(|error| format!("cannot read {}: {error}", dir.join(shown).display())),
    }
}

/// The fields' names, and a row for each match, in sorted order.
pub(super) fn matches(
    dir: &Path,
    pattern: &str,
    check_name: impl Fn(&str) -> Result<(), String>,
) -> Result<(Vec<String>, Vec<Row>), String> {
    let parts = pattern.split('/').map(read_part).collect::<Result<Vec<_>, _>>()?;
    let mut names = Vec::new();
    for part in &parts {
        let Part::Wild(_, own, _) = part else { continue };
        own.iter().try_for_each(|name| check_name(name))?;
        own.iter().for_each(|name| names.extend((!names.contains(name)).then(|| name.clone())));
    }
    // Each path here is empty or ends in a slash.
    let (mut pending, mut rows) = (vec![(String::new(), Fields::new(), &parts[..])], Vec::new());
    while let Some((mut path, fields, parts)) = pending.pop() {
        match parts {
            [] => {
                path.pop();
                rows.extend(dir.join(&path).symlink_metadata().is_ok().then_some(Row { body: path, fields }));
            }
            [Part::Literal(name), rest @ ..] => pending.push((format!("{path}{name}/"), fields, rest)),
            [Part::Directories, rest @ ..] => {
                let inner = entries(dir, &path)?
                    .into_iter()
                    .filter_map(|(name, is_dir)| name.into_string().ok().filter(|_| is_dir));
                let inner = inner.filter(|name| !name.starts_with('.'));
                pending.extend(inner.map(|name| (format!("{path}{name}/"), fields.clone(), parts)));
                pending.push((path, fields, rest));
            }
            [Part::Wild(regex, names, takes_hidden), rest @ ..] => {
                for (entry, _) in entries(dir, &path)? {
                    let name = &*entry.to_string_lossy();
                    let Some(groups) = regex.captures(name).filter(|_| *takes_hidden || !name.starts_with('.')) else {
                        continue;
                    };
                    if entry.to_str().is_none() {
                        return Err(format!("the name of {path}{name} is not UTF-8"));
                    }
                    let mut fields = fields.clone();
                    let mut values = names.iter().zip(groups.iter().skip(1).flatten().map(|group| group.as_str()));
                    // A name that stands twice must have one value.
                    if values.all(|(field, value)| fields.entry(field.clone()).or_insert_with(|| value.into()) == value)
                    {
                        pending.push((format!("{path}{name}/"), fields, rest));
                    }
                }
            }
        }
        if rows.len() > limits::FOR_EACH_TASKS {
            return Err(format!("`{pattern}` matches more than the limit of {} files", limits::FOR_EACH_TASKS));
        }
    }
    rows.sort_by(|a, b| a.body.cmp(&b.body));
    rows.dedup();
    match rows.is_empty() {
        true => Err(format!("no file matches `{pattern}` in {}", dir.display())),
        false => Ok((names, rows)),
    }
}
