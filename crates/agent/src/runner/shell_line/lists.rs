//! `"${inputs[@]}"` and its like. The values reach the shell as quoted assignments, and never as part of the user's line.

use regex::{Captures, Regex};
use scalebox_model::check_field_name;

/// Holds the assignments, or the command that reads them from a file.
pub const LISTS_VARIABLE: &str = "SCALEBOX_LISTS";

/// The lists that one shell line names.
pub struct ShellLists {
    names: Vec<String>,
    /// A shell with no arrays gets a variable for each value, and these uses of the lists are written out.
    uses: Option<Regex>,
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl ShellLists {
    /// None if the line names none of these lists.
    pub fn find(line: &str, lists: impl Iterator<Item = String>, has_arrays: bool) -> Option<Self> {
        let is_variable = |name: &String| check_field_name(&format!("{name}_")).is_ok();
        let names = Vec::from_iter(lists.filter(is_variable).filter(|name| super::syntax::has_word(line, name)));
        let uses = || {
            Regex::new(&format!(r#"("?)\$\{{(#?)({})\[([@*]|[0-9]+)\]\}}("?)"#, names.join("|")))
                .expect("a valid regex")
        };
        (!names.is_empty()).then(|| Self { uses: (!has_arrays).then(uses), names: names.clone() })
    }

    pub fn assignments<'a>(&self, values_of: impl Fn(&str) -> &'a [String]) -> String {
        let mut text = format!("unset {LISTS_VARIABLE}");
        for name in &self.names {
            let values = values_of(name).iter().map(|value| quoted(value));
            if self.uses.is_none() {
                text += &format!("; {name}=({})", Vec::from_iter(values).join(" "));
            } else {
                text.extend(values.enumerate().map(|(number, value)| format!("; _{name}_{number}={value}")));
                text += &format!("; {name}=${{_{name}_0-}}");
            }
        }
        text
    }

    /// The text for `-c`. It keeps its line numbers, and a lone command can still replace the shell.
    pub fn code<'a>(&self, code: &str, values_of: impl Fn(&str) -> &'a [String]) -> String {
        let written_out = |found: &Captures| {
            let (opening, name, closing, count) = (&found[1], &found[3], &found[5], values_of(&found[3]).len());
            let is_quoted =
                code[..found.get(1).map_or(0, |quote| quote.end())].replace("\\\"", "").matches('"').count() % 2 == 1;
            let all =
                |separator| Vec::from_iter((0..count).map(|number| format!("${{_{name}_{number}}}"))).join(separator);
            let text = match (&found[2], &found[4]) {
                ("#", "@" | "*") => count.to_string(),
                ("", "@") if count == 0 && is_quoted && [opening, closing] == ["\"", "\""] => return String::new(),
                ("", "@") if is_quoted => all("\" \""),
                ("", "@" | "*") => all(" "),
                (length, number) => format!("${{{length}_{name}_{number}}}"),
            };
            format!("{opening}{text}{closing}")
        };
        let code = self.uses.as_ref().map_or(code.into(), |uses| uses.replace_all(code, written_out));
        format!("eval \"${LISTS_VARIABLE}\"{} {code}", if code.starts_with("set -e") { " &&" } else { ";" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    #[test]
    fn values_stay_text_with_and_without_arrays() {
        let line = r#"printf '<%s>' "${parts[@]}" "${none[@]}" "${#parts[@]}" "-${parts[1]}" "$parts" "a ${parts[*]}""#;
        let parts = ["it's $(id)", "b\nc"].map(String::from);
        let values_of = |name: &str| if name == "parts" { &parts[..] } else { &[] };
        for (shell, has_arrays) in [("bash", true), ("sh", false)] {
            let lists =
                ShellLists::find(line, ["parts", "none", "unused"].map(String::from).into_iter(), has_arrays).unwrap();
            let mut command = Command::new(shell);
            command.args(["-c", &lists.code(line, values_of)]).env(LISTS_VARIABLE, lists.assignments(values_of));
            let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
            assert_eq!(printed, "<it's $(id)><b\nc><2><-b\nc><it's $(id)><a it's $(id) b\nc>", "{shell}");
        }
    }
}
