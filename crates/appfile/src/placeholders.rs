//! Refuses a command that names the body in a way that nothing will replace, so that every task would get the same text.

use crate::parallel::{find_placeholder, shell_form, starts_a_list};
use crate::report::{Report, Severity};
use crate::shell::{Word, commands};
use scalebox_model::{Run, Subject, WordTemplate, shell_text};

/// They have all of GNU parallel's placeholders, or the same ones.
const LIKE_PARALLEL: &[&str] = &["parallel", "env_parallel", "fd", "fdfind", "rush"];
/// Their first operand is a program.
const LIKE_AWK: &[&str] = &["awk", "gawk", "mawk", "nawk", "jq", "yq", "sed"];
/// They take a program after an option such as `-c` or `-e`.
const INTERPRETERS: &[&str] = &["python", "perl", "ruby", "node", "php", "Rscript", "julia", "lua"];
/// They give `$1` a meaning of their own.
const READ_DOLLARS: &[&str] = &["rename", "prename", "rg", "sd", "psql"];
/// A lone `'{}'` is an empty JSON object to the first of these, and a file's name to the second.
const TAKE_TEXT: &[&str] = &["echo", "printf", "test", "[", "[["];
const TAKE_FILES: &[&str] = &["cp", "mv", "ln", "rm", "tee", "touch", "mkdir", "cat"];
const JSON_OPTIONS: &[&str] = &["-d", "--data", "--data-raw", "--data-binary", "--json", "--headers"];
/// Those of `functions.sh`, whose first argument is JSON.
const JSON_FUNCTIONS: &[&str] = &[
    "get_json_value",
    "get_header",
    "parse_json",
    "scalebox::json_val",
    "scalebox::task_header",
    "scalebox::json_parse",
];

/// An argv list with `{}` in the place of `{.}` and its like, which the same rules hold for. A list that calls GNU parallel
/// stays as it is, and leaves them to that.
pub(crate) fn with_whole_bodies(run: &Run) -> Run {
    let calls_parallel =
        |word: &String| commands(word).iter().flatten().any(|word| LIKE_PARALLEL.contains(&word.program()));
    let whole = |word: &String| {
        let template = WordTemplate::parse(word, |subject| *subject == Subject::Body);
        String::from_utf8_lossy(&template.render(|_, text| text.extend(b"{}"))).into()
    };
    match run {
        Run::Argv(argv) if !argv.iter().any(calls_parallel) => Run::Argv(argv.iter().map(whole).collect()),
        other => other.clone(),
    }
}

/// The `run` of an app file.
pub(crate) fn check_run(run: &Run) -> Result<(), String> {
    match run {
        Run::Shell(line) => check_shell_line(line),
        Run::Argv(argv) => check_argv(argv).and_then(|()| check_dollars(argv)),
    }
}

fn check_shell_line(line: &str) -> Result<(), String> {
    if let Some(placeholder) = parallel_placeholder_in(line) {
        let form = shell_form(&placeholder);
        return Err(format!("GNU parallel's `{placeholder}` means nothing in a shell line: write `\"{form}\"`"));
    }
    match has_stray_braces(line) {
        true => {
            Err("`{}` is not the body in a shell line: write `\"$1\"`, or `\\{\\}` for the braces themselves".into())
        }
        false => Ok(()),
    }
}

/// Whether the command has a program that fills GNU parallel's placeholders itself.
pub fn has_own_placeholders(argv: &[String]) -> bool {
    let is_such = |word: &Word| LIKE_PARALLEL.contains(&word.program());
    argv.iter().any(|word| is_such(&Word::literal(word)))
        || shell_texts(argv).any(|at| commands(&argv[at]).iter().flatten().any(is_such))
}

/// The command after `--`, with `{}` for each placeholder that it fills.
pub(crate) fn check_command(argv: &[String], report: &mut Report) {
    let words: Vec<_> = argv.iter().map(|word| Word::literal(word)).collect();
    for placeholder in before_parallel(&words).filter_map(parallel_placeholder_of) {
        if placeholder[1..].starts_with(|c: char| c == '-' || c.is_ascii_digit()) && !placeholder.ends_with("#}") {
            let message = format!("`{placeholder}` is plain text: columns need --colsep or several sources");
            report.add(Severity::Warning, None, &message);
        } else {
            report.error(None, format!("GNU parallel's `{placeholder}` is not supported here"));
        }
    }
    if let Err(message) = check_shell_arguments(argv) {
        report.error(None, message);
    }
}

/// A list in an app file, in which `{}` is the body.
fn check_argv(argv: &[String]) -> Result<(), String> {
    let words: Vec<_> = argv.iter().map(|word| Word::literal(word)).collect();
    if let Some(mark) = before_parallel(&words).find(|word| starts_a_list(&word.text)) {
        return Err(format!(
            "GNU parallel's `{}` is not supported: pipe the list, as in `printf '%s\\n' a b | scalebox run -- CMD {{}}`",
            mark.text
        ));
    }
    if let Some(placeholder) = before_parallel(&words).find_map(parallel_placeholder_of) {
        return Err(format!(
            "GNU parallel's `{placeholder}` is not supported; the only placeholder is `{{}}`. Let a shell work it out, \
             as in `sh -c 'CMD \"$1\" \"{}\"' sh {{}}`",
            shell_form(&placeholder)
        ));
    }
    check_shell_arguments(argv)
}

/// The words up to a program that replaces placeholders itself.
fn before_parallel(words: &[Word]) -> impl Iterator<Item = &Word> {
    let end = words.iter().position(|word| LIKE_PARALLEL.contains(&word.program())).unwrap_or(words.len());
    words[..end].iter().chain(words[end..].iter().filter(|word| word.is_redirection))
}

fn parallel_placeholder_in(line: &str) -> Option<String> {
    commands(line).iter().find_map(|words| before_parallel(words).find_map(parallel_placeholder_of))
}

fn parallel_placeholder_of(word: &Word) -> Option<String> {
    let calls_parallel = || commands(&word.text).iter().flatten().any(|word| LIKE_PARALLEL.contains(&word.program()));
    let placeholder = find_placeholder(&word.text)?;
    (!calls_parallel()).then(|| placeholder.into())
}

/// After `sh -c TEXT` the first word is `$0`, so one word alone leaves `$1` empty.
fn check_shell_arguments(argv: &[String]) -> Result<(), String> {
    let Some(at) = shell_texts(argv).next().filter(|at| argv.len() < at + 3) else { return Ok(()) };
    let text = &argv[at];
    let is_deliberate = ["$0", "${0", "()", "function ", "set -- ", "set {}"].iter().any(|part| text.contains(part));
    if !is_deliberate && uses_body(&commands(text)) {
        return Err(
            "`$1` would be empty, since the first word after a shell's `-c` text is `$0`: end with `sh {}`".into()
        );
    }
    Ok(())
}

/// The positions of the words that a shell reads as code.
pub(crate) fn shell_texts(argv: &[String]) -> impl Iterator<Item = usize> {
    let texts = (0..argv.len()).filter_map(|at| shell_text(&argv[at], &argv[at + 1..]));
    texts.filter_map(|text| argv.iter().rposition(|word| word == text))
}

fn check_dollars(argv: &[String]) -> Result<(), String> {
    let words: Vec<_> = argv.iter().map(|word| Word::literal(word)).collect();
    let has_body = argv.iter().any(|word| word.contains("{}"));
    let is_stray = |(at, word): (usize, &Word)| {
        let mut after_dollars = word.text.split('$').skip(1).map(|rest| rest.trim_start_matches('{'));
        let has_dollar =
            after_dollars.any(|rest| rest.strip_prefix('1').is_some_and(|rest| !rest.starts_with(char::is_numeric)));
        let before = &words[..at];
        let is_shell_text = shell_texts(argv).any(|text_at| text_at == at);
        let is_read = is_shell_text || is_program_text(before, word) || has_body && follows(before, READ_DOLLARS);
        has_dollar && !is_read && (!has_body || looks_like_a_path(&word.text))
    };
    match words.iter().enumerate().any(is_stray) {
        true => Err("no shell reads a list, so `$1` is not the body: write `{}`, or make `run` a shell line".into()),
        false => Ok(()),
    }
}

fn uses_body(commands: &[Vec<Word>]) -> bool {
    commands.iter().flatten().any(|word| word.has_first_argument)
}

fn has_stray_braces(line: &str) -> bool {
    let commands = commands(line);
    let uses_body = uses_body(&commands);
    let is_stray = |words: &[Word], at: usize| {
        let (before, word) = (&words[..at], &words[at]);
        let is_meant = || {
            is_replaced_by_a_tool(&words[..=at])
                || word.text == "{}" && is_our_json_argument(before)
                || word.is_quoted && (is_program_text(before, word) || is_json(before, word, uses_body))
                // A line for another shell, as after `sh -c` or `ssh HOST`.
                || word.is_quoted && word.text.contains(' ') && !has_stray_braces(&word.text)
        };
        word.text.contains("{}") && (word.is_redirection || !is_meant())
    };
    commands.iter().any(|words| (0..words.len()).any(|at| is_stray(words, at)))
}

/// Whether one of these programs comes before. `python` stands for `python3.12` too.
fn follows(before: &[Word], programs: &[&str]) -> bool {
    before.iter().any(|word| programs.contains(&word.program().trim_end_matches(|c: char| c.is_numeric() || c == '.')))
}

/// Whether the last of these words is an argument in which `find`, `xargs` or their like replaces `{}`.
fn is_replaced_by_a_tool(words: &[Word]) -> bool {
    let names_a_placeholder = |word: &Word| {
        let letters = word.text.strip_prefix('-').unwrap_or_default();
        letters.starts_with("-replace") || letters.trim_start_matches(['0', 'r', 't']).starts_with(['I', 'i', 'J'])
    };
    let after = |program: &'static str| words.iter().skip_while(move |word| word.program() != program);
    follows(words, LIKE_PARALLEL)
        || words.iter().any(|word| ["-exec", "-execdir", "-ok", "-okdir"].contains(&&*word.text))
        || after("xargs").any(names_a_placeholder)
        || after("scalebox").any(|word| word.text == "--")
}

/// Whether one of our commands or shell functions takes JSON after these words.
fn is_our_json_argument(before: &[Word]) -> bool {
    let words: Vec<_> = before.iter().map(Word::program).collect();
    matches!(words[..], ["scalebox", .., "--headers"] | ["scalebox", "event", _, _, _, _, _])
        || words.last().is_some_and(|word| JSON_FUNCTIONS.contains(word))
}

/// `-c`, and bundles that end in it such as `-ec`.
fn is_program_option(word: &str, letter: char) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.ends_with(letter) && rest.chars().all(char::is_alphanumeric))
}

pub(crate) fn is_program_text(before: &[Word], word: &Word) -> bool {
    let Some(last) = before.last() else { return false };
    let is_first_operand = || {
        let mut earlier = before.iter().rev().skip_while(|word| word.text.starts_with('-') && word.text != "-f");
        earlier.next().is_some_and(|word| LIKE_AWK.contains(&word.program()))
    };
    follows(before, INTERPRETERS)
        && ['c', 'e', 'E', 'r'].into_iter().any(|letter| is_program_option(&last.text, letter))
        || follows(before, LIKE_AWK) && (is_first_operand() || !looks_like_a_path(&word.text))
}

/// A word such as `out/{}.gz` or `--in=$1`, and not a program such as `{print $1}` or `BEGIN{}`.
fn looks_like_a_path(text: &str) -> bool {
    let rest = text.replace("${", "$").replace("{}", "$");
    let is_plain = rest.chars().all(|c| c.is_alphanumeric() || "._-/$}=%*#\"".contains(c));
    is_plain && !["BEGIN{}", "END{}"].contains(&text)
}

/// Whether each `{}` stands where JSON has a value. A lone `'{}'` could also be a file's name, so its place decides.
fn is_json(before: &[Word], word: &Word, uses_body: bool) -> bool {
    let text = word.text.trim_end_matches("\\n").trim();
    if text == "{}" || text.ends_with("={}") {
        let is_assignment = text != "{}" && before.iter().all(|word| ["export", "local"].contains(&&*word.text));
        return is_assignment
            || follows(before, TAKE_TEXT)
            || before.last().is_some_and(|word| JSON_OPTIONS.contains(&&*word.text))
            || before.iter().rev().nth(1).is_some_and(|word| word.text == "--argjson")
            || uses_body && !follows(before, TAKE_FILES);
    }
    text.match_indices("{}").all(|(at, _)| {
        let (left, right) = (text[..at].trim_end(), text[at + 2..].trim_start());
        // A task line ends in `,{headers}`.
        left.ends_with([':', '[', ',']) && right.starts_with([',', ']', '}']) || left.ends_with(',') && right.is_empty()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(line: &str) -> Vec<String> {
        shlex::split(line).unwrap()
    }

    #[test]
    fn braces_that_nothing_replaces_are_refused_in_a_shell_line() {
        for line in [
            r#"gzip < "$1" > {}.gz"#,
            r#"gzip < "$1" > "{}.gz""#,
            r#"gzip < "$1" > '{}'"#,
            r#"cp "$1" "{}""#,
            r#"convert "$1" "out/{}.png""#,
            "gzip -k '{}'",
            "cat {}|wc",
            "echo {} > $1",
            r#"echo "working on {}""#,
            r#"echo '{"file":"{}"}'"#,
            r#"n=$(wc -l {}); echo "$n""#,
            r#"echo "$(wc -l {})""#,
            "sh -c 'gzip {}'",
            r#"awk '{print $2}' "{}""#,
            "awk -f sum.awk '{}'",
            "python3 fit.py '{}.dat'",
            "find {} -type f",
            "find . -exec wc {} + > {}.txt",
            r"find . -exec wc {} \; && rm {}",
            "ls | xargs -I{} echo {}; rm {}",
            "ls | xargs gzip {}",
            "./parallel-fit {}",
            "cat <<EOF\n{}\nEOF\ngzip {}",
        ] {
            assert!(check_shell_line(line).is_err_and(|why| why.contains("`{}` is not the body")), "{line}");
        }
    }

    #[test]
    fn braces_that_belong_to_something_else_stay() {
        for line in [
            r#"find "$1" -name '*.tmp' -exec mv {} {}.old \;"#,
            r#"n="$(find "$1" -exec cat {} + | wc -l)""#,
            "ls | xargs -I{} cp {} {}.bak",
            "ls | xargs -0 -n1 -I {} sh -c 'gzip {}'",
            "ls | xargs -rI{} echo {}",
            "ls | xargs --replace={} echo {}",
            "ls | /usr/bin/parallel mv {} {.}.md",
            "ls | scalebox run -- gzip {}",
            "ssh far 'find /d -exec rm {} +'",
            "sh -c 'ls | parallel gzip {/}'",
            "echo '{}' > state.json",
            r"printf '{}\n'",
            r#"echo "{\"file\":\"$1\",\"tags\":{}}""#,
            r#"echo '[{}, {"a": {}}]'"#,
            r#"echo "next,$1,{}" >> "$WORK_DIR/sink-tasks.txt""#,
            "curl -d '{}' localhost",
            "scalebox task add --headers {} next",
            "source functions.sh; parse_json '{}' m",
            r#"./fit "$1" --options '{}'"#,
            "H='{}'; ./fit",
            r#"./fit "${2:-{}}" ${#} ${1%.*}"#,
            r#"awk -F, 'NR == 1 {} END { print NR }' "$1""#,
            r#"awk '{}' "$1""#,
            r#"jq '.tags //= {}' "$1""#,
            r#"python3 -c 'import sys; print("{}".format(sys.argv[1]))' "$1""#,
            r#"grep -E 'a{3}[0-9]{1}' "$1" # not {} or {.}"#,
            "python3 - <<'EOF'\nseen = {}  # it's empty\nEOF",
            r"echo \{\} {a,b} {1..3}",
            "f() { echo $1; }; f 'unclosed",
        ] {
            assert_eq!(check_shell_line(line), Ok(()), "{line}");
        }
    }

    #[test]
    fn parallels_placeholders_are_refused_in_either_form() {
        for placeholder in [
            "{.}",
            "{/}",
            "{//}",
            "{/.}",
            "{#}",
            "{%}",
            "{1}",
            "{1.}",
            "{2/}",
            "{2//}",
            "{-1/.}",
            "{..}",
            "{+.}",
            "{##}",
            "{0#}",
            "{%.txt}",
            "{=s/a/b/=}",
        ] {
            let named = |why: String| why.contains(&format!("`{placeholder}`"));
            assert!(check_argv(&argv(&format!("mv {{}} out/{placeholder}.md"))).is_err_and(named), "{placeholder}");
            assert!(check_shell_line(&format!("mv \"$1\" out/{placeholder}.md")).is_err_and(named), "{placeholder}");
        }
        for line in [
            "echo ::: a b",
            "echo :::+ a",
            "echo :::: list",
            "echo ::::+ list",
            "echo {= s/a/b/ =}",
            "echo '{=1 $_=uc =}'",
            "sh -c 'mv {} {.}.md'",
            "awk '{print > \"{.}.out\"}' {}",
        ] {
            assert!(check_argv(&argv(line)).is_err_and(|why| why.contains("GNU parallel's")), "{line}");
        }
        assert!(check_shell_line("find . -exec mv {} {.}.md +").is_err());
    }

    #[test]
    fn other_braces_in_a_list_stay_text() {
        for line in [
            "grep -E 'a{3}|[0-9]{1}|b{1,2}' {}",
            "sh -c 'echo ${#} ${1%.*}' sh {}",
            "awk '{print $1} /x/ {n++} {}' {}",
            "awk -F, '$1' {}",
            r#"curl -d '{"a":{"b":1}}' {}"#,
            r#"python3 -c 'print("{0} {1}".format(1, 2))'"#,
            r"perl -pe 's/(a)/$1$1/' {}",
            "rg -r '$1' '(a)' {}",
            "git show HEAD@{1} a:::b",
            "parallel gzip {.} ::: {}",
            "echo 'costs $1 each' '$10' {}",
        ] {
            assert_eq!(check_run(&Run::Argv(argv(line))), Ok(()), "{line}");
        }
    }

    #[test]
    fn a_dollar_that_no_shell_fills_is_refused_in_a_list() {
        for line in [
            "gzip $1",
            "cp {} out/$1.bak",
            "cp {} '${1%.*}.md'",
            "echo 'got $1'",
            "bash fit.sh $1",
            "awk -f sum.awk $1",
            "awk '{print $1}' $1",
            "sh -c 'gzip \"$1\"'",
            "bash -ec 'gzip \"$1\"' {}",
        ] {
            assert!(check_run(&Run::Argv(argv(line))).is_err_and(|why| why.contains("`$1`")), "{line}");
        }
    }
}
