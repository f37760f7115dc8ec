//! YAML as a tree whose scalars keep their source text and their place.

use crate::report::Span;
use regex::Regex;
use scalebox_model::limits;
use serde_saphyr::granit_parser::{self, Event, Parser, ScalarStyle, StrInput};
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

const MOST_NESTING: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub at: Span,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Null,
    /// Something was written here, and its error has been reported.
    Invalid,
    Text {
        text: String,
        is_quoted: bool,
    },
    List(Vec<Node>),
    /// In the order of the file, repeated keys included.
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub at: Span,
    pub node: Node,
}

pub(crate) type SyntaxError = (Span, String);

impl Node {
    pub fn is_unset(&self) -> bool {
        matches!(self.value, Value::Null) || self.as_text() == Some("")
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text { text, .. } = &self.value { Some(text) } else { None }
    }

    /// A scalar's text, or a list or map as compact JSON.
    pub fn to_text(&self) -> String {
        self.as_text().map_or_else(|| self.to_json(), String::from)
    }

    fn to_json(&self) -> String {
        let quote = |text: &str| serde_json::Value::from(text).to_string();
        let is_literal = |text: &str| matches!(text, "true" | "false") || text.parse::<serde_json::Number>().is_ok();
        match &self.value {
            Value::Null | Value::Invalid => "null".into(),
            Value::Text { text, is_quoted: false } if is_literal(text) => text.clone(),
            Value::Text { text, .. } => quote(text),
            Value::List(items) => format!("[{}]", items.iter().map(Self::to_json).collect::<Vec<_>>().join(",")),
            Value::Map(entries) => {
                let pairs = entries.iter().map(|entry| format!("{}:{}", quote(&entry.key), entry.node.to_json()));
                format!("{{{}}}", pairs.collect::<Vec<_>>().join(","))
            }
        }
    }

    /// Puts the whole tree at one place: that of the string in which it was written.
    pub fn move_to(&mut self, at: Span) {
        self.at = at;
        match &mut self.value {
            Value::List(items) => items.iter_mut().for_each(|item| item.move_to(at)),
            Value::Map(entries) => entries.iter_mut().for_each(|entry| {
                entry.at = at;
                entry.node.move_to(at);
            }),
            _ => {}
        }
    }

    /// Roughly the bytes that it would take to write out, and its depth.
    fn measure(&self) -> (usize, usize) {
        let add = |(bytes, depth): (usize, usize), child: (usize, usize)| (bytes + child.0, depth.max(child.1 + 1));
        match &self.value {
            Value::Null | Value::Invalid => (2, 0),
            Value::Text { text, .. } => (text.len() + 2, 0),
            Value::List(items) => items.iter().map(Self::measure).fold((2, 1), add),
            Value::Map(entries) => {
                entries.iter().fold((2, 1), |sum, entry| add((sum.0 + entry.key.len(), sum.1), entry.node.measure()))
            }
        }
    }
}

/// Stand-ins for the braces of `${NAME}`, which YAML would take for a map in `[A=${NAME}]`. Unicode sets these two
/// aside for such internal use.
const MASKED_OPEN: char = '\u{FDD0}';
const MASKED_CLOSE: char = '\u{FDD1}';

pub(crate) fn parse(text: &str) -> Result<Node, SyntaxError> {
    static REFERENCE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\{([A-Za-z0-9_]+(?::-[^{}\n]*)?)\}").expect("a valid regex"));
    let masked = REFERENCE.replace_all(text, format!("$${MASKED_OPEN}${{1}}{MASKED_CLOSE}"));
    let options = granit_parser::options! { emit_comments: false };
    let events = Parser::new_from_str_with_options(&masked, options);
    Builder { events, anchors: HashMap::new(), aliased_bytes: 0 }.document()
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    aliased_bytes: usize,
}

impl<'a> Builder<'a> {
    fn next_event(&mut self) -> Result<Option<(Event<'a>, Span)>, SyntaxError> {
        match self.events.next().transpose() {
            Ok(event) => Ok(event.map(|(event, granit_parser::Span { start, end, .. })| {
                let width = if end.line() == start.line() { end.col().saturating_sub(start.col()) } else { usize::MAX };
                (event, Span { line: start.line(), column: start.col(), width })
            })),
            Err(error) => {
                let at = Span { line: error.marker().line(), column: error.marker().col(), width: 1 };
                Err((at, format!("this is not valid YAML: {}", error.info())))
            }
        }
    }

    fn document(mut self) -> Result<Node, SyntaxError> {
        let mut root = Node { at: Span::line(1), value: Value::Null };
        while let Some((event, at)) = self.next_event()? {
            if event.is_node() {
                match self.node(event, at, 0)? {
                    node if root.is_unset() => root = node,
                    node if node.is_unset() => {}
                    _ => return Err((at, "a second YAML document starts here; a file holds one".into())),
                }
            }
        }
        Ok(root)
    }

    /// The next item of the open list or map, or None at its end.
    fn child(&mut self, depth: usize) -> Result<Option<Node>, SyntaxError> {
        let event = self.next_event()?.filter(|(event, _)| event.is_node());
        event.map(|(event, at)| self.node(event, at, depth + 1)).transpose()
    }

    fn node(&mut self, event: Event, at: Span, depth: usize) -> Result<Node, SyntaxError> {
        check_depth(depth, at)?;
        let value = match &event {
            Event::Alias { anchor_id, .. } => return self.alias(*anchor_id, at, depth),
            Event::Scalar { value, style, tag, .. } => {
                scalar(value, !matches!(style, ScalarStyle::Plain { .. }) || tag.is_some())
            }
            Event::SequenceStart { .. } => {
                Value::List(std::iter::from_fn(|| self.child(depth).transpose()).collect::<Result<_, _>>()?)
            }
            _ => Value::Map(self.entries(depth)?),
        };
        let node = Node { at, value };
        if let Some(anchor) = event.anchor_id() {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, at: Span, depth: usize) -> Result<Node, SyntaxError> {
        let node = self.anchors.get(&anchor).ok_or((at, "an alias cannot stand inside its own anchor".into()))?;
        let (bytes, own_depth) = node.measure();
        check_depth(depth + own_depth, at)?;
        self.aliased_bytes += bytes;
        if self.aliased_bytes > limits::APP_FILE_BYTES {
            return Err((at, format!("aliases grow the file past the limit of {} bytes", limits::APP_FILE_BYTES)));
        }
        Ok(node.clone())
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, SyntaxError> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        while let Some(Node { at, value: key }) = self.child(depth)? {
            let node = self.child(depth)?.unwrap_or(Node { at, value: Value::Null });
            match (key, node.value) {
                (Value::Text { text, is_quoted: false }, Value::List(maps)) if text == "<<" => merged.extend(maps),
                (Value::Text { text, is_quoted: false }, value) if text == "<<" => merged.push(Node { at, value }),
                (Value::Text { text, .. }, value) => {
                    entries.push(Entry { key: text, at, node: Node { at: node.at, value } });
                }
                _ => return Err((at, "a key must be text; quote a value that starts with `{` or `[`".into())),
            }
        }
        let mut keys: HashSet<_> = entries.iter().map(|entry| entry.key.clone()).collect();
        for node in merged {
            let Value::Map(defaults) = node.value else { return Err((node.at, "`<<` takes maps".into())) };
            entries.extend(defaults.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        }
        Ok(entries)
    }
}

fn check_depth(depth: usize, at: Span) -> Result<(), SyntaxError> {
    if depth > MOST_NESTING { Err((at, format!("this is nested past the limit of {MOST_NESTING}"))) } else { Ok(()) }
}

fn scalar(text: &str, is_quoted: bool) -> Value {
    if !is_quoted && matches!(text, "" | "~" | "null" | "Null" | "NULL") {
        return Value::Null;
    }
    Value::Text { text: text.replace(MASKED_OPEN, "{").replace(MASKED_CLOSE, "}"), is_quoted }
}
