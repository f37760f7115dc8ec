//! Splits a shell line into commands and words, well enough to tell which program gets which text. It runs nothing,
//! and refuses nothing: a line that the shell cannot parse gives what words it has.

use std::iter::Peekable;
use std::str::Chars;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Word {
    /// Without its quote marks. A backslash before a brace stays, and a `${…}` or `$(…)` is shortened.
    pub text: String,
    pub is_quoted: bool,
    /// It names the file after a `<` or `>`.
    pub is_redirection: bool,
    /// That was a `>`.
    pub is_written: bool,
    /// The shell puts `$1` into it.
    pub has_first_argument: bool,
}

impl Word {
    /// A word of an argv list, which no shell has read.
    pub fn literal(text: &str) -> Self {
        Self { text: text.into(), is_quoted: true, ..Self::default() }
    }

    /// The name of the program, if the word is one.
    pub fn program(&self) -> &str {
        self.text.rsplit('/').next().unwrap_or_default()
    }
}

/// The command that is being read, in the line itself or in a `$(…)`.
#[derive(Default)]
struct Level {
    words: Vec<Word>,
    word: Word,
    in_double_quotes: bool,
    open_brackets: usize,
}

impl Level {
    fn end_word(&mut self) {
        if !self.word.text.is_empty() || self.word.is_quoted {
            self.words.push(std::mem::take(&mut self.word));
        }
    }

    fn end_command(&mut self) -> Vec<Word> {
        self.end_word();
        self.word = Word::default();
        std::mem::take(&mut self.words)
    }
}

/// The simple commands of a line, without comments and here-documents.
pub(crate) fn commands(line: &str) -> Vec<Vec<Word>> {
    let (mut commands, mut level, mut outer) = (Vec::new(), Level::default(), Vec::new());
    let (mut chars, mut document_ends) = (line.chars().peekable(), Vec::new());
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next() {
                Some('\n') | None => {}
                Some(escaped @ ('"' | '\'' | '$' | ';')) => level.word.text.push(escaped),
                Some(escaped) => level.word.text.extend([c, escaped]),
            },
            '"' => (level.in_double_quotes, level.word.is_quoted) = (!level.in_double_quotes, true),
            '$' if chars.next_if_eq(&'(').is_some() => {
                level.word.text.push('$');
                outer.push(std::mem::take(&mut level));
            }
            '$' => read_parameter(&mut chars, &mut level.word),
            _ if level.in_double_quotes => level.word.text.push(c),
            '\'' => {
                level.word.text.extend(chars.by_ref().take_while(|c| *c != '\''));
                level.word.is_quoted = true;
            }
            '#' if level.word.text.is_empty() && !level.word.is_quoted => {
                while chars.next_if(|c| *c != '\n').is_some() {}
            }
            ' ' | '\t' => level.end_word(),
            '<' if chars.next_if_eq(&'<').is_some() => {
                level.end_word();
                if chars.next_if_eq(&'<').is_none() {
                    document_ends.push(read_document_end(&mut chars));
                }
            }
            '<' | '>' => {
                level.end_word();
                chars.next_if(|c| matches!(c, '&' | '|'));
                (level.word.is_redirection, level.word.is_written) = (true, c == '>');
            }
            ')' if level.open_brackets == 0 && !outer.is_empty() => {
                commands.push(level.end_command());
                level = outer.pop().unwrap_or_default();
            }
            ';' | '&' | '|' | '(' | ')' | '`' | '\n' => {
                commands.push(level.end_command());
                match c {
                    '(' => level.open_brackets += 1,
                    ')' => level.open_brackets = level.open_brackets.saturating_sub(1),
                    '\n' => document_ends.drain(..).for_each(|end| skip_document(&mut chars, &end)),
                    _ => {}
                }
            }
            _ => level.word.text.push(c),
        }
    }
    commands.extend(outer.iter_mut().chain([&mut level]).map(Level::end_command));
    commands.retain(|words| !words.is_empty());
    commands
}

/// Reads what follows a `$`. Of `${…}` only the dollar is kept, since its braces are the shell's.
fn read_parameter(chars: &mut Peekable<Chars>, word: &mut Word) {
    word.text.push('$');
    let mut depth = usize::from(chars.next_if_eq(&'{').is_some());
    word.has_first_argument |= matches!(chars.peek(), Some('1' | '@' | '*'));
    while depth > 0 {
        match chars.next() {
            Some('{') => depth += 1,
            Some('}') | None => depth -= 1,
            Some(_) => {}
        }
    }
}

/// The `EOF` of `<<-'EOF'`.
fn read_document_end(chars: &mut Peekable<Chars>) -> String {
    while chars.next_if(|c| matches!(c, '-' | ' ')).is_some() {}
    let written = std::iter::from_fn(|| chars.next_if(|c| !c.is_whitespace() && !";|&<>)".contains(*c)));
    written.filter(|c| !"'\"\\".contains(*c)).collect()
}

fn skip_document(chars: &mut Peekable<Chars>, end: &str) {
    while chars.peek().is_some() && chars.by_ref().take_while(|c| *c != '\n').collect::<String>().trim() != end {}
}
