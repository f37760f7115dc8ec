//! A CSV or TSV file as spreadsheets save it, read into a header and rows that know their place.

mod header;

pub use header::{Header, field_name};

use anyhow::{Context, Result, anyhow, bail};
use scalebox_model::Amount;
use std::path::Path;

const FILE_BYTES: u64 = 256 << 20;
const COLUMNS: usize = 256;
/// The header is looked for this far down, below titles and notes.
const TITLE_ROWS: usize = 50;
/// What a spreadsheet takes for the start of a formula.
pub const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

pub struct Sheet {
    file: String,
    /// In lower case; empty for a column with no heading, which has no values either.
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
    header: Row,
    decimal_comma: bool,
}

pub struct Row {
    pub line: usize,
    cells: csv::StringRecord,
}

impl Row {
    pub fn get(&self, column: usize) -> &str {
        let text = self.cells.get(column).unwrap_or_default().trim();
        text.strip_prefix('\'').filter(|rest| rest.starts_with(FORMULA_STARTS)).unwrap_or(text)
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        (0..self.cells.len()).map(|column| self.get(column))
    }

    fn filled(&self) -> impl Iterator<Item = &str> {
        self.texts().filter(|text| !text.is_empty())
    }
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<Row>> {
    let reader =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes());
    // The reader's own line numbers leave out the empty lines that it skips before a row.
    let (mut counted, mut line) = (0, 1);
    reader.into_records().map(move |cells| {
        let cells = cells?;
        let after_last = cells.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[after_last..].trim_start_matches(['\r', '\n']).len();
        let passed = &text[counted..start];
        line += passed.matches('\n').count().max(passed.matches('\r').count());
        counted = start;
        Ok(Row { line, cells })
    })
}

impl Sheet {
    /// A file whose rows have a `name`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_as(path, path.display().to_string(), Header::With("name"))
    }

    /// `file` is its name in messages.
    pub fn read_as(path: &Path, file: String, header: Header) -> Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|opened| std::io::copy(&mut std::io::Read::take(opened, FILE_BYTES + 1), &mut bytes))
            .with_context(|| format!("cannot read {file}"))?;
        if bytes.len() as u64 > FILE_BYTES {
            bail!("{file} is past the limit of {} MiB", FILE_BYTES >> 20);
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed || text.contains('\0') {
            let line = text.lines().position(|line| line.contains(['\0', '\u{fffd}'])).unwrap_or(0) + 1;
            bail!("{file}, row {line}: this is not UTF-8 text; save the file as \"CSV UTF-8\"");
        }
        Self::parse(file, &text, header)
    }

    fn parse(file: String, text: &str, kind: Header) -> Result<Self> {
        let header_with = |delimiter| {
            let mut top: Vec<_> = rows(text, delimiter).take(TITLE_ROWS).flatten().collect();
            let skip = kind.find(&top)?;
            Some((delimiter, skip, top.swap_remove(skip)))
        };
        let found = b",;\t".iter().copied().filter_map(header_with);
        let (delimiter, skip, header) = found
            .max_by_key(|(.., header)| (kind.matches(header), header.cells.len()))
            .with_context(|| format!("{file} has no {kind}"))?;
        if header.cells.len() > COLUMNS {
            bail!("{file}, row {}: {} columns are past the limit of {COLUMNS}", header.line, header.cells.len());
        }
        let mut rows = rows(text, delimiter).skip(skip + 1).collect::<Result<Vec<_>, _>>().context(file.clone())?;
        rows.retain(|row| row.filled().next().is_some() && !row.texts().eq(header.texts()));
        rows.pop_if(|last| last.texts().eq(["```"]));
        let decimal_comma = uses_decimal_comma(&rows);
        let columns = header.texts().map(str::to_lowercase).collect();
        let sheet = Self { file, columns, rows, header, decimal_comma };
        sheet.check_outline(delimiter.into())?;
        Ok(sheet)
    }

    fn check_outline(&self, delimiter: char) -> Result<()> {
        for (at, column) in self.columns.iter().enumerate().filter(|(_, column)| !column.is_empty()) {
            if self.columns[..at].contains(column) {
                return Err(self.header_error(at, "the column is there twice"));
            }
        }
        for row in &self.rows {
            let unnamed = |at: usize| self.columns.get(at).is_none_or(String::is_empty);
            if let Some(at) = (0..row.cells.len()).find(|at| unnamed(*at) && !row.get(*at).is_empty()) {
                return Err(self.error(row, at, format!("`{}` stands in a column with no heading", row.get(at))));
            }
        }
        // A quote that is not closed swallows the rows below it. Their last cell may be left out.
        let is_a_row = |line: &str| line.matches(delimiter).count() + 2 >= self.columns.len().max(3);
        self.refuse_long_cell(|text| text.split(['\n', '\r']).skip(1).any(is_a_row))
    }

    /// Only a column that is passed over may have line breaks, so call this afterwards.
    pub fn check_cells_are_one_line(&self) -> Result<()> {
        self.refuse_long_cell(|text| text.contains(['\n', '\r']))
    }

    fn refuse_long_cell(&self, is_refused: impl Fn(&str) -> bool) -> Result<()> {
        match self.rows.iter().find_map(|row| Some((row, row.texts().position(&is_refused)?))) {
            Some((row, at)) => {
                Err(self.error(row, at, "the cell runs over several lines; is a closing quote missing?"))
            }
            None => Ok(()),
        }
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }

    /// The cells of a column that are not empty.
    pub fn values(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| row.get(column)).filter(|text| !text.is_empty())
    }

    /// Empties a column, and gives the note that says so.
    pub fn pass_over(&mut self, column: usize) -> String {
        let heading = std::mem::take(&mut self.columns[column]);
        for row in &mut self.rows {
            row.cells = row.cells.iter().enumerate().map(|(at, text)| if at == column { "" } else { text }).collect();
        }
        self.rows.retain(|row| row.filled().next().is_some());
        self.decimal_comma = uses_decimal_comma(&self.rows);
        format!("{}: the column `{heading}` is passed over, since it holds text that no request uses", self.file)
    }

    pub fn error(&self, row: &Row, column: usize, cause: impl std::fmt::Display) -> anyhow::Error {
        let heading = self.columns.get(column).filter(|name| !name.is_empty());
        let heading = heading.map(|name| format!(" ({name})")).unwrap_or_default();
        anyhow!("{}, row {}, column {}{heading}: {cause}", self.file, row.line, column + 1)
    }

    pub fn header_error(&self, column: usize, cause: &str) -> anyhow::Error {
        self.error(&self.header, column, cause)
    }

    /// Parses a cell that is not empty.
    pub fn parsed<T>(&self, row: &Row, column: usize, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        let text = Some(row.get(column)).filter(|text| !text.is_empty());
        text.map(parse).transpose().map_err(|cause| self.error(row, column, cause))
    }

    /// As [`Sheet::parsed`], with a decimal comma turned into a point.
    pub fn number<T>(&self, row: &Row, column: usize, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        self.parsed(row, column, |text| {
            let foreign_mark = if self.decimal_comma { '.' } else { ',' };
            if could_be_thousands(text, foreign_mark) {
                Err(format!(
                    "`{text}` is ambiguous: write it with no thousands separator, and one kind of decimal mark"
                ))
            } else if has_decimal_mark(text, ',') || could_be_thousands(text, ',') {
                parse(&text.replace(',', "."))
            } else {
                parse(text)
            }
        })
    }

    pub fn amount(&self, row: &Row, column: usize) -> Result<Option<Amount>> {
        self.number(row, column, str::parse)
    }
}

fn uses_decimal_comma(rows: &[Row]) -> bool {
    rows.iter().flat_map(Row::texts).any(|text| has_decimal_mark(text, ','))
}

fn digits_around(text: &str, mark: char) -> Option<(&str, &str)> {
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    text.trim_start_matches('-').split_once(mark).filter(|(whole, fraction)| digits(whole) && digits(fraction))
}

fn could_be_thousands(text: &str, mark: char) -> bool {
    digits_around(text, mark)
        .is_some_and(|(whole, rest)| whole.len() <= 3 && !whole.starts_with('0') && rest.len() == 3)
}

fn has_decimal_mark(text: &str, mark: char) -> bool {
    digits_around(text, mark).is_some() && !could_be_thousands(text, mark)
}
