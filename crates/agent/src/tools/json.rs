//! The text work behind `functions.sh`, so that an image needs no jq.

use anyhow::{Context, bail};
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;

pub const ENTRY: &str = "internal-json";

pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let answer = match words.iter().map(AsRef::as_ref).collect::<Vec<&str>>()[..] {
        ["get", json, name] => member(json, name)?.unwrap_or_default(),
        ["pairs", json] => {
            let members = members(json)?.into_iter().filter(|(name, _)| !name.is_empty());
            let words: Vec<_> = members.flat_map(|(name, value)| [name, text(value)]).collect();
            shlex::try_join(words.iter().map(String::as_str))?
        }
        ["is-object", json] => (json.trim_start().starts_with('{') && members(json).is_ok()).to_string(),
        ["upper", name] => name.to_ascii_uppercase(),
        _ => bail!("{ENTRY} serves functions.sh only"),
    };
    Ok(writeln!(std::io::stdout(), "{answer}")?)
}

fn members(json: &str) -> anyhow::Result<BTreeMap<String, &RawValue>> {
    let json = if json.trim().is_empty() { "{}" } else { json };
    serde_json::from_str(json).context("functions.sh was given no JSON object")
}

/// `a.b` is the member of that name, else `b` inside `a`.
fn member(json: &str, name: &str) -> anyhow::Result<Option<String>> {
    let members = members(json)?;
    let nested = || {
        let (outer, inner) = name.split_once('.')?;
        member(members.get(outer)?.get(), inner).ok()?
    };
    Ok(members.get(name).map(|value| text(value)).or_else(nested))
}

/// A string without its quotes, nothing for null, and anything else as it was written.
fn text(value: &RawValue) -> String {
    serde_json::from_str::<Option<String>>(value.get()).map_or_else(|_| value.get().into(), Option::unwrap_or_default)
}
