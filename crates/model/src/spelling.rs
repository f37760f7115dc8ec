//! Tells a mistyped name from one that a user has made up on purpose.

/// Two edits turn a name that is shorter than this into many ordinary words.
const SHORT_NAME_CHARS: usize = 5;

/// The closest of `known` for which `name` is probably a slip. None if `name` is itself known.
///
/// A slip is within two edits: a letter added, dropped or replaced, or two neighbours swapped. Case, and `-` for `_`,
/// are not counted.
pub fn near_miss<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let known: Vec<_> = known.into_iter().collect();
    if known.contains(&name) {
        return None;
    }
    let name = normalise(name);
    let slips = known.into_iter().filter_map(|meant| Some((edits_of_slip(&name, &normalise(meant))?, meant)));
    slips.min_by_key(|(edits, _)| *edits).map(|(_, meant)| meant)
}

fn normalise(name: &str) -> Vec<char> {
    name.to_lowercase().replace('-', "_").chars().collect()
}

fn edits_of_slip(name: &[char], meant: &[char]) -> Option<usize> {
    let is_short = meant.len() < SHORT_NAME_CHARS;
    let most_edits = if is_short { 1 } else { 2 };
    if name.len().abs_diff(meant.len()) > most_edits {
        return None;
    }
    // `tpu` is not `cpu`, and `min` is not `pin`.
    let rhymes = is_short && name.get(1..) == meant.get(1..);
    // `stage2` is not `stage1`.
    let letters = |word: &[char]| word.iter().copied().filter(|c| !c.is_ascii_digit()).collect::<String>();
    let is_renumbered = meant.iter().any(char::is_ascii_digit) && letters(name) == letters(meant);
    let edits = strsim::generic_damerau_levenshtein(name, meant);
    (edits == 0 || edits <= most_edits && !rhymes && !is_renumbered).then_some(edits)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: [&str; 6] = ["retry_rules", "rerun", "pin", "cpu", "gpu", "stage1"];

    #[test]
    fn a_slip_finds_the_name_that_was_meant() {
        for (name, meant) in [
            ("retry_rule", "retry_rules"),
            ("retyr_rule", "retry_rules"),
            ("Retry-Rule", "retry_rules"),
            ("re_run", "rerun"),
            ("pinn", "pin"),
            ("gup", "gpu"),
            ("GPU", "gpu"),
            ("stag1", "stage1"),
        ] {
            assert_eq!(near_miss(name, KNOWN), Some(meant), "{name}");
        }
    }

    #[test]
    fn other_names_are_no_slips() {
        for name in ["gpu", "retry_rules", "retry_limit", "tpu", "min", "n", "pool", "ip", "stage2", ""] {
            assert_eq!(near_miss(name, KNOWN), None, "{name}");
        }
    }
}
