//! Slot expressions: `(( … ))` in a text, worked out when a slot starts.

use std::collections::BTreeMap;
use std::ops::Range;

const MOST_NESTING: usize = 32;

/// What the expressions of one slot can name.
#[derive(Clone, Copy, Debug)]
pub struct SlotValues<'a> {
    /// The slot's number on its host.
    pub seq: u32,
    pub globals: &'a BTreeMap<String, String>,
    pub parameters: &'a BTreeMap<String, String>,
    /// The slot's devices, split by commas.
    pub gpu: &'a str,
}

/// Finds every error that does not depend on the slot.
pub fn check_expressions(text: &str) -> Result<(), String> {
    substitute(text, &mut |_| Ok(None)).map(drop)
}

/// The globals that `text` names, each once, in name order.
pub fn expression_globals(text: &str) -> Vec<String> {
    names_in(text, |name| if let Name::Global(global) = name { Some(global) } else { None })
}

/// The same for the parameters of `@p:NAME`.
pub fn expression_parameters(text: &str) -> Vec<String> {
    names_in(text, |name| if let Name::Parameter(parameter) = name { Some(parameter) } else { None })
}

fn names_in(text: &str, select: fn(Name<'_>) -> Option<&str>) -> Vec<String> {
    let mut names = std::collections::BTreeSet::new();
    let _ = substitute(text, &mut |name| {
        names.extend(select(name).map(String::from));
        Ok(None)
    });
    names.into_iter().collect()
}

pub fn has_expressions(text: &str) -> bool {
    !find_expressions(text).is_ok_and(|found| found.is_empty())
}

pub fn expand_expressions(text: &str, slot: &SlotValues) -> Result<String, String> {
    substitute(text, &mut |name| {
        let value = match name {
            Name::Seq => slot.seq.to_string(),
            Name::Gpu => slot.gpu.to_owned(),
            Name::Global(name) => slot.globals.get(name).ok_or(format!("the global `{name}` is not set"))?.clone(),
            Name::Parameter(name) => {
                slot.parameters.get(name).ok_or(format!("the slot has no parameter `{name}`"))?.clone()
            }
        };
        Ok(Some(value))
    })
}

#[derive(Clone, Copy)]
enum Name<'a> {
    Seq,
    Gpu,
    Global(&'a str),
    Parameter(&'a str),
}

impl<'a> Name<'a> {
    fn of(word: &'a str) -> Option<Self> {
        match word.split_once(':') {
            Some((_, "")) => None,
            Some(("@v" | "$v", name)) => Some(Self::Global(name)),
            Some(("@p" | "$p", name)) => Some(Self::Parameter(name)),
            _ if matches!(word, "@seq" | "@i" | "n") => Some(Self::Seq),
            _ => (word == "@gpu").then_some(Self::Gpu),
        }
    }
}

/// Gives a name's text, or None while there is no slot to ask.
type Lookup<'a> = dyn FnMut(Name) -> Result<Option<String>, String> + 'a;

fn substitute(text: &str, lookup: &mut Lookup) -> Result<String, String> {
    let (mut result, mut copied) = (String::new(), 0);
    for found in find_expressions(text)? {
        let value = evaluate(text[found.start + 2..found.end - 2].trim(), lookup)
            .map_err(|cause| format!("in `{}`: {cause}", excerpt(&text[found.clone()])))?;
        result += &text[copied..found.start];
        result += &value.unwrap_or_default();
        copied = found.end;
    }
    Ok(result + &text[copied..])
}

fn excerpt(text: &str) -> String {
    text.char_indices().nth(60).map_or_else(|| text.to_owned(), |(cut, _)| format!("{}…", &text[..cut]))
}

/// The expressions with their brackets. The shell's `$(( ))` and regexes such as `((a|b)c)` are none.
fn find_expressions(text: &str) -> Result<Vec<Range<usize>>, String> {
    let (mut open, mut closing) = (Vec::new(), BTreeMap::new());
    for (at, bracket) in text.match_indices(['(', ')']) {
        if bracket == "(" {
            open.push(at);
        } else if let Some(start) = open.pop() {
            closing.insert(start, at);
        }
    }
    let (mut found, mut from) = (Vec::new(), 0);
    while let Some(start) = text[from..].find("((").map(|offset| from + offset) {
        let (outer, inner) = (closing.get(&start), closing.get(&(start + 1)));
        from = match (outer, inner) {
            _ if text[..start].ends_with('$') => outer.map_or(start + 2, |end| end + 1),
            (Some(&end), Some(&inner)) if end == inner + 1 => {
                let content = &text[start..end];
                let is_other_language = content.contains([';', '=', ',', '|', '\\', '[', '<', '>', '"', '\'']);
                if !is_other_language || content.contains('@') || content.contains("$v:") {
                    found.push(start..end + 1);
                }
                end + 1
            }
            _ if ["@", "$v:"].iter().any(|sign| text[start + 2..].trim_start().starts_with(sign)) => {
                return Err(format!("`{}` has no matching `))`", excerpt(&text[start..])));
            }
            _ => start + 1,
        };
    }
    Ok(found)
}

fn evaluate(source: &str, lookup: &mut Lookup) -> Result<Option<String>, String> {
    // A name that stands alone is text, and may hold `-` and `/`.
    let is_one_word = !source.chars().skip(1).any(|c| c.is_whitespace() || "+*%()@$".contains(c));
    if let Some(name) = Name::of(source).filter(|_| is_one_word) {
        return lookup(name);
    }
    let mut arithmetic = Arithmetic { rest: source, lookup };
    let value = arithmetic.sum(0)?;
    match arithmetic.rest.trim_start() {
        "" => Ok(value.map(|number| number.to_string())),
        rest => Err(format!("expected one of `+ - * / %` before `{}`", excerpt(rest))),
    }
}

/// A number, unless it depends on a slot that is not known yet.
type Number = Result<Option<i64>, String>;

struct Arithmetic<'a, 'b> {
    rest: &'a str,
    lookup: &'a mut Lookup<'b>,
}

impl Arithmetic<'_, '_> {
    fn take(&mut self, signs: &str) -> Option<char> {
        let rest = self.rest.trim_start();
        let sign = rest.chars().next().filter(|&next| signs.contains(next))?;
        self.rest = &rest[1..];
        Some(sign)
    }

    fn sum(&mut self, depth: usize) -> Number {
        let mut value = self.product(depth)?;
        while let Some(operator) = self.take("+-") {
            value = apply(value, operator, self.product(depth)?)?;
        }
        Ok(value)
    }

    fn product(&mut self, depth: usize) -> Number {
        let mut value = self.operand(depth)?;
        while let Some(operator) = self.take("*/%") {
            value = apply(value, operator, self.operand(depth)?)?;
        }
        Ok(value)
    }

    fn operand(&mut self, depth: usize) -> Number {
        if depth > MOST_NESTING {
            return Err(format!("it is nested past the limit of {MOST_NESTING}"));
        }
        match self.take("(-") {
            Some('-') => apply(Some(0), '-', self.operand(depth + 1)?),
            Some(_) => {
                let value = self.sum(depth + 1)?;
                self.take(")").map(|_| value).ok_or_else(|| "expected an operator or `)`".into())
            }
            None => self.word(),
        }
    }

    fn word(&mut self) -> Number {
        let rest = self.rest.trim_start();
        let length = rest.find(|c: char| c.is_whitespace() || "+-*/%()".contains(c)).unwrap_or(rest.len());
        let word;
        (word, self.rest) = rest.split_at(length);
        let integer =
            |text: &str| text.trim().parse().map_err(|_| format!("`{}` is not a 64-bit integer", excerpt(text)));
        match Name::of(word) {
            Some(name) => (self.lookup)(name)?.as_deref().map(integer).transpose(),
            None if word.is_empty() => Err("a number or a name is missing".into()),
            None if word.starts_with(|c: char| c.is_ascii_digit()) => integer(word).map(Some),
            None => Err(format!("`{}` is not one of @seq, @i, n, @gpu, @v:NAME and @p:NAME", excerpt(word))),
        }
    }
}

fn apply(left: Option<i64>, operator: char, right: Option<i64>) -> Number {
    if right == Some(0) && matches!(operator, '/' | '%') {
        return Err("division by zero".into());
    }
    let (Some(left), Some(right)) = (left, right) else { return Ok(None) };
    let value = match operator {
        '+' => left.checked_add(right),
        '-' => left.checked_sub(right),
        '*' => left.checked_mul(right),
        '/' => left.checked_div(right),
        _ => left.checked_rem(right),
    };
    value.map(Some).ok_or_else(|| "the result does not fit in 64 bits".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    fn expand(text: &str) -> Result<String, String> {
        let map = |pairs: &[(&str, &str)]| pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let globals = map(&[("version", "007"), ("a/b-c", "((n))")]);
        expand_expressions(text, &SlotValues { seq: 3, globals: &globals, parameters: &map(&[("p", "x")]), gpu: "2,3" })
    }

    #[test]
    fn works_out_numbers_and_texts() {
        for (text, expected) in [
            ("((@seq*5+11))", "26"),
            ("card((@i%2)) renderD((n%2+128))", "card1 renderD129"),
            ("(((n + 1) * -2))", "-8"),
            ("((2*(n-1)))", "4"),
            ("f(((7-n-1)/2))", "f1"),
            ("image:(($v:version))", "image:007"),
            ("(( @v:version + 1 ))", "8"),
            ("((@v:a/b-c))", "((n))"),
            ("((@p:p))=((@gpu))", "x=2,3"),
            ("$(echo ((@seq)))", "$(echo 3)"),
        ] {
            assert_eq!(check_expressions(text), Ok(()), "{text}");
            assert_eq!(expand(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn leaves_other_languages_alone() {
        for text in ["$((n+1))", "$(( ((a+1)) * 2 ))", r"^((\d+)_(\d+))$", "((a|b))", "for ((i=0;i<3;i++))", "(("] {
            assert_eq!(expand(text).as_deref(), Ok(text));
            assert!(!has_expressions(text));
        }
    }

    #[test]
    fn names_the_cause() {
        let deep = format!("{}1{}", "(".repeat(50_000), ")".repeat(50_000));
        for (text, cause) in [
            ("((@seq*))", "missing"),
            ("((@seq+1)", "no matching"),
            ("((@sq))", "`@sq` is not one of"),
            ("((n n))", "expected one of"),
            ("((n/0))", "division by zero"),
            ("((9223372036854775807+1))", "64 bits"),
            (&deep, "limit of 32"),
        ] {
            assert!(check_expressions(text).unwrap_err().contains(cause), "{cause}");
        }
        assert!(expand("((1/(n-3)))").unwrap_err().contains("division by zero"));
        assert!(expand("((@v:other))").unwrap_err().contains("global `other`"));
    }

    #[test]
    fn lists_globals_once() {
        assert_eq!(expression_globals("((@v:b)) (($v:a*2+@v:b)) $((@v:c))"), ["a", "b"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn arithmetic_agrees_with_rust(a in -99_i64..99, b in 1_i64..99, c in 1_i64..99) {
            prop_assert_eq!(expand(&format!("(({a}-n*({b}+{a})/{c}%{b}))")), Ok((a - 3 * (b + a) / c % b).to_string()));
        }

        #[test]
        fn what_expands_also_passes_the_check(text in r"(\(\(|\)\)|[()n09+*/%$ 数-]|@seq|@v:version){0,12}") {
            prop_assert!(expand(&text).is_err() || check_expressions(&text).is_ok());
        }
    }
}
