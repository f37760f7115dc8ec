//! What each module's command names: the words that may be files, and the variables.

use crate::scripts::{HOOKS, script_text};
use crate::shell::commands;
use regex::Regex;
use scalebox_model::{AppSpec, KeySources, Launch, Run, has_script_name};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

/// How deep a quoted word is searched for words of its own, as in `ssh far "sh -c 'python fit.py'"`.
const MOST_NESTING: usize = 3;
/// The longest path that Linux opens.
const LONGEST_WORD: usize = 4_095;

pub(super) fn variables_in(text: &str) -> impl Iterator<Item = String> {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$(?:\{[#!]?)?([A-Za-z_][A-Za-z0-9_]*)").expect("a valid regex"));
    NAME.captures_iter(text).map(|found| found[1].to_owned())
}

/// Those in `$(( … ))` need no dollar.
fn variables_in_sums(text: &str) -> impl Iterator<Item = String> {
    let sums = text.split("((").skip(1).filter_map(|rest| Some(rest.split_once("))")?.0));
    let words = sums.flat_map(|sum| sum.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    words.filter(|word| word.starts_with(|c: char| !c.is_ascii_digit())).map(String::from)
}

pub(super) fn add(app: &mut AppSpec, dir: &Path) {
    if app.modules.iter().any(|module| !module.launch.files.outputs.is_empty()) {
        for module in app.modules.iter_mut().filter(|module| module.service.is_none()) {
            module.launch.files.key = Some(KeySources { gang: module.needs.gang, ..sources(&module.launch, dir) });
        }
    }
}

fn sources(launch: &Launch, dir: &Path) -> KeySources {
    let mut words = BTreeSet::new();
    let mut text = match &launch.run {
        Some(Run::Shell(line)) => {
            add_line(line, 0, &mut words);
            line.clone()
        }
        Some(Run::Argv(argv)) => {
            argv.iter().for_each(|word| add_word(word, 0, &mut words));
            argv.join("\n")
        }
        None => {
            launch.code.as_ref().map(|code| script_text(&Path::new(&code.path).join(HOOKS[0].0))).unwrap_or_default()
        }
    };
    if let Some(activate) = &launch.activate {
        add_line(activate, 0, &mut words);
        text = format!("{activate}\n{text}");
    }
    launch.environments.iter().for_each(|(_, value)| add_word(value, MOST_NESTING, &mut words));
    let code = launch.code.iter().flat_map(|code| Path::new(&code.path).read_dir().into_iter().flatten().flatten());
    let files = words.iter().map(|word| dir.join(word)).chain(code.map(|entry| entry.path()));
    let scripts =
        files.filter(|path| has_script_name(path) || path.extension().is_none()).map(|path| script_text(&path));
    let reads_members = !launch.files.followed.is_empty()
        && (launch.resident.is_some() || scripts.chain([text.clone()]).any(|text| text.contains("gathered")));
    let variables: BTreeSet<_> = variables_in(&text).chain(variables_in_sums(&text)).collect();
    KeySources {
        words: words.into_iter().collect(),
        variables: variables.into_iter().collect(),
        reads_members,
        gang: None,
    }
}

fn add_line(line: &str, depth: usize, words: &mut BTreeSet<String>) {
    for word in commands(line).iter().flatten().filter(|word| !word.is_written) {
        add_word(&word.text.replace("\\ ", " "), depth, words);
    }
}

fn add_word(word: &str, depth: usize, words: &mut BTreeSet<String>) {
    let value = word.split_once('=').map(|(_, value)| value);
    let may_be_a_path = |word: &&str| !word.is_empty() && word.len() <= LONGEST_WORD && !word.contains('\n');
    words.extend([word].into_iter().chain(value).filter(may_be_a_path).map(String::from));
    if depth < MOST_NESTING && word.contains([' ', '(']) {
        add_line(word, depth + 1, words);
    }
}
