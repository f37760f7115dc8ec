//! Env files: `KEY=VALUE` lines. No shell reads them.

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Assignment {
    pub name: String,
    /// With its references still in it.
    pub value: String,
    pub is_single_quoted: bool,
}

impl Assignment {
    /// What a shell would have replaced in the value, and what to write. It quotes none of it, since it may be a secret.
    pub fn shell_syntax(&self) -> Option<&'static str> {
        if self.is_single_quoted {
            return None;
        }
        let value = self.value.replace("$$", " ");
        let has_dollar_before = |next: fn(char) -> bool| value.split('$').skip(1).any(|rest| rest.starts_with(next));
        if has_dollar_before(|c| c == '(') || value.matches('`').count() > 1 {
            Some("its command is not run: export the variable in your shell, or write the result here")
        } else if has_dollar_before(|c| c.is_ascii_alphabetic() || c == '_') {
            Some("its `$NAME` stays as it is: write `${NAME}`, or `$$` for a dollar")
        } else if value.split(':').any(|path| path == "~" || path.starts_with("~/")) {
            Some("its `~` stays as it is: write `${HOME}`")
        } else {
            None
        }
    }
}

pub(crate) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Each assignment or error, with its line.
pub(crate) fn parse_env_file(text: &str) -> Vec<(usize, Result<Assignment, String>)> {
    let (mut found, mut rest, mut line) = (Vec::new(), text, 1);
    while !rest.is_empty() {
        let mut length = first_line(rest).len();
        let content = rest[..length].trim();
        if !content.is_empty() && !content.starts_with('#') {
            let assignment = assignment(rest).map(|(assignment, taken)| {
                length = taken;
                assignment
            });
            found.push((line, assignment));
        }
        line += rest[..length].matches('\n').count() + 1;
        rest = rest.get(length + 1..).unwrap_or_default();
    }
    found
}

fn first_line(text: &str) -> &str {
    text.split('\n').next().unwrap_or_default()
}

/// The assignment at the start of `text`, and the bytes that it takes.
fn assignment(text: &str) -> Result<(Assignment, usize), String> {
    let line = first_line(text);
    let (name, value) = line.split_once('=').ok_or("expected KEY=VALUE")?;
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] if is_variable_name(name) => name.to_owned(),
        _ => return Err("expected KEY=VALUE, with a key of letters, digits and `_`".into()),
    };
    let start = line.len() - value.trim_start().len();
    if let Some(quote) = text[start..].chars().next().filter(|c| matches!(c, '\'' | '"')) {
        let unclosed = || format!("the value of `{name}` has no closing {quote}");
        let (value, length) = unquote(&text[start + 1..], quote).ok_or_else(unclosed)?;
        let end = start + 1 + length;
        let after = first_line(&text[end..]);
        if after.trim().is_empty() || after.trim().starts_with('#') {
            return Ok((Assignment { name, value, is_single_quoted: quote == '\'' }, end + after.len()));
        }
        if end > line.len() {
            return Err(unclosed());
        }
    }
    let comment = value.match_indices('#').find(|(at, _)| value[..*at].ends_with([' ', '\t']));
    let value = value[..comment.map_or(value.len(), |(at, _)| at)].trim().to_owned();
    Ok((Assignment { name, value, is_single_quoted: false }, line.len()))
}

/// The text up to the closing quote, and the bytes taken with that quote.
fn unquote(text: &str, quote: char) -> Option<(String, usize)> {
    let mut value = String::new();
    let mut chars = text.char_indices().peekable();
    loop {
        match chars.next()? {
            (at, c) if c == quote => return Some((value, at + 1)),
            (_, '\\') if quote == '"' => match chars.next_if(|(_, next)| matches!(next, '"' | '\\' | '$' | '`')) {
                Some((_, '$')) => value += "$$",
                escaped => value.push(escaped.map_or('\\', |(_, c)| c)),
            },
            (_, c) => value.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<String> {
        let show = |(line, found)| match found {
            Ok(Assignment { name, value, .. }) => format!("{line} {name}<{value}>"),
            Err(message) => format!("{line} {message}"),
        };
        parse_env_file(text).into_iter().map(show).collect()
    }

    #[test]
    fn reads_quotes_comments_and_export() {
        for (line, value) in [
            ("A=", ""),
            ("A= # none", ""),
            (" export  A = b c # note", "b c"),
            ("A=#fff", "#fff"),
            ("A=(a|b){2} $(id) `id` it's", "(a|b){2} $(id) `id` it's"),
            (r"A='a # \d' # note", r"a # \d"),
            (r#"A="\"\d\\ \${B}""#, r#""\d\ $${B}"#),
            (r#"A="a" and "b""#, r#""a" and "b""#),
        ] {
            assert_eq!(parsed(line), [format!("1 A<{value}>")], "{line}");
        }
    }

    #[test]
    fn counts_lines_through_long_values_and_errors() {
        assert_eq!(
            parsed("# note\n\nA='1\n2'\nwords\nB=\"open\nC=\"3\"\n"),
            ["3 A<1\n2>", "5 expected KEY=VALUE", "6 the value of `B` has no closing \"", "7 C<3>"]
        );
    }
}
