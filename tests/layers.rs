//! A crate's top-level modules are layers: each may use only those that come before it.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::fs;
use std::path::{Path, PathBuf};

#[test]
fn the_agent_has_layers() {
    assert_layers(
        "crates/agent/src",
        "any_path events hash log options files processes cores attributes cgroups discovery sample memory container reuse wire \
         copies gates builtin tools machine slot_dir launch runner host",
    );
}

#[test]
fn the_engine_has_layers() {
    assert_layers("crates/engine/src", "state feasibility policy ops api engine");
}

/// Rust's privacy keeps the state's fields to its own layer. These are the rules that privacy cannot express.
#[test]
fn only_the_engines_upper_layers_change_its_state() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/engine/src");
    let count = |layer: &str, text: &str| -> usize {
        rust_files(&src.join(layer)).iter().map(|file| fs::read_to_string(file).unwrap().matches(text).count()).sum()
    };
    assert_eq!(count("feasibility", "&mut State") + count("policy", "&mut State"), 0);
    assert_eq!(count("", "impl State"), count("state", "impl State"));
    assert!((1..=3).contains(&count("", "impl Engine")));
}

/// `layers` names every top-level module, lowest first. The crate's root is above them all, so a module must name what
/// it uses by that item's own module, and not by a re-export in `lib.rs`.
fn assert_layers(src: &str, layers: &str) {
    let (src, layers) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(src), Vec::from_iter(layers.split_whitespace()));
    let mut faults = Vec::new();
    for file in rust_files(&src).into_iter().filter(|file| *file != src.join("lib.rs")) {
        let module = file.strip_prefix(&src).unwrap().with_extension("");
        let module: Vec<_> = module.iter().map(|part| part.to_str().unwrap()).filter(|part| *part != "mod").collect();
        let Some(rank) = layers.iter().position(|layer| *layer == module[0]) else {
            panic!("`{}` is missing from the layers of {}", module[0], src.display());
        };
        for used in root_names(fs::read_to_string(&file).unwrap().parse().unwrap(), module.len()) {
            if !layers[..=rank].contains(&used.as_str()) {
                faults.push(format!("{} uses crate::{used}, which is no layer below `{}`", file.display(), module[0]));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| rust_files(&entry.unwrap().path())).collect();
    }
    if path.extension() == Some("rs".as_ref()) { vec![path.into()] } else { Vec::new() }
}

/// The names that the code looks up in the crate's root. `depth` is how many `super`s lead there from its module.
fn root_names(code: TokenStream, depth: usize) -> Vec<String> {
    let (tokens, mut names) = (Vec::from_iter(code), Vec::new());
    let is = |at: usize, word: &str| matches!(&tokens[at], TokenTree::Ident(ident) if ident == word);
    let mut supers = 0;
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Punct(colon) if colon.as_char() == ':' => continue,
            TokenTree::Group(group) if at >= 2 && is(at - 2, "mod") => {
                names.extend(root_names(group.stream(), depth + 1))
            }
            TokenTree::Group(group) => names.extend(root_names(group.stream(), depth.saturating_sub(supers))),
            _ => {}
        }
        supers = if is(at, "super") { supers + 1 } else { 0 };
        if is(at, "crate") || is(at, "super") && supers == depth {
            names.extend(tokens.get(at + 3).map(first_segments).unwrap_or_default());
        }
    }
    names
}

/// `a` for the token `a`, and `a` and `c` for `{a::b, c}`.
fn first_segments(token: &TokenTree) -> Vec<String> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
            let tokens = Vec::from_iter(group.stream());
            tokens.split(|token| token.to_string() == ",").filter_map(<[_]>::first).flat_map(first_segments).collect()
        }
        name => vec![name.to_string()],
    }
}

#[test]
fn every_way_to_the_root_is_found() {
    let code = r#"
        use crate::{a::{x, y}, b};
        use super::{sibling, super::c};
        // crate::comment
        pub(crate) fn f() { super::super::d::g("crate::text"); m!(crate::e); }
        mod tests { use super::super::sibling; use super::super::super::*; }
    "#;
    assert_eq!(root_names(code.parse().unwrap(), 2), ["a", "b", "c", "d", "e", "*"]);
}
