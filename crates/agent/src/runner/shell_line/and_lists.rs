//! `a && b`, whose failure in `a` neither `set -e` nor a trap sees.

use super::syntax::{End, LEADING_WORDS, commands};

/// Puts `check` after each such list whose code nothing else looks at. A text whose structure is not certain stays as
/// it is.
pub fn check_and_lists(text: &str, check: &str) -> String {
    let (mut checked, mut copied) = (String::new(), 0);
    // For each compound command that is open, whether its code may be a condition. A function's or a group's may be.
    let mut open = Vec::new();
    let mut is_in_list = false;
    for command in commands(text).unwrap_or_default() {
        let own = text[command.span.clone()].trim_end();
        let mut is_keyword = true;
        for word in own.split_whitespace() {
            match (word, is_keyword) {
                ("if" | "while" | "until" | "for" | "select" | "[[", true) | ("{", _) => open.push(true),
                ("then" | "do" | "elif", true) => open.last_mut().into_iter().for_each(|last| *last = word == "elif"),
                ("fi" | "done" | "}", true) | ("]]", _) => is_in_list |= open.pop().is_some(),
                _ if word.ends_with("(){") => open.push(true),
                _ => {}
            }
            is_keyword = is_keyword && LEADING_WORDS.contains(&word) || word == "{" || word.ends_with("(){");
        }
        if is_in_list && matches!(command.end, End::Line | End::Semicolon) && !open.contains(&true) {
            let end = command.span.end;
            checked += &format!("{}; {check} ", &text[copied..end]);
            copied = end;
        }
        is_in_list = command.end == End::Condition || is_in_list && command.end == End::Pipe;
    }
    checked + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    #[test]
    fn a_list_fails_the_text_unless_it_is_a_condition() {
        for (text, passes) in [
            ("false && :", false),
            (": && false && : | cat # why", false),
            ("false &&\n:; :", false),
            ("false && {\n:\n}", false),
            ("false && if :; then :; fi", false),
            ("if :; then\nfalse && :\n:\nfi", false),
            ("for x in a b; do false && :; :; done", false),
            ("f() { :; }; false && :", false),
            (": && :; false && : || :", true),
            ("if false && :; then :; elif false && :\nthen :; else : && :; fi", true),
            ("while false && :; do :; done", true),
            (": && for x in a\ndo :; done", true),
            ("f() { false && :; }; g(){\nfalse && :\n}; f || g || :", true),
            ("{ false && :; } || :", true),
            (": 'a && b' if {} && : \\\n done", true),
        ] {
            let code = check_and_lists(text, "[ $? = 0 ] || exit 9") + "\n:";
            for shell in ["bash", "sh"] {
                let status = Command::new(shell).args(["-c", &code]).status().unwrap();
                assert_eq!(status.code(), Some(if passes { 0 } else { 9 }), "{shell}: {code}");
            }
        }
    }
}
