//! A `{}` inside a shell's `-c` text, where the shell would read a task's body as code.

use serde::{Deserialize, Serialize};

const SHELLS: [&str; 10] = ["sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "fish", "csh", "tcsh"];
/// These hand the word after `-c` to a shell, wherever it stands among their arguments.
const SHELL_STARTERS: [&str; 4] = ["su", "runuser", "flock", "script"];
/// These read their arguments as shell code once more, after the quotes are gone.
const REREADERS: [&str; 5] = ["eval", "ssh", "trap", "watch", "parallel"];

/// The quotes around a `{}`, which decide what a body may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Quoting {
    /// Also where the quotes cannot be relied on.
    Bare,
    Single,
    Double,
}

impl Quoting {
    /// The first character of the body that a shell would not take as text.
    pub fn first_special(self, body: &[u8]) -> Option<char> {
        let (anywhere, at_start): (&[u8], &[u8]) = match self {
            Self::Bare => (b" \t\n|&;<>()$`\\\"'*?[{", b"#~"),
            Self::Single => (b"'", b""),
            Self::Double => (b"$`\\\"", b""),
        };
        let first = body.first().filter(|byte| at_start.contains(byte));
        first.or_else(|| body.iter().find(|byte| anywhere.contains(byte))).map(|&byte| byte.into())
    }
}

/// The quotings of the `{}`s in a command's shell texts. A text that is only `{}` is meant to run the body.
pub fn splices(argv: &[String]) -> Vec<Quoting> {
    // Any word may name the shell, since any program may start one, as `env`, `timeout` and `srun` do.
    let texts = (0..argv.len()).filter_map(|at| shell_text(&argv[at], &argv[at + 1..]));
    let mut found: Vec<_> = texts.filter(|text| text.trim() != "{}").flat_map(quotings).collect();
    found.sort();
    found.dedup();
    found
}

fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// The argument that this program would have a shell read as code.
pub fn shell_text<'a>(program: &str, arguments: &'a [String]) -> Option<&'a str> {
    let mut words = arguments.iter().map(String::as_str);
    let has_c = |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    if SHELL_STARTERS.contains(&program_name(program)) {
        let is_own = |word: &&str| !SHELLS.contains(&program_name(word));
        return words.take_while(is_own).skip_while(|word| !has_c(word) && *word != "--command").nth(1);
    }
    if !SHELLS.contains(&program_name(program)) {
        return None;
    }
    // The text is the first word that is no option, and no option's value.
    let mut reads_text = false;
    loop {
        match words.next()? {
            "--" | "-" => return words.next().filter(|_| reads_text),
            "--rcfile" | "--init-file" => _ = words.next(),
            word if word.starts_with("--") => {}
            word if word.starts_with(['-', '+']) => {
                reads_text |= has_c(word);
                word.matches(['o', 'O']).for_each(|_| _ = words.next());
            }
            word => return reads_text.then_some(word),
        }
    }
}

fn quotings(text: &str) -> Vec<Quoting> {
    let mut words = text.split(|c: char| c.is_whitespace() || ";|&()'\"".contains(c)).map(program_name);
    let is_read_again = words.any(|word| [&SHELLS[..], &SHELL_STARTERS, &REREADERS].concat().contains(&word));
    // Each of these starts a part of the text with quoting rules of its own.
    let nested = ["$(", "`", "<<", "$'", " #", "\n#"].iter().filter_map(|start| text.find(start)).min();
    let (mut found, mut quoting, mut is_escaped) = (Vec::new(), Quoting::Bare, false);
    for (at, c) in text.char_indices() {
        if text[at..].starts_with("{}") {
            let is_sure = !is_read_again && nested.is_none_or(|start| at < start);
            found.push(if is_sure { quoting } else { Quoting::Bare });
        }
        match (quoting, c) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Quoting::Bare | Quoting::Double, '\\') => is_escaped = true,
            (Quoting::Bare, '\'') => quoting = Quoting::Single,
            (Quoting::Bare, '"') => quoting = Quoting::Double,
            (Quoting::Single, '\'') | (Quoting::Double, '"') => quoting = Quoting::Bare,
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::Quoting::*;
    use super::*;

    fn of(before: &str, text: &str) -> Vec<Quoting> {
        splices(&before.split(' ').chain([text]).map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_text_is_found_behind_other_programs_and_options() {
        for before in [
            "sh -c",
            "/bin/sh -ec",
            "env A=1 nice -n 5 timeout 9 bash -lc",
            "bash --norc -euo pipefail -c",
            "bash -c -e --",
            "busybox ash -c",
            "flock lock -c",
        ] {
            assert_eq!(of(before, "cat {}"), [Bare], "{before}");
        }
    }

    #[test]
    fn an_argument_of_the_text_or_of_a_script_is_no_splice() {
        for before in ["sh -c cat sh", "bash tool.sh -c", "bash -e", "grep -c", "flock lock sh -c cat sh"] {
            assert_eq!(of(before, "in/{}"), [], "{before}");
        }
        assert_eq!(of("sh -c", "{}"), []);
    }

    #[test]
    fn quotes_count_only_where_one_shell_reads_them() {
        assert_eq!(of("sh -c", r#"cp "{}" 'out/{}'"#), [Single, Double]);
        for text in [r#"echo \"{}\""#, r#"echo "$(cat {})""#, "ssh far 'cat {}'", r#"eval "cat {}""#] {
            assert_eq!(of("sh -c", text), [Bare], "{text}");
        }
    }

    #[test]
    fn ordinary_names_hold_nothing_special() {
        assert_eq!(Bare.first_special("dir/a-b_c.1,x=y:z@%+#~数".as_bytes()), None);
        assert_eq!([Bare, Single, Double].map(|it| it.first_special(b"a $b'")), [Some(' '), Some('\''), Some('$')]);
    }
}
