//! Finding tasks by their bodies and fields.

use crate::Fields;
use serde::{Deserialize, Serialize};

const WILDCARD: u8 = b'*';

/// Each pattern must match a whole value. In it, `*` stands for any text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskSearch {
    pub body: Option<Vec<u8>>,
    pub fields: Vec<(String, String)>,
}

impl TaskSearch {
    pub fn is_empty(&self) -> bool {
        self.body.is_none() && self.fields.is_empty()
    }

    /// The only body that matches, if there is just one.
    pub fn exact_body(&self) -> Option<&[u8]> {
        self.body.as_deref().filter(|pattern| !pattern.contains(&WILDCARD))
    }

    pub fn finds(&self, body: &[u8], fields: &Fields) -> bool {
        let has_field = |(name, pattern): &(String, String)| {
            fields.get(name).is_some_and(|value| matches(pattern.as_bytes(), value.as_bytes()))
        };
        self.body.as_ref().is_none_or(|pattern| matches(pattern, body)) && self.fields.iter().all(has_field)
    }
}

/// As in `lane=1 sample=s1`.
pub fn describe_fields(fields: &Fields) -> String {
    fields.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

fn matches(pattern: &[u8], text: &[u8]) -> bool {
    let mut parts = pattern.split(|byte| *byte == WILDCARD);
    let Some(rest) = text.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(end) = parts.next_back() else { return rest.is_empty() };
    let Some(mut rest) = rest.strip_suffix(end) else { return false };
    for part in parts.filter(|part| !part.is_empty()) {
        let Some(at) = rest.windows(part.len()).position(|window| window == part) else { return false };
        rest = &rest[at + part.len()..];
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_the_whole_text() {
        let found = |pattern: &str| {
            let texts = ["a", "aa", "a.fq", "in/a.fq", "a*"].into_iter();
            texts.filter(|text| matches(pattern.as_bytes(), text.as_bytes())).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            ["a", "a*a", "*.fq", "*a*f*", "a.*"].map(found),
            ["a", "aa", "a.fq in/a.fq", "a.fq in/a.fq", "a.fq"]
        );
        assert_eq!(found("**"), "a aa a.fq in/a.fq a*");
    }
}
