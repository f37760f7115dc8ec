//! Lists of semaphores: `"name":n` lines, or a JSON map, bare or under `semaphores`.

use crate::text_file::read_text;
use regex::Regex;
use scalebox_model::limits::SEMAPHORES_PER_REQUEST as MOST;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::path::Path;
use std::sync::LazyLock;

const MOST_FILE_BYTES: usize = 128 << 20;

/// What shows that a name with no quotes may be a title, a remark or several entries: `as of 12:30`, `a:1,b:2`.
static NOT_ONE_NAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"[\s"'`“”‘’]|:-?[0-9]+(?:[,;#]|//)|^(?://|;)"#).expect("a valid regex"));

/// An error names the file.
pub fn read_semaphore_file(path: &Path) -> Result<Vec<(String, i64)>, String> {
    let name = path.to_string_lossy();
    parse_semaphores(&read_text(path, &name, MOST_FILE_BYTES)?).map_err(|cause| format!("{name}: {cause}"))
}

/// Names and values in the order of the text, repeats included.
pub fn parse_semaphores(text: &str) -> Result<Vec<(String, i64)>, String> {
    let values = if text.trim_start().starts_with('{') { parse_map(text)? } else { parse_lines(text)? };
    if values.len() > MOST {
        return Err(format!("it is past the limit of {MOST} semaphores: create them in several parts"));
    }
    Ok(values)
}

fn parse_lines(text: &str) -> Result<Vec<(String, i64)>, String> {
    let lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    lines
        .take(MOST + 1)
        .map(|(line, number)| parse_line(line).map_err(|cause| format!("line {number}: {cause}")))
        .collect()
}

/// `"name":n` or `name:n`, and then perhaps a comma and a `#` comment.
fn parse_line(line: &str) -> Result<(String, i64), String> {
    let bad = || r#"expected one "name":number"#.to_owned();
    if line.starts_with('"') {
        let mut strings = serde_json::Deserializer::from_str(line).into_iter::<String>();
        let name = strings.next().and_then(Result::ok).ok_or_else(bad)?;
        let rest = line[strings.byte_offset()..].trim_start().strip_prefix(':').ok_or_else(bad)?;
        let value = rest.split('#').next().unwrap_or_default().trim_end().trim_end_matches(',');
        return if value.contains(':') { Err(bad()) } else { with_value(name, value) };
    }
    let comment = line.match_indices('#').find(|(at, _)| line[..*at].ends_with(char::is_whitespace));
    let line = line[..comment.map_or(line.len(), |(at, _)| at)].trim_end().trim_end_matches(',');
    let (name, value) = line.rsplit_once(':').ok_or_else(bad)?;
    let name = name.trim_end();
    if name.is_empty() || NOT_ONE_NAME.is_match(name) {
        return Err(format!("{}; put a name such as `{name:.100}` in double quotes if it is one", bad()));
    }
    with_value(name.into(), value)
}

fn with_value(name: String, value: &str) -> Result<(String, i64), String> {
    match value.trim().trim_matches('"').trim_end_matches(".0").parse() {
        Ok(value) => Ok((name, value)),
        Err(_) => Err(format!("the value of `{name}` is not a 64-bit integer")),
    }
}

fn parse_map(json: &str) -> Result<Vec<(String, i64)>, String> {
    let pairs = |json| serde_json::from_str::<Pairs>(json).map_err(|error| format!("not a JSON map: {error}"));
    let mut found = pairs(json)?.0;
    if let [(name, inner)] = &found[..]
        && name == "semaphores"
        && inner.get().starts_with('{')
    {
        found = pairs(inner.get())?.0;
    }
    found.into_iter().map(|(name, value)| with_value(name, value.get())).collect()
}

/// A JSON object that keeps a repeated name, which is for `conflict_action` to judge.
struct Pairs<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Pairs<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Pairs<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.extend((self.0.len() <= MOST).then_some(pair));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_same_list() {
        for text in [
            "\"a:b/c\":3\n\":d\":-1\n",
            "# note\r\n \"a:b/c\" : \"3\",\r\n\r\n:d:-1",
            "a:b/c:3 # see ticket:2\n\":d\": -1, # was \"e\":4",
            r#"{"a:b/c":3.0,":d":"-1"}"#,
            "{\"semaphores\": {\n\t\"a:b/c\": 3,\n\t\":d\": -1}}\n",
        ] {
            assert_eq!(parse_semaphores(text), Ok(vec![("a:b/c".into(), 3), (":d".into(), -1)]), "{text}");
        }
    }

    #[test]
    fn a_hash_within_a_name_starts_no_comment() {
        assert_eq!(parse_semaphores("\"a #1\":2\nb#1:3"), Ok(vec![("a #1".into(), 2), ("b#1".into(), 3)]));
    }

    #[test]
    fn repeats_are_kept() {
        assert_eq!(parse_semaphores(r#"{"a":1,"a":2}"#).unwrap().len(), 2);
    }

    #[test]
    fn errors_name_the_place() {
        for (text, message) in [
            ("\"a\":1\n\nb", "line 3: expected"),
            ("\"a\":1,\"b\":2", "line 1: expected"),
            ("a:1,b:2", "line 1: expected"),
            ("a:1 b:2", "line 1: expected"),
            ("a:1#ticket:2", "line 1: expected"),
            ("a:1 // ticket:2", "line 1: expected"),
            ("Made at 12:30\na:1", "line 1: expected"),
            ("a:1\n“b”:2", "line 2: expected"),
            ("\"a\":1.5", "line 1: the value of `a`"),
            ("{\"a\":9223372036854775808}", "the value of `a`"),
            ("{\"a\":1,\n}", "line 2"),
        ] {
            assert!(parse_semaphores(text).unwrap_err().contains(message), "{text}");
        }
    }
}
