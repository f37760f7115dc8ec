//! Filling a command with one job's values, for `parallel` and `run -- CMD`.

use crate::{Form, Piece, Placeholder, Subject, WordTemplate};
use serde::{Deserialize, Serialize};

/// The header that holds `{#}`.
pub const JOB_NUMBER: &str = "job_number";
/// The variables that hold `{#}` and `{%}`, for a task that has that header.
pub const JOB_VARIABLES: [&str; 2] = ["PARALLEL_SEQ", "PARALLEL_JOBSLOT"];

/// The values of one line of input, or one from each of several sources.
pub type Columns = Vec<Vec<u8>>;

/// What the placeholders of one job stand for.
#[derive(Clone, Copy)]
pub struct JobValues<'a> {
    pub columns: &'a [Vec<u8>],
    /// Those of the first columns.
    pub names: &'a [String],
    pub number: Option<&'a str>,
    pub slot: &'a str,
}

impl<'a> JobValues<'a> {
    /// None for `{}`, which stands for all columns, and for a column that the job lacks.
    fn get(&self, subject: &Subject) -> Option<&'a [u8]> {
        let index = match subject {
            Subject::Body => return None,
            Subject::JobNumber => return self.number.map(str::as_bytes),
            Subject::SlotNumber => return Some(self.slot.as_bytes()),
            Subject::Column(column @ 1..) => *column as usize - 1,
            Subject::Column(from_end) => self.columns.len().checked_sub(from_end.unsigned_abs() as usize)?,
            Subject::Name(name) => self.names.iter().position(|known| known == name)?,
        };
        self.columns.get(index).map(Vec::as_slice)
    }
}

/// A template in parts, of which each one that holds `{}` is repeated for every column.
#[derive(Clone, Debug)]
pub struct JobTemplate(Vec<WordTemplate>);

impl JobTemplate {
    /// `x{}y` gives `xa by`.
    pub fn new(template: WordTemplate) -> Self {
        Self(template.pieces.into_iter().map(|piece| WordTemplate { pieces: vec![piece] }).collect())
    }

    /// `x{}y` gives `xay xby`.
    pub fn with_context(template: WordTemplate) -> Self {
        let is_space = |piece: &Piece| matches!(piece, Piece::Text(text) if text[0].is_ascii_whitespace());
        let cut = |piece| match piece {
            Piece::Text(text) => {
                let runs = text.chunk_by(|a, b| a.is_ascii_whitespace() == b.is_ascii_whitespace());
                runs.map(|run| Piece::Text(run.into())).collect()
            }
            placeholder => vec![placeholder],
        };
        let pieces: Vec<_> = template.pieces.into_iter().flat_map(cut).collect();
        let parts = pieces.chunk_by(|a, b| is_space(a) == is_space(b));
        Self(parts.map(|pieces| WordTemplate { pieces: pieces.into() }).collect())
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.0.iter().flat_map(WordTemplate::placeholders)
    }

    /// A new word begins between the columns of a `{}`. `show` appends each value that comes from the input.
    pub fn fill(&self, values: JobValues, mut show: impl FnMut(&[u8], &mut Vec<u8>)) -> Vec<Vec<u8>> {
        let mut words = vec![Vec::new()];
        for part in &self.0 {
            let has_body = part.placeholders().any(|placeholder| placeholder.subject == Subject::Body);
            for index in 0..if has_body { values.columns.len().max(1) } else { 1 } {
                let text = part.render(|Placeholder { subject, form }, text| match subject {
                    Subject::JobNumber | Subject::SlotNumber => text.extend(values.get(subject).unwrap_or_default()),
                    Subject::Body => values.columns.get(index).into_iter().for_each(|it| show(form.of(it), text)),
                    column => values.get(column).into_iter().for_each(|it| show(form.of(it), text)),
                });
                match words.last_mut() {
                    Some(last) if index == 0 => last.extend(text),
                    _ => words.push(text),
                }
            }
        }
        words
    }

    /// The words with their values as they are.
    pub fn words(&self, values: JobValues) -> Vec<Vec<u8>> {
        self.fill(values, |value, text| text.extend(value))
    }
}

/// The word as a POSIX shell reads it back, in the quotes that GNU parallel would choose.
pub fn shell_quoted(word: &[u8]) -> Vec<u8> {
    if word.is_empty() {
        return b"''".into();
    }
    if word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+/".contains(byte)) {
        return word.into();
    }
    let pieces: Vec<_> = word.split(|&byte| byte == b'\'').map(|piece| [b"'", piece, b"'"].concat()).collect();
    let quoted = pieces.join(&b"\"'\""[..]);
    let quoted = quoted.strip_prefix(b"''").unwrap_or(&quoted);
    quoted.strip_suffix(b"''").unwrap_or(quoted).into()
}

/// The words as one line for a shell.
pub fn shell_line(words: &[Vec<u8>]) -> Vec<u8> {
    words.iter().map(|word| shell_quoted(word)).collect::<Vec<_>>().join(&b' ')
}

/// How the command of `run -- CMD` reads a task's body.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LineSyntax {
    /// The body is a [`shell_line`] of its columns, which keeps any bytes apart and is easy to read in a list.
    pub has_columns: bool,
    /// From a header row.
    pub names: Vec<String>,
    /// The command has a program that fills the other placeholders itself, so only `{}` counts.
    pub only_body: bool,
}

impl LineSyntax {
    pub fn parse(&self, word: &str) -> WordTemplate {
        if self.only_body {
            let body = || Piece::Placeholder(Placeholder { subject: Subject::Body, form: Form::Whole });
            let pieces = word.split("{}").flat_map(|text| [body(), Piece::Text(text.into())]);
            return WordTemplate { pieces: pieces.skip(1).collect() };
        }
        WordTemplate::parse(word, |subject| match subject {
            Subject::Body | Subject::JobNumber | Subject::SlotNumber => true,
            Subject::Column(column) => self.has_columns && *column != 0,
            Subject::Name(name) => self.names.contains(name),
        })
    }

    /// The word with `{}` for each placeholder that takes text from the input, for the checks that know only that one.
    pub fn marked(&self, word: &str) -> String {
        let marked = self.parse(word).render(|placeholder, text| match placeholder.subject {
            Subject::JobNumber | Subject::SlotNumber => text.push(b'1'),
            _ => text.extend(b"{}"),
        });
        String::from_utf8_lossy(&marked).into()
    }

    pub fn body(&self, row: Columns) -> Vec<u8> {
        if self.has_columns { shell_line(&row) } else { row.concat() }
    }

    pub fn row(&self, body: &[u8]) -> Result<Columns, String> {
        match self.has_columns {
            true => {
                shlex::bytes::split(body).ok_or_else(|| "the body's columns have a quote that is not closed".into())
            }
            false => Ok(vec![body.into()]),
        }
    }
}

/// A command that no shell reads.
pub struct LineCommand {
    syntax: LineSyntax,
    words: Vec<JobTemplate>,
}

impl LineCommand {
    pub fn new(argv: &[String], syntax: LineSyntax) -> Self {
        Self { words: argv.iter().map(|word| JobTemplate::new(syntax.parse(word))).collect(), syntax }
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.words.iter().flat_map(JobTemplate::placeholders)
    }

    /// `check` may refuse each value that goes into the command. A column that is missing is refused too, since
    /// `out/{2}` without it would name the whole directory.
    pub fn argv(
        &self,
        body: &[u8],
        number: Option<&str>,
        slot: &str,
        check: impl Fn(&[u8]) -> Result<(), String>,
    ) -> Result<Vec<Vec<u8>>, String> {
        let values = JobValues { columns: &self.syntax.row(body)?, names: &self.syntax.names, number, slot };
        let is_missing = |subject: &Subject| match subject {
            Subject::Body => values.columns.is_empty(),
            subject => values.get(subject).is_none(),
        };
        if let Some(missing) = self.placeholders().find(|placeholder| is_missing(&placeholder.subject)) {
            return Err(match missing.subject {
                Subject::JobNumber => format!("{missing} needs the header `{JOB_NUMBER}`, which the task lacks"),
                _ => format!("the line has no column for {missing}"),
            });
        }
        let mut checked = Ok(());
        let mut show = |value: &[u8], text: &mut Vec<u8>| {
            checked = std::mem::replace(&mut checked, Ok(())).and_then(|()| check(value));
            text.extend(value);
        };
        let argv = self.words.iter().flat_map(|word| word.fill(values, &mut show)).collect();
        checked.map(|()| argv)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn argv(command: &str, syntax: LineSyntax, body: &str) -> Result<String, String> {
        let words: Vec<_> = command.split(' ').map(String::from).collect();
        let argv = LineCommand::new(&words, syntax).argv(body.as_bytes(), Some("7"), "2", |_| Ok(()))?;
        Ok(String::from_utf8(argv.join(&b'|')).unwrap())
    }

    #[test]
    fn columns_and_names_count_only_where_the_input_has_them() {
        let columns = |names: &[&str]| LineSyntax {
            has_columns: true,
            names: names.iter().map(|it| it.to_string()).collect(),
            only_body: false,
        };
        assert_eq!(argv("{.} a{1} {b} {#}{%}", LineSyntax::default(), "x y.z").unwrap(), "x y|a{1}|{b}|72");
        assert_eq!(argv("{} {-1.} {b}", columns(&[]), "x 'y y.z'").unwrap(), "x|y y.z|y y|{b}");
        assert_eq!(argv("{b/}", columns(&["a", "b"]), "x d/y").unwrap(), "y");
        assert_eq!(argv("out/{2}", columns(&[]), "x").unwrap_err(), "the line has no column for {2}");
    }

    #[test]
    fn context_is_the_word_around_the_braces() {
        let template = LineSyntax::default().parse("cp -i{} {#} .");
        let values = JobValues { columns: &[b"a".into(), b"b".into()], names: &[], number: Some("1"), slot: "1" };
        assert_eq!(JobTemplate::new(template.clone()).words(values).join(&b' '), b"cp -ia b 1 .");
        assert_eq!(JobTemplate::with_context(template).words(values).join(&b' '), b"cp -ia -ib 1 .");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_row_comes_back_from_its_body(row in prop::collection::vec(prop::collection::vec(1_u8.., 0..6), 1..4)) {
            let syntax = LineSyntax { has_columns: true, ..LineSyntax::default() };
            prop_assert_eq!(syntax.row(&syntax.body(row.clone())).unwrap(), row);
        }
    }
}
