//! Env files: `KEY=VALUE` lines. No shell reads them, but quotes, `$NAME` and `~` mean what they mean to one.

use regex::{Captures, Regex};
use std::sync::LazyLock;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Assignment {
    pub name: String,
    /// In the form of an app file's values: `${NAME}` is a reference, and `$$` a dollar.
    pub value: String,
    /// Why the value cannot be used, and what to write. It quotes none of the value, which may be a secret.
    pub fault: Option<&'static str>,
}

const COMMAND: &str = "no shell runs its command: export the variable in your shell, or write the result here";
const SHELL_QUOTING: &str = "a shell would drop some of its quotes or backslashes: put the whole value in quotes";
const TILDE: &str = "its `~` may or may not mean a home directory: write `${HOME}`, or put the value in single quotes";
const SECOND_COMMAND: &str =
    "a shell would read more than one assignment or command: put each on its own line, or quote the value";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid regex")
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
    let (left, written) = line.split_once('=').ok_or("expected KEY=VALUE")?;
    let (name, is_exported) = match left.split_whitespace().collect::<Vec<_>>()[..] {
        [name] if is_variable_name(name) => (name.to_owned(), false),
        ["export", name] if is_variable_name(name) => (name.to_owned(), true),
        _ => return Err("expected KEY=VALUE, with a key of letters, digits and `_`".into()),
    };
    let mut found = Assignment { name, value: String::new(), fault: None };
    let start = line.len() - written.trim_start().len();
    if !text[start..].starts_with(['\'', '"']) {
        let comment = written.match_indices('#').find(|(at, _)| written[..*at].ends_with([' ', '\t']));
        found.read_unquoted(written[..comment.map_or(written.len(), |(at, _)| at)].trim(), is_exported);
        return Ok((found, line.len()));
    }
    let rest = found.read_quoted(&text[start..]);
    let is_one_line = rest.is_some_and(|rest| text.len() - rest.len() <= line.len());
    let ends_the_line =
        |rest: &&str| first_line(rest).split('#').next().unwrap_or_default().trim_matches([' ', '\t', ';']).is_empty();
    match rest.filter(ends_the_line) {
        Some(rest) => Ok((found, text.len() - rest.len() + first_line(rest).len())),
        None if is_one_line => {
            Err(format!("text follows the quoted value of `{}`: put it all in one pair of quotes", found.name))
        }
        None => Err(format!("the value of `{}` has no closing quote", found.name)),
    }
}

impl Assignment {
    /// A value that starts with no quote is the rest of its line, so that it may be a regex, JSON or several words.
    fn read_unquoted(&mut self, text: &str, is_exported: bool) {
        static QUOTING: LazyLock<Regex> =
            LazyLock::new(|| regex(r#"^(?:[^\s'"\[{(\\]|\$\{[^}]*\})*(?:\\['" $]|'[^']*'|"[^"]*")|(?:^|[^\\])\\$"#));
        static MORE: LazyLock<Regex> = LazyLock::new(|| regex(r"(?:;|&&)\s*export\s|;\s+[A-Z_][A-Z0-9_]*="));
        static MORE_EXPORTS: LazyLock<Regex> = LazyLock::new(|| regex(r"^\S*(?:\s+\w+=|;$)"));
        static HOME: LazyLock<Regex> = LazyLock::new(|| regex(r"(^|:)~(/|:|$)"));
        static OTHERS_HOME: LazyLock<Regex> = LazyLock::new(|| regex(r"^~[\w-]+/"));
        if QUOTING.is_match(text) {
            self.fault = Some(SHELL_QUOTING);
        } else if MORE.is_match(text) || is_exported && MORE_EXPORTS.is_match(text) {
            self.fault = Some(SECOND_COMMAND);
        } else if OTHERS_HOME.is_match(text) {
            self.fault = Some(TILDE);
        }
        // In `host:~/data` the home is that host's.
        let is_local = text.starts_with(['~', '/', '.', '$']) && !text.contains('@');
        self.push_expanding(&if is_local { HOME.replace_all(text, "$1$${HOME}$2") } else { text.into() });
    }

    /// Reads one word as a shell would, as in `'it'\''s'` or `"$HOME"/data`. Gives what follows it, if its quotes close.
    fn read_quoted<'t>(&mut self, mut text: &'t str) -> Option<&'t str> {
        static PART: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?s)^(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\;]+)"#));
        static DOLLARS: LazyLock<Regex> = LazyLock::new(|| regex(r"\$\$?\{|\$"));
        if text.starts_with("\"~/") || text.starts_with("\"~\"") {
            self.fault = Some(TILDE);
        }
        while let Some(part) = PART.find(text).map(|part| part.as_str()) {
            match part.as_bytes()[0] {
                // References count in single quotes too. Any other dollar is itself.
                b'\'' => {
                    let escape = |dollars: &Captures| if &dollars[0] == "$" { "$$" } else { &dollars[0] }.to_owned();
                    self.value += &DOLLARS.replace_all(&part[1..part.len() - 1], escape);
                }
                b'"' => self.push_double_quoted(&part[1..part.len() - 1]),
                b'\\' => self.push_escaped(&part[1..]),
                _ => self.push_expanding(part),
            }
            text = &text[part.len()..];
        }
        (!text.starts_with(['\'', '"'])).then_some(text)
    }

    fn push_double_quoted(&mut self, text: &str) {
        static ESCAPE: LazyLock<Regex> = LazyLock::new(|| regex(r#"\\["\\$`\n]"#));
        let mut done = 0;
        for escape in ESCAPE.find_iter(text) {
            self.push_expanding(&text[done..escape.start()]);
            self.push_escaped(&escape.as_str()[1..]);
            done = escape.end();
        }
        self.push_expanding(&text[done..]);
    }

    fn push_escaped(&mut self, character: &str) {
        self.value += match character {
            "\n" => "",
            "$" => "$$",
            other => other,
        };
    }

    /// Writes `$NAME` as `${NAME}`. The `$v:NAME` and `$p:NAME` of a slot expression stay.
    fn push_expanding(&mut self, text: &str) {
        static DOLLAR: LazyLock<Regex> = LazyLock::new(|| regex(r"\$(?:[$({]|[A-Za-z_][A-Za-z0-9_]*:?)?"));
        let has_expression = text.contains("((");
        let replace = |found: &Captures| match &found[0] {
            "$" => "$$".to_owned(),
            kept @ ("$$" | "${") => kept.to_owned(),
            kept @ ("$v:" | "$p:") if has_expression => kept.to_owned(),
            "$(" => {
                self.fault = Some(COMMAND);
                "$(".to_owned()
            }
            name => format!("${{{}}}{}", name.trim_matches(['$', ':']), if name.ends_with(':') { ":" } else { "" }),
        };
        let value = DOLLAR.replace_all(text, replace);
        self.value += &value;
        if text.matches('`').count() > 1 {
            self.fault = Some(COMMAND);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<String> {
        let show = |(line, found)| match found {
            Ok(Assignment { fault: Some(fault), .. }) => format!("{line} {fault}"),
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
            ("A=(a|b){2} it's", "(a|b){2} it's"),
            (r"A=^\d+\.fits$", r"^\d+\.fits$$"),
            ("A=['91','92:3']", "['91','92:3']"),
            (r#"A={"a":"b"}"#, r#"{"a":"b"}"#),
            (r#"A=-o "a b" c=d"#, r#"-o "a b" c=d"#),
            (r"A='a # \d' # note", r"a # \d"),
            (r#"A="\"\d\\ \${B}""#, r#""\d\ $${B}"#),
            (r"A='it'\''s'", "it's"),
            (r#"A='it'"'"'s' # it's"#, "it's"),
            (r#"export A="$B"/c;"#, "${B}/c"),
            ("A=\"a \\\nb\"", "a b"),
            ("A='pa$$w$rd $(id) ${B} $${C}'", "pa$$$$w$$rd $$(id) ${B} $${C}"),
            ("A=$B:$C_1/$$D", "${B}:${C_1}/$$D"),
            ("A=~/a:~/b~", "${HOME}/a:${HOME}/b~"),
            ("A=far:~/a", "far:~/a"),
            ("A=app:(($v:tag))", "app:(($v:tag))"),
        ] {
            assert_eq!(parsed(line), [format!("1 A<{value}>")], "{line}");
        }
    }

    #[test]
    fn what_has_two_readings_or_needs_a_shell_is_refused() {
        for (line, why) in [
            ("A=$(date)", COMMAND),
            ("A=\"on `date`\"", COMMAND),
            (r"A=it\'s", SHELL_QUOTING),
            (r"A=my\ files", SHELL_QUOTING),
            (r"A=$'a\tb'", SHELL_QUOTING),
            (r#"A=${B}/"my files""#, SHELL_QUOTING),
            (r"A=a b \", SHELL_QUOTING),
            (r#"A="~/data""#, TILDE),
            ("A=~ann/data", TILDE),
            ("export A=1 B=2", SECOND_COMMAND),
            ("A=1; export A", SECOND_COMMAND),
            (r#"A="a" and "b""#, "text follows"),
            ("A='it's'", "no closing quote"),
        ] {
            assert!(parsed(line)[0].contains(why), "{line}: {:?}", parsed(line));
        }
    }

    #[test]
    fn counts_lines_through_long_values_and_errors() {
        assert_eq!(
            parsed("# note\n\nA='1\n2'\nwords\nB=\"open\nC=\"3\"\n"),
            ["3 A<1\n2>", "5 expected KEY=VALUE", "6 the value of `B` has no closing quote", "7 C<3>"]
        );
    }
}
