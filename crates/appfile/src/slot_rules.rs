//! A module's `slots`.

use crate::reader::{Reader, is_map};
use crate::report::{Severity, Span};
use crate::yaml::{Entry, Node, Value};
use scalebox_model::{HEAD_HOST, HostPattern, SlotRule};

/// None if no rule is written. The list is empty if every rule has been skipped.
pub(crate) fn read_slot_rules(reader: &mut Reader, node: &Node) -> Option<Vec<SlotRule>> {
    let mut written = Vec::new();
    // `- ${NODES}` is a rule even where the variable is empty.
    let items = if let Value::List(items) = &node.value { items.clone() } else { reader.list(node) };
    for item in items {
        if is_map(&item) {
            // `h0: 4`, which YAML reads as a map.
            for Entry { key, at, node } in reader.map(&item) {
                written.push((at, format!("{key}:{}", reader.text(&node).unwrap_or_default())));
            }
        } else {
            written.extend(reader.text(&item).or(item.as_text()).map(|rule| (item.at, rule.to_owned())));
        }
    }
    (!written.is_empty()).then(|| written.iter().filter_map(|(at, rule)| read_rule(reader, *at, rule)).collect())
}

fn read_rule(reader: &mut Reader, at: Span, rule: &str) -> Option<SlotRule> {
    if rule.split(':').next().is_some_and(|pattern| pattern.trim().is_empty()) {
        reader.add(Severity::Warning, at, format!("the slot rule `{rule}` is skipped, since its pattern is empty"));
        return None;
    }
    reader.check(at, rule.parse().map_err(|cause| format!("`{rule}`: {cause}")))
}

/// The rules of a module with these `written` ones. With none at all it is elastic, unless it `needs_a_slot`.
pub(crate) fn complete(written: Option<Vec<SlotRule>>, on_head: bool, needs_a_slot: bool) -> Vec<SlotRule> {
    let (is_written, mut rules) = (written.is_some(), written.unwrap_or_default());
    if on_head && !rules.iter().any(|rule| rule.pattern == HEAD_HOST) || needs_a_slot && !is_written {
        rules.push(SlotRule::on_head());
    }
    if is_written && rules.is_empty() {
        rules.push(SlotRule { count: 0, ..SlotRule::on_head() });
    }
    rules
}

/// An elastic module, which has no rules, may run anywhere.
pub(crate) fn may_be_on_head(rules: &[SlotRule]) -> bool {
    let takes_head = |rule: &SlotRule| HostPattern::new(&rule.pattern).is_ok_and(|pattern| pattern.matches(HEAD_HOST));
    rules.is_empty() || rules.iter().any(|rule| rule.count > 0 && takes_head(rule))
}
