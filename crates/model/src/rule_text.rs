//! Retry rules, failure limits and slot rules as users write them.

use crate::{HostPattern, MaxFailures, RetryRule, RetryRules, SlotRule, limits};
use std::str::FromStr;

/// `CODE[:RETRIES]`, where the code may be `*`.
impl FromStr for RetryRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (code, retries) = text.split_once(':').unwrap_or((text, "1"));
        let bad = |cause| format!("`{text}` is not a retry rule, CODE[:RETRIES]: {cause}");
        let code = match (code.trim(), code.trim().parse()) {
            ("*", _) => None,
            (_, Ok(code @ 1..=255)) => Some(code),
            _ => return Err(bad("the code must be `*` or from 1 to 255")),
        };
        Ok(Self { code, retries: retries.trim().parse().map_err(|_| bad("the retries must be a whole number"))? })
    }
}

/// `['91','92:3']`, or just `91,92:3`.
impl FromStr for RetryRules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let mut rules = Vec::<RetryRule>::new();
        for item in list.split(',').map(|item| item.trim().trim_matches(['\'', '"'])).filter(|item| !item.is_empty()) {
            let rule: RetryRule = item.parse()?;
            if rules.iter().any(|earlier| earlier.code == rule.code) {
                return Err(format!("`{item}` is a second retry rule for the same code"));
            }
            rules.push(rule);
        }
        Ok(Self(rules))
    }
}

/// `N` or `N%`.
impl FromStr for MaxFailures {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let limit = match text.trim().strip_suffix('%') {
            Some(share) => share.trim().parse().ok().filter(|&share| share > 0.0 && share <= 100.0).map(Self::Percent),
            None => text.trim().parse().ok().filter(|&count| count > 0).map(Self::Count),
        };
        limit.ok_or_else(|| format!("`{text}` is neither a count from 1 nor a share above 0% and up to 100%"))
    }
}

/// `PATTERN[:COUNT[:GROUP_PREFIX]]`.
impl FromStr for SlotRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = |cause: &str| format!("not a slot rule, PATTERN[:COUNT[:GROUP_PREFIX]]: {cause}");
        let (pattern, rest) = text.split_at(pattern_length(text));
        let pattern = pattern.trim();
        if pattern.is_empty() {
            return Err(bad("the pattern is empty"));
        }
        HostPattern::new(pattern).map_err(|cause| bad(&cause))?;
        let mut fields = rest.split(':').skip(1).map(|field| Some(field.trim()).filter(|field| !field.is_empty()));
        let count = fields.next().flatten().unwrap_or("1");
        let count = match count.parse::<u64>() {
            Ok(count) if count <= limits::SLOTS_PER_RULE.into() => count as u32,
            Ok(_) => return Err(format!("{count} slots are past the limit of {}", limits::SLOTS_PER_RULE)),
            Err(_) => return Err(bad(&format!("the count `{count}` is not a whole number"))),
        };
        let group_prefix = fields.next().flatten().map(String::from);
        match fields.next() {
            None => Ok(Self { pattern: pattern.into(), count, group_prefix }),
            Some(_) => Err(bad("it has more than three fields")),
        }
    }
}

/// Up to the first colon that is no part of a regex's `(?:…)` or `[[:digit:]]`.
fn pattern_length(rule: &str) -> usize {
    let (mut depth, mut escaped) = (0_usize, false);
    for (at, c) in rule.char_indices() {
        match c {
            _ if std::mem::take(&mut escaped) => {}
            '\\' => escaped = true,
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            ':' if depth == 0 => return at,
            _ => {}
        }
    }
    rule.len()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    #[test]
    fn reads_retry_rules() {
        let rule = |code, retries| RetryRule { code, retries };
        let expected = RetryRules(vec![rule(None, 2), rule(Some(91), 1), rule(Some(92), 3)]);
        for text in ["['*:2','91','92:3']", r#"["*:2", 91, "92:3"]"#, "*:2,91,92:3"] {
            assert_eq!(text.parse(), Ok(expected.clone()));
        }
        assert_eq!("[]".parse(), Ok(RetryRules::default()));
        for text in ["0", "256", "x", "91:", "91:-1", "91:2:3", "91,91:2", "['91'"] {
            assert!(text.parse::<RetryRules>().is_err(), "{text}");
        }
    }

    #[test]
    fn reads_failure_limits() {
        assert_eq!("3".parse(), Ok(MaxFailures::Count(3)));
        assert_eq!("2.5%".parse(), Ok(MaxFailures::Percent(2.5)));
        for text in ["0", "0%", "101%", "NaN%", "1.5", ""] {
            assert!(text.parse::<MaxFailures>().is_err(), "{text}");
        }
    }

    #[test]
    fn refuses_bad_slot_rules() {
        assert_eq!("h0".parse(), Ok(SlotRule::on_head()));
        for text in ["", ":2", "h0:x", "h0:-1", "h0:4097", "n[:2", "a:1:b:c"] {
            assert!(text.parse::<SlotRule>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_pattern_keeps_its_colons_and_braces(
            pattern in r"(n-|\(\?:a\|b\)|\[\[:digit:\]\]|x\{1,2\}|\\\(){1,4}",
            count in 0..=limits::SLOTS_PER_RULE,
            group_prefix in prop::option::of("[a-z]{1,3}"),
        ) {
            let text = format!("{pattern}:{count}:{}", group_prefix.as_deref().unwrap_or_default());
            prop_assert_eq!(text.parse(), Ok(SlotRule { pattern, count, group_prefix }));
        }
    }
}
