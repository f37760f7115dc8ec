//! Which row is the header, below any titles and notes.

use crate::Row;

#[derive(Clone, Copy)]
pub enum Header<'a> {
    /// The first row with this heading.
    With(&'a str),
    /// Any headings may do. These are the field names that the caller expects among them.
    Likely(&'a [String]),
}

/// `Sample ID` is `sample_id`.
pub fn field_name(heading: &str) -> String {
    heading.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' }).collect()
}

impl Header<'_> {
    pub(crate) fn matches(self, row: &Row) -> usize {
        match self {
            Self::With(heading) => usize::from(row.filled().any(|text| text.eq_ignore_ascii_case(heading))),
            Self::Likely(names) => row.filled().filter(|text| names.contains(&field_name(text))).count(),
        }
    }

    /// A row is passed over only if it cannot be data, so that no row is lost in silence.
    pub(crate) fn find(self, top: &[Row]) -> Option<usize> {
        if let Self::With(_) = self {
            return top.iter().position(|row| self.matches(row) > 0);
        }
        let width = |at: usize| top[at].filled().count();
        let mut candidates = (0..top.len()).filter(|at| width(*at) > 0);
        let first = candidates.clone().next()?;
        let is_set_off =
            |at: usize| top.get(at + 1).is_some_and(|next| next.line > top[at].line + 1 || width(at + 1) == 0);
        let is_prose = |at: usize| top[at].filled().all(|text| text.contains(' ') || text.starts_with(['#', '`']));
        let is_title_of = |header: usize, at: usize| {
            self.matches(&top[at]) < self.matches(&top[header]).max(1)
                && (width(at) < width(header) || is_set_off(at) || is_prose(at))
        };
        let has_only_titles_above = |at: &usize| (first..*at).all(|above| is_title_of(*at, above));
        let named = candidates.clone().filter(|at| self.matches(&top[*at]) > 0).filter(has_only_titles_above);
        let best = named.max_by_key(|at| self.matches(&top[*at]));
        best.or_else(|| candidates.find(|at| width(*at) > 1)).or(Some(first))
    }
}

impl std::fmt::Display for Header<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::With(heading) => write!(f, "header row with a `{heading}` column"),
            Self::Likely(_) => f.write_str("header row"),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Header, Sheet};

    fn read(text: &str, expected: &str) -> (String, usize) {
        let expected: Vec<_> = expected.split_whitespace().map(String::from).collect();
        let sheet = Sheet::parse("t".into(), text, Header::Likely(&expected)).unwrap();
        (sheet.columns.join("|"), sheet.rows.len())
    }

    #[test]
    fn titles_are_passed_over_whatever_the_delimiter() {
        for title in ["", "Samples\n", "Samples, batch 3\n\n", "sample\n", "# made on Monday\n;;\n", "sep=;\n"] {
            let text = format!("{title}Sample;Lane No;r1\na;1;x\nb;2;\n");
            assert_eq!(read(&text, "sample lane_no"), ("sample|lane no|r1".into(), 2), "{title}");
        }
        assert_eq!(read("Samples\na\tb\n1\t2\n", ""), ("a|b".into(), 1));
        assert_eq!(read("My samples\nid\na\n", "id"), ("id".into(), 1));
    }

    #[test]
    fn a_row_of_data_is_not_taken_for_the_header() {
        assert_eq!(read("id\na\nx\nb\n", "x"), ("id".into(), 3));
        assert_eq!(read("id,kind\na,x\nb,y\n", "x"), ("id|kind".into(), 2));
        assert_eq!(read("who\nDoe, J\nRoe, R\n", "who"), ("who".into(), 2));
    }
}
