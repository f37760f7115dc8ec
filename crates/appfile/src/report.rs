//! Errors and warnings, each with its place.

use crate::git::hide_credentials;
use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use std::rc::Rc;

const MOST_SHOWN: usize = 1_000;
const MOST_MESSAGE_CHARS: usize = 2_000;

/// A stretch of one line, in characters. Lines count from 1 and columns from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub line: usize,
    pub column: usize,
    pub width: usize,
}

impl Span {
    pub fn line(line: usize) -> Self {
        Self { line, ..Self::default() }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct SourceFile {
    name: String,
    /// Empty for a file that is never quoted, since it may hold secrets.
    lines: Vec<String>,
}

impl SourceFile {
    pub fn quoted(name: &str, text: &str) -> Rc<Self> {
        Rc::new(Self { name: name.into(), lines: text.lines().map(String::from).collect() })
    }

    pub fn unquoted(name: &str) -> Rc<Self> {
        Self::quoted(name, "")
    }

    pub fn at(self: &Rc<Self>, span: Span) -> Option<SourceSpan> {
        Some(SourceSpan { file: self.clone(), span })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct SourceSpan {
    file: Rc<SourceFile>,
    span: Span,
}

impl std::fmt::Display for SourceSpan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file.name, self.span.line)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    Error,
    Warning,
    /// What a correct file means, where that may surprise. Only a report that asks for notes keeps it.
    Note,
}

#[derive(Debug)]
struct Diagnostic {
    severity: Severity,
    place: Option<SourceSpan>,
    message: String,
}

/// Everything that was found wrong or doubtful.
#[derive(Debug, Default)]
pub struct Report {
    diagnostics: Vec<Diagnostic>,
    errors: usize,
    warnings: usize,
    /// None if notes are dropped.
    notes: Option<usize>,
}

impl Report {
    pub fn with_notes() -> Self {
        Self { notes: Some(0), ..Self::default() }
    }

    pub fn errors(&self) -> usize {
        self.errors
    }

    pub fn warnings(&self) -> usize {
        self.warnings
    }

    /// The messages in the order of their lines, each followed by a blank line. It is empty if there are none.
    pub fn render(&self, colour: bool) -> String {
        let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
        let mut sorted: Vec<_> = self.diagnostics.iter().collect();
        sorted.sort_by_key(|diagnostic| diagnostic.place.as_ref().map(|place| (&place.file.name, place.span)));
        let mut text: String = sorted.iter().map(|found| renderer.render(&[found.group()]) + "\n\n").collect();
        match self.errors + self.warnings + self.notes.unwrap_or(0) - sorted.len() {
            0 => {}
            more => text += &format!("and {more} more\n\n"),
        }
        text
    }

    pub(crate) fn error(&mut self, place: Option<SourceSpan>, message: impl AsRef<str>) {
        self.add(Severity::Error, place, message.as_ref());
    }

    pub(crate) fn add(&mut self, severity: Severity, place: Option<SourceSpan>, message: &str) {
        let count = match (severity, &mut self.notes) {
            (Severity::Error, _) => &mut self.errors,
            (Severity::Warning, _) => &mut self.warnings,
            (Severity::Note, Some(notes)) => notes,
            (Severity::Note, None) => return,
        };
        *count += 1;
        if *count <= MOST_SHOWN {
            self.diagnostics.push(Diagnostic { severity, place, message: shorten(hide_credentials(message)) });
        }
    }

    /// The value, unless an error has been reported.
    pub(crate) fn accept<T>(&self, value: T) -> Option<T> {
        (self.errors == 0).then_some(value)
    }
}

/// Cuts the middle, where a message quotes a long value, and keeps the cause at its end.
fn shorten(message: String) -> String {
    let chars: Vec<char> = message.chars().collect();
    if chars.len() <= MOST_MESSAGE_CHARS {
        return message;
    }
    chars[..200].iter().chain(&['…']).chain(&chars[chars.len() - 200..]).collect()
}

impl Diagnostic {
    fn group(&self) -> Group<'_> {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
            Severity::Note => Level::NOTE,
        };
        let group = Group::with_title(level.primary_title(&self.message));
        let Some(SourceSpan { file, span }) = &self.place else { return group };
        let line = file.lines.get(span.line.wrapping_sub(1)).filter(|line| line.len() <= MOST_MESSAGE_CHARS);
        let Some(line) = line.map(|line| hide_credentials(line)) else {
            return group.element(Origin::path(&file.name).line(span.line));
        };
        let byte_at = |column| line.char_indices().nth(column).map_or(line.len(), |(at, _)| at);
        let marked = byte_at(span.column)..byte_at(span.column.saturating_add(span.width));
        let snippet = Snippet::source(line).path(&file.name).line_start(span.line);
        group.element(snippet.annotation(AnnotationKind::Primary.span(marked)))
    }
}

/// "; did you mean …?" with the closest of `known`, or nothing if none is close.
pub(crate) fn did_you_mean<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LONGEST_COMPARED: usize = 100;
    if word.len() > LONGEST_COMPARED {
        return String::new();
    }
    let word = word.to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let shares_start = word.len().min(name.len()) >= 3 && (name.starts_with(&word) || word.starts_with(&name));
        strsim::normalized_damerau_levenshtein(&word, &name) + if shares_start { 0.3 } else { 0.0 }
    };
    let scored = known.into_iter().filter(|name| name.len() <= LONGEST_COMPARED).map(|name| (likeness(name), name));
    let closest = scored.filter(|(score, _)| *score >= 0.5).min_by(|a, b| b.0.total_cmp(&a.0));
    closest.map(|(_, name)| format!("; did you mean `{name}`?")).unwrap_or_default()
}
