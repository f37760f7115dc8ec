//! A name for the app of `run -- CMD`. Anyone who may list apps sees it, so it leaves out what could be a secret.

use crate::shell::{Word, commands};
use scalebox_model::{has_script_name, shell_text};

/// They start the program that follows them.
const WRAPPERS: [&str; 8] = ["env", "exec", "nice", "nohup", "time", "timeout", "stdbuf", "command"];
/// A shell's text seldom has its work in these.
const PREPARATIONS: [&str; 14] =
    ["cd", "set", "export", "source", ".", "mkdir", "module", "umask", "ulimit", "trap", "[", "[[", "test", "for"];
const KEYWORDS: [&str; 9] = ["if", "then", "else", "while", "until", "do", "!", "{", "done"];
/// Their next word says what they do.
const HAVE_SUBCOMMANDS: [&str; 16] = [
    "apptainer",
    "aws",
    "bcftools",
    "bedtools",
    "bwa",
    "cargo",
    "docker",
    "git",
    "go",
    "gsutil",
    "npm",
    "openssl",
    "podman",
    "rclone",
    "samtools",
    "scalebox",
];

/// As in `gzip`, `samtools sort` and `python3 fit.py`. A shell's text goes by its first program that does work.
pub(crate) fn name_of_command(argv: &[String]) -> Option<String> {
    let words: Vec<_> = argv.iter().map(|word| Word::literal(word)).collect();
    name_of_words(&words).or_else(|| words.first().map(|word| word.program().into()))
}

/// None if the line has no program with a plain name.
pub fn name_of_shell_line(line: &str) -> Option<String> {
    commands(line).iter().find_map(|words| name_of_words(words))
}

fn name_of_words(words: &[Word]) -> Option<String> {
    let is_leading = |word: &&Word| {
        [&WRAPPERS[..], &KEYWORDS].concat().contains(&word.program())
            || word.text.contains('=')
            || word.text.starts_with('-')
            || word.text.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok()
    };
    let words: Vec<_> = words.iter().filter(|word| !word.is_redirection).skip_while(is_leading).collect();
    let (program, arguments) = words.split_first()?;
    let program = Some(program.program()).filter(|name| is_plain(name) && !PREPARATIONS.contains(name))?;
    let texts: Vec<_> = arguments.iter().map(|word| word.text.clone()).collect();
    if let Some(text) = shell_text(program, &texts) {
        return name_of_shell_line(text).or(Some(program.into()));
    }
    let is_subcommand = |word: &str| HAVE_SUBCOMMANDS.contains(&program) && word.chars().all(char::is_alphabetic);
    let operand = arguments.iter().find(|word| !word.text.starts_with('-')).map(|word| word.program());
    match operand.filter(|word| is_plain(word) && (has_script_name(word.as_ref()) || is_subcommand(word))) {
        Some(operand) => Some(format!("{program} {operand}")),
        None => Some(program.into()),
    }
}

fn is_plain(name: &str) -> bool {
    (1..=60).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "._-+".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_says_what_the_command_does() {
        for (line, name) in [
            ("/bin/gzip -9 {}", "gzip"),
            ("7z x {}", "7z"),
            ("python3 -u tools/fit.py --token s3cret {}", "python3 fit.py"),
            ("samtools sort {}", "samtools sort"),
            ("timeout 5m nice -n 5 env A=b convert {}", "convert"),
            ("sh -c 'cd /d && KEY=s3cret bwa mem \"$1\" > x' sh {}", "bwa mem"),
            ("bash -c 'for i in 1 2; do sleep 1; done'", "sleep"),
            ("sh -c {}", "sh"),
            ("curl s3cret", "curl"),
            ("env", "env"),
        ] {
            assert_eq!(name_of_command(&shlex::split(line).unwrap()).unwrap(), name, "{line}");
        }
    }
}
