//! Placeholders such as `{}`, `{/.}`, `{2}` and `{sample}`, in commands and paths. Callers supply the values.

use std::fmt;

/// What a placeholder stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    /// `{}`
    Body,
    /// `{1}` is the first column, and `{-1}` the last.
    Column(i32),
    /// `{name}`
    Name(String),
    /// `{#}`
    JobNumber,
    /// `{%}`
    SlotNumber,
}

/// Which part of a path is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Whole,
    /// `{.}`
    NoExtension,
    /// `{/}`
    Base,
    /// `{//}`
    Directory,
    /// `{/.}`
    BaseNoExtension,
}

impl Form {
    /// A longer suffix comes before the one that it ends with.
    const ALL: [Self; 5] = [Self::Whole, Self::Directory, Self::BaseNoExtension, Self::NoExtension, Self::Base];

    fn suffix(self) -> &'static str {
        match self {
            Self::Whole => "",
            Self::NoExtension => ".",
            Self::Base => "/",
            Self::Directory => "//",
            Self::BaseNoExtension => "/.",
        }
    }

    pub fn of(self, path: &[u8]) -> &[u8] {
        match self {
            Self::Whole => path,
            Self::NoExtension => match path.iter().rposition(|byte| b"./".contains(byte)) {
                Some(at) if path[at] == b'.' => &path[..at],
                _ => path,
            },
            Self::Base => path.rsplit(|&byte| byte == b'/').next().unwrap_or(path),
            Self::Directory => {
                let trimmed = without_last_slashes(path);
                let parent = &trimmed[..trimmed.len() - Self::Base.of(trimmed).len()];
                match without_last_slashes(parent) {
                    [] if path.starts_with(b"/") => b"/",
                    [] => b".",
                    parent => parent,
                }
            }
            Self::BaseNoExtension => Self::NoExtension.of(Self::Base.of(path)),
        }
    }
}

fn without_last_slashes(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |at| at + 1)]
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placeholder {
    pub subject: Subject,
    pub form: Form,
}

impl Placeholder {
    /// Reads what stands between the braces. A name may itself end in `.` or `/`, so `counts` decides between readings.
    fn read(inside: &str, counts: &impl Fn(&Subject) -> bool) -> Option<Self> {
        let readings = Form::ALL.into_iter().filter_map(|form| {
            let subject = match inside.strip_suffix(form.suffix())? {
                "" => Subject::Body,
                "#" if form == Form::Whole => Subject::JobNumber,
                "%" if form == Form::Whole => Subject::SlotNumber,
                word => match word.parse() {
                    Ok(column) if !word.starts_with('+') => Subject::Column(column),
                    _ => Subject::Name(word.into()),
                },
            };
            Some(Self { subject, form })
        });
        readings.filter(|reading| counts(&reading.subject)).min_by_key(|it| matches!(it.subject, Subject::Name(_)))
    }
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject: &dyn fmt::Display = match &self.subject {
            Subject::Body => &"",
            Subject::Column(column) => column,
            Subject::Name(name) => name,
            Subject::JobNumber => &"#",
            Subject::SlotNumber => &"%",
        };
        write!(f, "{{{subject}{}}}", self.form.suffix())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(Vec<u8>),
    Placeholder(Placeholder),
}

/// A word or a path, as text and placeholders. Values are never searched for placeholders of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WordTemplate {
    pub pieces: Vec<Piece>,
}

impl WordTemplate {
    /// Braces stay text unless `counts` accepts their subject, so that `a{3}` and `{print}` can stand in a command.
    /// After a `$` they are a shell's, as in `${1}`, except for `{}`.
    pub fn parse(text: impl AsRef<[u8]>, counts: impl Fn(&Subject) -> bool) -> Self {
        Self::scan(text.as_ref(), b"{}", true, counts)
    }

    /// As GNU parallel reads a word: `body_mark` stands in place of `{}`, and a `$` protects nothing.
    pub fn parse_with_mark(text: &[u8], body_mark: &[u8], counts: impl Fn(&Subject) -> bool) -> Self {
        Self::scan(text, body_mark, false, counts)
    }

    fn scan(text: &[u8], body_mark: &[u8], dollar_protects: bool, counts: impl Fn(&Subject) -> bool) -> Self {
        let placeholder_at = |at: usize| {
            if !body_mark.is_empty() && text[at..].starts_with(body_mark) && counts(&Subject::Body) {
                return Some((Placeholder { subject: Subject::Body, form: Form::Whole }, body_mark.len()));
            }
            let rest = text[at..].strip_prefix(b"{").filter(|_| !(dollar_protects && text[..at].ends_with(b"$")))?;
            let end = rest.iter().position(|byte| b"{}".contains(byte)).filter(|&end| end > 0 && rest[end] == b'}')?;
            Some((Placeholder::read(std::str::from_utf8(&rest[..end]).ok()?, &counts)?, end + 2))
        };
        let (mut pieces, mut at) = (Vec::new(), 0);
        while at < text.len() {
            let (found, length) = placeholder_at(at).map_or((None, 1), |(found, length)| (Some(found), length));
            match (found, pieces.last_mut()) {
                (Some(placeholder), _) => pieces.push(Piece::Placeholder(placeholder)),
                (None, Some(Piece::Text(last))) => last.push(text[at]),
                (None, _) => pieces.push(Piece::Text(vec![text[at]])),
            }
            at += length;
        }
        Self { pieces }
    }

    /// Turns `{.}` and the other parts of the body back into text, for a command that replaces them itself.
    pub fn keep_forms_of_the_body(&mut self) {
        for piece in &mut self.pieces {
            if let Piece::Placeholder(part @ Placeholder { subject: Subject::Body, .. }) = piece
                && part.form != Form::Whole
            {
                *piece = Piece::Text(part.to_string().into());
            }
        }
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Placeholder(placeholder) => Some(placeholder),
            Piece::Text(_) => None,
        })
    }

    /// Lets `fill` append each placeholder's text, for callers that quote or join values.
    pub fn render(&self, mut fill: impl FnMut(&Placeholder, &mut Vec<u8>)) -> Vec<u8> {
        let mut word = Vec::new();
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => word.extend(text),
                Piece::Placeholder(placeholder) => fill(placeholder, &mut word),
            }
        }
        word
    }

    /// The error is the first placeholder that has no value.
    pub fn expand<V: AsRef<[u8]>>(&self, value_of: impl Fn(&Subject) -> Option<V>) -> Result<Vec<u8>, &Placeholder> {
        Ok(self.expand_lists(|subject| Some(vec![value_of(subject)?]))?.remove(0))
    }

    /// Where subjects stand for lists, there is a word for each combination: `-i{inputs}` gives `-ia` and `-ib`.
    /// An empty list gives no word.
    pub fn expand_lists<V: AsRef<[u8]>>(
        &self,
        values_of: impl Fn(&Subject) -> Option<Vec<V>>,
    ) -> Result<Vec<Vec<u8>>, &Placeholder> {
        let mut lists: Vec<(&Subject, Vec<V>)> = Vec::new();
        for placeholder in self.placeholders() {
            if lists.iter().all(|(subject, _)| **subject != placeholder.subject) {
                lists.push((&placeholder.subject, values_of(&placeholder.subject).ok_or(placeholder)?));
            }
        }
        let word = |combination: usize| {
            self.render(|placeholder, word| {
                let mut rest = combination;
                for (subject, values) in lists.iter().rev() {
                    if **subject == placeholder.subject {
                        word.extend(placeholder.form.of(values[rest % values.len()].as_ref()));
                    }
                    rest /= values.len();
                }
            })
        };
        Ok((0..lists.iter().map(|(_, values)| values.len()).product()).map(word).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(subject: &Subject) -> Option<Vec<&'static str>> {
        Some(match subject {
            Subject::Body => vec!["in/{1}.tar.gz"],
            Subject::Column(-1) => vec!["d/last.txt"],
            Subject::JobNumber => vec!["7"],
            Subject::Name(name) if name == "Lane no." => vec!["3.1"],
            Subject::Name(name) if name == "inputs" => vec!["a.fq", "b.fq"],
            Subject::Name(name) if name == "none" => vec![],
            _ => return None,
        })
    }

    fn words(text: &str) -> Vec<String> {
        let template = WordTemplate::parse(text, |subject| values(subject).is_some());
        template.expand_lists(values).unwrap().into_iter().map(|word| String::from_utf8(word).unwrap()).collect()
    }

    #[test]
    fn forms_take_paths_apart() {
        for (path, parts) in [
            ("a/b.c/d.e.f", ["a/b.c/d.e", "d.e.f", "a/b.c", "d.e"]),
            ("a.b/c", ["a.b/c", "c", "a.b", "c"]),
            (".rc", ["", ".rc", ".", ""]),
            ("/a//b//", ["/a//b//", "", "/a", ""]),
            ("/a", ["/a", "a", "/", "a"]),
            ("//", ["//", "", "/", ""]),
            ("", ["", "", ".", ""]),
        ] {
            let forms = [Form::NoExtension, Form::Base, Form::Directory, Form::BaseNoExtension];
            assert_eq!(forms.map(|form| form.of(path.as_bytes())), parts.map(str::as_bytes), "{path}");
        }
    }

    #[test]
    fn known_subjects_are_replaced_once_and_other_braces_stay() {
        assert_eq!(words("{} {/.} {-1//} {#} {Lane no.} {Lane no..}"), ["in/{1}.tar.gz {1}.tar d 7 3.1 3"]);
        assert_eq!(words("a{3} {print} ${#} {{#}} {"), ["a{3} {print} ${#} {7} {"]);
    }

    #[test]
    fn a_list_gives_a_word_for_each_value() {
        assert_eq!(words("{inputs.}={inputs}"), ["a=a.fq", "b=b.fq"]);
        assert_eq!(words("-i{none}"), [""; 0]);
    }

    #[test]
    fn a_missing_value_is_named_and_another_mark_frees_the_braces() {
        let template = WordTemplate::parse("out/{sample/.}", |it| matches!(it, Subject::Name(n) if n == "sample"));
        assert_eq!(template.expand(|_| None::<&str>).unwrap_err().to_string(), "{sample/.}");
        let template = WordTemplate::parse_with_mark(b"@@ {} ${.}", b"@@", |it| *it == Subject::Body);
        assert_eq!(template.expand(|_| Some("a.b")).unwrap(), b"a.b {} $a");
    }
}
