//! Where the commands of a shell line start and end. It reads only as much of the language as that takes.

use std::ops::Range;

/// These may stand before a command, and are no part of it.
pub const LEADING_WORDS: [&str; 9] = ["if", "then", "elif", "else", "while", "until", "do", "{", "!"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Pipe,
    /// `&&` or `||`.
    Condition,
    Background,
    Semicolon,
    Line,
}

/// The text between two operators. Brackets and all that they hold are part of one command.
pub struct Command {
    pub span: Range<usize>,
    pub end: End,
}

impl Command {
    pub fn text<'a>(&self, line: &'a str) -> &'a str {
        let mut text = line[self.span.clone()].trim_end();
        while let Some((_, rest)) = text.split_once(' ').filter(|(word, _)| LEADING_WORDS.contains(word)) {
            text = rest.trim_start();
        }
        text
    }
}

pub fn has_word(line: &str, wanted: &str) -> bool {
    line.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == wanted)
}

/// None for a text whose structure is not certain, such as one with a here-document or a `case`.
pub fn commands(line: &str) -> Option<Vec<Command>> {
    let bytes = line.as_bytes();
    // The characters that will close what is open, innermost last.
    let mut open = Vec::new();
    let (mut found, mut start, mut at) = (Vec::new(), None, 0);
    while let Some(&byte) = bytes.get(at) {
        let (rest, before, inside) = (&bytes[at..], bytes[..at].last(), open.last().copied());
        let is_code = matches!(inside, None | Some(b')'));
        let starts_word = before.is_none_or(|byte| b" \t\n;&|(".contains(byte));
        let (mut length, mut end) = (1, None);
        match rest {
            _ if inside == Some(byte) => _ = open.pop(),
            _ if inside == Some(b'\'') => {}
            [b'\\', ..] => length = 2,
            _ if inside == Some(b'`') => {}
            [b'$', bracket @ (b'(' | b'{'), ..] => {
                open.push(if *bracket == b'(' { b')' } else { b'}' });
                length = 2;
            }
            [b'`' | b'"', ..] => open.push(byte),
            _ if inside == Some(b'"') => {}
            // Whether `'` quotes within `${…}` depends on the shell, and `$'…'` has escapes of its own.
            [b'\'', ..] if !is_code || before == Some(&b'$') => return None,
            [b'\'', ..] => open.push(byte),
            _ if !is_code => {}
            [b'#', ..] if starts_word => {
                length = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
                end = Some(End::Line);
            }
            [b'<', b'<', b'<', ..] => length = 3,
            [b'<', b'<', ..] | [b')', ..] => return None,
            [b'c', b'a', b's', b'e', b' ' | b'\t', ..] if starts_word => return None,
            [b'(', ..] => open.push(b')'),
            [b'<' | b'>', b'&', ..] | [b'>', b'|', ..] | [b'&', b'>', ..] => length = 2,
            [b'&', b'&', ..] | [b'|', b'|', ..] => (length, end) = (2, Some(End::Condition)),
            [b'|', b'&', ..] => (length, end) = (2, Some(End::Pipe)),
            [b'|', ..] => end = Some(End::Pipe),
            [b'&', ..] => end = Some(End::Background),
            [b';', ..] => end = Some(End::Semicolon),
            [b'\n', ..] => end = Some(End::Line),
            _ => {}
        }
        match end.filter(|_| inside.is_none()) {
            Some(end) => found.extend(start.take().map(|start| Command { span: start..at, end })),
            None if byte.is_ascii_whitespace() || rest.starts_with(b"\\\n") => {}
            None => _ = start.get_or_insert(at),
        }
        at += length;
    }
    found.extend(start.map(|start| Command { span: start..line.len(), end: End::Line }));
    open.is_empty().then_some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(line: &str) -> Option<Vec<&str>> {
        Some(commands(line)?.iter().map(|command| command.text(line)).collect())
    }

    #[test]
    fn only_operators_outside_quotes_and_brackets_split() {
        let line = "a 'b;c' \"$(d \"e|f\")\" 2>&1 | # it's\n (g; h) && ${i#*;} \\\n 数 & if j\\;; then k; fi";
        let expected = ["a 'b;c' \"$(d \"e|f\")\" 2>&1", "(g; h)", "${i#*;} \\\n 数", "j\\;", "k", "fi"];
        assert_eq!(split(line).unwrap(), expected);
    }

    #[test]
    fn an_uncertain_text_is_not_split() {
        for line in ["cat <<E\nit\nE", "case $1 in (a) b;; esac", "echo 'a", "echo \"${a:-'}\"", "echo $'\\''"] {
            assert_eq!(split(line), None, "{line}");
        }
    }
}
