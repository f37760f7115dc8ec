//! Explicit graphs: JSON lines, each a task with a name and the names of those that it comes after.

use crate::{After, Fields, GraphLine, NewTask, Text, limits, parse_headers, without_bom};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::HashMap;

/// How many tasks of a cycle its error names.
const CYCLE_NAMES_SHOWN: usize = 8;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written<'a> {
    name: Word,
    module: Option<String>,
    body: Option<Word>,
    #[serde(borrow)]
    headers: Option<&'a RawValue>,
    #[serde(borrow)]
    fields: Option<&'a RawValue>,
    after: Option<Vec<Word>>,
    seconds: Option<f64>,
}

/// A text, or a number that stands for its digits.
struct Word(String);

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Ok(Self(text)),
            serde_json::Value::Number(number) => Ok(Self(number.to_string())),
            other => Err(serde::de::Error::custom(format!("expected a text, and got `{:.40}`", other.to_string()))),
        }
    }
}

struct Entry {
    line: usize,
    name: String,
    task: NewTask,
    after: Vec<u32>,
    seconds: Option<f64>,
}

/// A graph with no cycle and no unknown name.
pub struct Graph {
    hash: u64,
    entries: Vec<Entry>,
    /// Each entry's number comes before the numbers of those that it waits for.
    latest_first: Vec<u32>,
}

impl Graph {
    /// `prepare` may complete each task, or refuse it. An error starts with its line.
    pub fn read(text: &[u8], prepare: impl Fn(NewTask) -> Result<NewTask, String>) -> Result<Self, String> {
        let (mut entries, mut awaited) = (Vec::new(), Vec::new());
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        for (line, json) in (1..).zip(text.split(|byte| *byte == b'\n').map(|json| without_bom(json).trim_ascii())) {
            if json.is_empty() {
                continue;
            } else if entries.len() == limits::GRAPH_TASKS {
                return Err(format!("line {line}: a graph is past the limit of {} tasks", limits::GRAPH_TASKS));
            }
            let (entry, after) = read_entry(line, json, &prepare).map_err(|why| format!("line {line}: {why}"))?;
            hasher.update(json);
            entries.push(entry);
            awaited.push(after);
        }
        for (number, after) in resolve(&entries, awaited)?.into_iter().enumerate() {
            entries[number].after = after;
        }
        let latest_first = sort(&entries)?;
        Ok(Self { hash: hasher.digest(), entries, latest_first })
    }

    pub fn lacks_estimates(&self) -> bool {
        self.entries.iter().any(|entry| entry.seconds.is_none())
    }

    /// In the order of the file. `usual_seconds` gives a module's usual time, for tasks with no estimate of their own.
    pub fn into_tasks(self, usual_seconds: impl Fn(Option<&str>) -> Option<f64>) -> Vec<NewTask> {
        let estimate = |entry: &Entry| entry.seconds.or_else(|| usual_seconds(entry.task.module.as_deref()));
        let (sum, count) =
            self.entries.iter().filter_map(estimate).fold((0.0, 0.0), |(sum, n), own| (sum + own, n + 1.0));
        let mean = if count > 0.0 { sum / count } else { 1.0 };
        let mut ahead_ms = vec![0_u64; self.entries.len()];
        for number in self.latest_first.iter().map(|number| *number as usize) {
            let entry = &self.entries[number];
            // Even a task that takes no time makes its path longer.
            ahead_ms[number] += ((estimate(entry).unwrap_or(mean) * 1e3) as u64).max(1);
            for earlier in entry.after.iter().map(|earlier| *earlier as usize) {
                ahead_ms[earlier] = ahead_ms[earlier].max(ahead_ms[number]);
            }
        }
        let (graph, count) = (self.hash, self.entries.len() as u32);
        let task = |((Entry { task, after, .. }, ahead_ms), number)| {
            let line = GraphLine { graph, number, is_last: number + 1 == count, after, ahead_ms };
            NewTask { after: Some(After::Line(line).into()), ..task }
        };
        self.entries.into_iter().zip(ahead_ms).zip(0..).map(task).collect()
    }
}

fn read_entry(
    line: usize,
    json: &[u8],
    prepare: impl Fn(NewTask) -> Result<NewTask, String>,
) -> Result<(Entry, Vec<Word>), String> {
    if !json.starts_with(b"{") {
        return Err("each line must be one JSON object, such as {\"name\":\"b\",\"after\":[\"a\"]}".into());
    }
    let Written { name: Word(name), module, body, headers, fields, after, seconds } =
        serde_json::from_slice(json).map_err(|error| error.to_string().replace("line 1 column", "character"))?;
    if seconds.is_some_and(|seconds| !(0.0..=limits::ESTIMATED_SECONDS).contains(&seconds)) {
        return Err(format!("`seconds` must be from 0 to {}", limits::ESTIMATED_SECONDS));
    }
    let map = |raw: Option<&RawValue>| raw.map_or(Ok(Fields::new()), |raw| parse_headers(raw.get()));
    let (headers, fields) = (map(headers)?, map(fields).map_err(|why| why.replace("headers", "fields"))?);
    let body = Text(body.map_or_else(|| name.clone(), |body| body.0).into());
    let task = prepare(NewTask { module, body, headers, fields, ..NewTask::default() })?;
    task.check()?;
    Ok((Entry { line, name, task, after: Vec::new(), seconds }, after.unwrap_or_default()))
}

/// Turns each entry's names into the numbers of entries.
fn resolve(entries: &[Entry], awaited: Vec<Vec<Word>>) -> Result<Vec<Vec<u32>>, String> {
    let mut numbers = HashMap::with_capacity(entries.len());
    for (entry, number) in entries.iter().zip(0_u32..) {
        if let Some(first) = numbers.insert(entry.name.as_str(), number) {
            let first = entries[first as usize].line;
            return Err(format!("line {}: the name `{:.100}` is taken by line {first}", entry.line, entry.name));
        }
    }
    let of_entry = |(entry, names): (&Entry, Vec<Word>)| {
        let unknown =
            |name: &str| format!("line {}: `after` names `{name:.100}`, and no line has that name", entry.line);
        let known = names.iter().map(|Word(name)| numbers.get(name.as_str()).copied().ok_or_else(|| unknown(name)));
        let mut after = known.collect::<Result<Vec<_>, _>>()?;
        after.sort_unstable();
        after.dedup();
        Ok(after)
    };
    entries.iter().zip(awaited).map(of_entry).collect()
}

fn sort(entries: &[Entry]) -> Result<Vec<u32>, String> {
    let mut dependents = vec![0_u32; entries.len()];
    entries.iter().flat_map(|entry| &entry.after).for_each(|earlier| dependents[*earlier as usize] += 1);
    let mut sorted: Vec<_> = (0..entries.len() as u32).filter(|number| dependents[*number as usize] == 0).collect();
    let mut next = 0;
    while let Some(&number) = sorted.get(next) {
        next += 1;
        for &earlier in &entries[number as usize].after {
            dependents[earlier as usize] -= 1;
            sorted.extend((dependents[earlier as usize] == 0).then_some(earlier));
        }
    }
    if sorted.len() == entries.len() { Ok(sorted) } else { Err(describe_cycle(entries, &dependents)) }
}

/// Each entry that was left unsorted has a dependent that was too, so following those must go round.
fn describe_cycle(entries: &[Entry], dependents: &[u32]) -> String {
    let mut dependent = HashMap::new();
    for (number, entry) in entries.iter().enumerate().filter(|(number, _)| dependents[*number] > 0) {
        dependent.extend(entry.after.iter().map(|earlier| (*earlier as usize, number)));
    }
    let first_left = dependents.iter().position(|count| *count > 0).expect("some entry is unsorted");
    let start = (0..entries.len()).fold(first_left, |number, _| dependent[&number]);
    let mut cycle = vec![start];
    cycle.extend(std::iter::successors(Some(dependent[&start]), |n| Some(dependent[n])).take_while(|n| *n != start));
    cycle.reverse();
    let earliest = (0..cycle.len()).min_by_key(|place| cycle[*place]).unwrap_or(0);
    cycle.rotate_left(earliest);
    let name = |number: &usize| format!("`{:.60}`", entries[*number].name);
    let mut names: Vec<_> = cycle.iter().take(CYCLE_NAMES_SHOWN).map(name).collect();
    names.extend((cycle.len() > CYCLE_NAMES_SHOWN).then(|| format!("{} more", cycle.len() - CYCLE_NAMES_SHOWN)));
    format!("line {}: there is a cycle: {} after {}", entries[cycle[0]].line, names.join(" after "), name(&cycle[0]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str) -> Result<Vec<(String, Vec<u32>, u64)>, String> {
        let line = |task: NewTask| match task.after.map(|after| *after) {
            Some(After::Line(line)) => (task.body.to_string(), line.after, line.ahead_ms),
            other => panic!("{other:?}"),
        };
        let usual = |module: Option<&str>| module.map(|_| 7.0);
        Ok(Graph::read(text.as_bytes(), Ok)?.into_tasks(usual).into_iter().map(line).collect())
    }

    #[test]
    fn each_task_knows_the_longest_path_that_starts_with_it() {
        let text = "\u{feff}{\"name\":\"c\",\"after\":[\"b\",1,1],\"seconds\":2}\r\n\r\n\
                    {\"name\":1,\"body\":\"x\",\"seconds\":0}\r\n\
                    {\"name\":\"b\",\"after\":[1],\"module\":\"m\"}\r\n{\"name\":\"d\"}";
        let expected = [("c", vec![1, 2], 2_000), ("x", vec![], 9_001), ("b", vec![1], 9_000), ("d", vec![], 3_000)];
        assert_eq!(lines(text).unwrap(), expected.map(|(body, after, ahead)| (body.to_owned(), after, ahead)));
    }

    #[test]
    fn a_bad_graph_is_refused_at_its_line() {
        let cases = [
            (r#"{"name":"a"}|{"name":"a"}"#, "line 2: the name `a` is taken by line 1"),
            (r#"|{"name":"a","after":["z"]}"#, "line 2: `after` names `z`, and no line has that name"),
            (r#"{"name":"a","after":["a"]}"#, "line 1: there is a cycle: `a` after `a`"),
            (
                r#"{"name":"r"}|{"name":"a","after":["c","r"]}|{"name":"b","after":["a"]}|{"name":"c","after":["b"]}"#,
                "line 2: there is a cycle: `a` after `c` after `b` after `a`",
            ),
            (r#"{"name":"a","seconds":-1}"#, "line 1: `seconds` must be from 0"),
            (r#"{"name":"a","afer":[]}"#, "line 1: unknown field `afer`"),
            (r#"{"body":"a"}"#, "line 1: missing field `name`"),
            (r#"[{"name":"a"}]"#, "line 1: each line must be one JSON object"),
        ];
        for (text, expected) in cases {
            let error = lines(&text.replace('|', "\n")).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
