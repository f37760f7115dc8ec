//! Recognises GNU parallel's placeholders and lists, of which only `{}` has a meaning here.

use regex::Regex;
use std::sync::LazyLock;

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        // A part of the line or of a column: `{.}`, `{/}`, `{//}`, `{/.}`, `{2.}`, `{-1/}`.
        r"\{(?:-?[0-9]+)?(?:\.|/|//|/\.)\}",
        // The job's number and slot.
        r"\{0?[#%]\}|\{##\}",
        // Those that `--plus` adds for paths: `{+/}`, `{+.}`, `{..}`, `{/..}`, `{%.txt}`.
        r"\{(?:\+/|\+\.{1,3}|\.\.|/\.{2,3}|%%?\.[\w.]+)\}",
        // Perl, in one word or in several.
        r"\{=.*?=\}|^\{=-?[0-9]*$",
        // The first column, where it cannot be a regex's count.
        r"(?:^|/)\{1\}",
    ];
    Regex::new(&forms.join("|")).expect("a valid regex")
});

/// The first placeholder in a word, other than `{}`. What follows a `$` is the shell's, as in `${#}`.
pub(crate) fn find_placeholder(word: &str) -> Option<&str> {
    let found = PLACEHOLDER.find_iter(word).find(|found| !word[..found.start()].ends_with('$'))?;
    Some(found.as_str().trim_start_matches('/'))
}

/// Whether the word starts a list of arguments, or of files that hold them.
pub(crate) fn starts_a_list(word: &str) -> bool {
    matches!(word, ":::" | ":::+" | "::::" | "::::+")
}

/// How a shell that has the line in `$1` writes what the placeholder stands for.
pub(crate) fn shell_form(placeholder: &str) -> &'static str {
    match placeholder.trim_matches(['{', '}', '-']).trim_start_matches(|c: char| c.is_ascii_digit()) {
        "." => "${1%.*}",
        "/" => "${1##*/}",
        "//" => "$(dirname \"$1\")",
        "/." => "$(basename \"${1%.*}\")",
        "#" => "$TASK_ID",
        "%" => "$SLOT_SEQ",
        _ => "$1",
    }
}
