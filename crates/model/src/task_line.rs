//! Task lines, `[module,]body[,{headers}]`, and lists of them.

use crate::{Headers, NewTask, Text, check_headers, limits, without_bom};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::io::{BufRead, Read};

const ROOM_FOR_BOM_AND_LINE_END: usize = 5;

/// Reads one line, with or without its line end. A blank line is None.
///
/// The first field is a module only if `is_module` says so; other commas belong to the body.
pub fn parse_task_line(line: &[u8], is_module: impl Fn(&str) -> bool) -> Result<Option<NewTask>, String> {
    let Some(line) = line_content(line)? else { return Ok(None) };
    if line.contains(&b'\r') {
        return Err("the line holds a carriage return; end lines with LF or CRLF, or use -0 for such a body".into());
    }
    let module = line.iter().position(|&byte| byte == b',').and_then(|comma| str::from_utf8(&line[..comma]).ok());
    let module = module.filter(|name| is_module(name));
    let (body, headers) = split_headers(&line[module.map_or(0, |name| name.len() + 1)..])?;
    checked(NewTask { module: module.map(String::from), body: Text(body.into()), headers, ..NewTask::default() })
}

/// Reads a JSON object. A value that is no string becomes its JSON text, and a null is left out.
pub fn parse_headers(json: &str) -> Result<Headers, String> {
    let bad_json = |error| format!("the headers are not a JSON object: {error}");
    let mut headers = Headers::new();
    for (name, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(json).map_err(bad_json)? {
        let text = match value.get().as_bytes()[0] {
            b'n' => continue,
            b'"' => serde_json::from_str(value.get()).map_err(bad_json)?,
            _ => value.get().to_owned(),
        };
        headers.insert(name, text);
    }
    check_headers(&headers).map(|()| headers)
}

fn checked(task: NewTask) -> Result<Option<NewTask>, String> {
    task.check().map(|()| Some(task))
}

fn literal_task(body: Option<&[u8]>) -> Result<Option<NewTask>, String> {
    body.map_or(Ok(None), |body| checked(NewTask { body: Text(body.into()), ..NewTask::default() }))
}

fn too_long() -> String {
    format!("the line is past the limit of {} bytes", limits::TASK_LINE_BYTES)
}

/// The line without its line end, unless it is blank. Where `cat` has joined files, any line may start with a BOM.
fn line_content(line: &[u8]) -> Result<Option<&[u8]>, String> {
    let line = without_bom(line);
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = &line[..line.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1)];
    if line.len() > limits::TASK_LINE_BYTES {
        return Err(too_long());
    }
    Ok((!line.trim_ascii().is_empty()).then_some(line))
}

fn split_headers(text: &[u8]) -> Result<(&[u8], Headers), String> {
    if let Some(start) = start_of_last_object(text)
        && let Some(body) = text[..start].trim_ascii_end().strip_suffix(b",")
        && serde_json::from_slice::<IgnoredAny>(&text[start..]).is_ok()
    {
        let json = str::from_utf8(&text[start..]).map_err(|_| "the headers are not UTF-8 text")?;
        return Ok((body, parse_headers(json)?));
    }
    refuse_broken_headers(text).map(|()| (text, Headers::new()))
}

/// Where the brace that ends `text` was opened. Reading backwards keeps the search linear.
fn start_of_last_object(text: &[u8]) -> Option<usize> {
    let inside = text.trim_ascii_end().strip_suffix(b"}")?;
    let (mut depth, mut in_string) = (0_usize, false);
    for (at, byte) in inside.iter().enumerate().rev() {
        let is_escaped = || inside[..at].iter().rev().take_while(|&&before| before == b'\\').count() % 2 == 1;
        match byte {
            b'"' if !is_escaped() => in_string = !in_string,
            _ if in_string => {}
            b'}' => depth += 1,
            b'{' if depth == 0 => return Some(at),
            b'{' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// `a,{b}` is a body, but `a,{"to_host":n0}` is a mistake that would send the task to the wrong place.
fn refuse_broken_headers(text: &[u8]) -> Result<(), String> {
    let leading_value = |json| {
        let mut values = serde_json::Deserializer::from_slice(json).into_iter::<IgnoredAny>();
        values.next().transpose().map(|_| values.byte_offset())
    };
    let after_json_body = if text.starts_with(b"{") { &text[leading_value(text).unwrap_or(0)..] } else { text };
    let Some(comma) = after_json_body.windows(3).position(|bytes| bytes == b",{\"") else { return Ok(()) };
    let headers = &after_json_body[comma + 1..];
    match leading_value(headers) {
        Err(error) if error.is_eof() || headers.windows(2).any(|bytes| bytes == b"\":") => {
            Err(format!("the headers are not a JSON object: {error}").replace("line 1 column", "character"))
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineFormat {
    /// `[module,]body[,{headers}]`.
    Parsed,
    /// Each line is a body.
    Literal,
    /// Bodies end with a NUL byte, and every other byte is theirs.
    NulSeparated,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct LineError {
    pub line: u64,
    pub message: String,
}

/// Refuses a list in which only some lines name a module: their first field may as well be data.
#[derive(Clone, Default)]
pub struct ModuleFields {
    /// The number of the first line, and the module that it names.
    first: Option<(u64, Option<String>)>,
}

impl ModuleFields {
    pub fn check(&mut self, line: u64, task: &NewTask) -> Result<(), String> {
        let (first, module) = self.first.get_or_insert_with(|| (line, task.module.clone()));
        let (naming, name, other) = match (module, &task.module) {
            (Some(name), None) => (*first, &*name, line),
            (None, Some(name)) => (line, name, *first),
            _ => return Ok(()),
        };
        Err(format!(
            "the list is ambiguous, as line {naming} starts with the name of module `{name}` and line {other} with \
             none; start every line with its module"
        ))
    }
}

/// The tasks of a list, in bounded memory. It ends after its first error.
pub struct TaskLines<R, F> {
    input: R,
    format: LineFormat,
    is_module: F,
    buffer: Vec<u8>,
    line: u64,
    failed: bool,
}

impl<R: BufRead, F: Fn(&str) -> bool> TaskLines<R, F> {
    pub fn new(input: R, format: LineFormat, is_module: F) -> Self {
        Self { input, format, is_module, buffer: Vec::new(), line: 0, failed: false }
    }

    /// The number of the line that was read last, from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn input(&self) -> &R {
        &self.input
    }

    fn read_task(&mut self) -> Result<Option<NewTask>, String> {
        let separator = if self.format == LineFormat::NulSeparated { 0 } else { b'\n' };
        let most = limits::TASK_LINE_BYTES + ROOM_FOR_BOM_AND_LINE_END;
        loop {
            self.buffer.clear();
            let read = self.input.by_ref().take(most as u64).read_until(separator, &mut self.buffer);
            if matches!(read, Ok(0)) {
                return Ok(None);
            }
            self.line += 1;
            if read.map_err(|error| error.to_string())? == most && self.buffer.last() != Some(&separator) {
                return Err(too_long());
            }
            let line = self.buffer.strip_suffix(&[separator]).unwrap_or(&self.buffer);
            let task = match self.format {
                LineFormat::Parsed => parse_task_line(line, &self.is_module)?,
                LineFormat::Literal => literal_task(line_content(line)?)?,
                LineFormat::NulSeparated => literal_task(Some(line).filter(|body| !body.is_empty()))?,
            };
            if task.is_some() {
                return Ok(task);
            }
        }
    }
}

impl<R: BufRead, F: Fn(&str) -> bool> Iterator for TaskLines<R, F> {
    type Item = Result<NewTask, LineError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed {
            return None;
        }
        let task = self.read_task().map_err(|message| LineError { line: self.line, message });
        self.failed = task.is_err();
        task.transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{headers_json, seeded};
    use proptest::prelude::*;

    fn parsed(line: &str) -> String {
        match parse_task_line(line.as_bytes(), |name| name == "sum") {
            Ok(Some(task)) => {
                format!("{}|{}|{}", task.module.unwrap_or_default(), task.body, headers_json(&task.headers))
            }
            Ok(None) => "blank".into(),
            Err(message) => message,
        }
    }

    fn bodies(input: &[u8], format: LineFormat) -> Result<Vec<String>, LineError> {
        TaskLines::new(input, format, |name| name == "sum").map(|task| Ok(task?.body.to_string())).collect()
    }

    #[test]
    fn splits_module_body_and_headers() {
        for (line, expected) in [
            (" \r\n", "blank"),
            ("\u{feff}sum,a\r\n", "sum|a|{}"),
            ("sum", "|sum|{}"),
            ("other,a,b", "|other,a,b|{}"),
            (" a b ", "| a b |{}"),
            ("a,{b},c{d}", "|a,{b},c{d}|{}"),
            ("a,{b}", "|a,{b}|{}"),
            ("a,{}", "|a|{}"),
            (r#"a,b, {"k":"v,{\"}"} "#, r#"|a,b|{"k":"v,{\"}"}"#),
            (r#"sum,{"a": 1}"#, r#"sum|{"a": 1}|{}"#),
            (r#"{"a":[1,{"b":2}],"c":",{"}"#, r#"|{"a":[1,{"b":2}],"c":",{"}|{}"#),
            (r#"sum,{"a":1},{"k":"数/据"}"#, r#"sum|{"a":1}|{"k":"数/据"}"#),
            (r#"[{"a":1},{"b":2}]"#, r#"|[{"a":1},{"b":2}]|{}"#),
            (r#"a,{"n":1.10,"t":true,"z":null,"m":[1]}"#, r#"|a|{"m":"[1]","n":"1.10","t":"true"}"#),
        ] {
            assert_eq!(parsed(line), expected, "{line}");
        }
    }

    #[test]
    fn refuses_mistyped_headers_and_oversized_parts() {
        assert!(parsed(r#"a,{"to_host":n0}"#).contains("not a JSON object"));
        assert!(parsed(r#"a,{"k":"v""#).contains("not a JSON object"));
        assert!(parsed("a\0b").contains("NUL"));
        assert!(parsed("a\rb\r").contains("carriage return"));
        assert!(parsed(&"x".repeat(limits::BODY_BYTES + 1)).contains(&limits::BODY_BYTES.to_string()));
        assert!(parsed(&format!(r#"a,{{"k":"{}"}}"#, "x".repeat(limits::HEADERS_BYTES))).starts_with("headers of"));
        assert!(parse_headers("[1]").is_err());
    }

    #[test]
    fn reads_each_format() {
        let list = b"\xEF\xBB\xBFsum,a,{}\r\n\r\nb";
        assert_eq!(bodies(list, LineFormat::Parsed).unwrap(), ["a", "b"]);
        assert_eq!(bodies(list, LineFormat::Literal).unwrap(), ["sum,a,{}", "b"]);
        assert_eq!(bodies(b"a\r\n\0\0 \0sum,b", LineFormat::NulSeparated).unwrap(), ["a\r\n", " ", "sum,b"]);
    }

    #[test]
    fn an_endless_line_is_refused_with_its_number() {
        let endless = std::io::BufReader::new(b"a\n\n".chain(std::io::repeat(b'x')));
        let tasks: Vec<_> = TaskLines::new(endless, LineFormat::Literal, |_| false).collect();
        assert_eq!(tasks[1..], [Err(LineError { line: 3, message: too_long() })]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_body_and_headers_survive(
            body in r#"[a ,{}"\\:数]{0,12}"#,
            headers in prop::collection::btree_map(r#"[a,{}"\\]{0,4}"#, r#"[a ,{}"\\\n]{0,6}"#, 0..3),
        ) {
            let line = format!("sum,{body},{}", headers_json(&headers));
            let task = parse_task_line(line.as_bytes(), |name| name == "sum").unwrap().unwrap();
            prop_assert_eq!((task.body.to_string(), task.headers), (body, headers));
        }

        #[test]
        fn a_body_is_always_the_start_of_its_line(line in r#"[a1 ,{}\[\]"\\:]{0,16}"#) {
            if let Ok(Some(task)) = parse_task_line(line.as_bytes(), |_| false) {
                prop_assert!(line.as_bytes().starts_with(&task.body.0));
            }
        }
    }
}
