//! Criteo's click logs: Kaggle's form, with commas and a header, and the native one, with tabs.
//!
//! Every field becomes one category. Its key has the field's number above bit 40, and below it the
//! category's number, a hash of its word, the integer's bucket, or a mark for an empty field.

use anyhow::{Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::xxh3_64;

use super::{is_label, quote};
use crate::ctr::Feature;

pub(super) const SEPARATORS: [char; 4] = ['\t', ',', ';', '|'];

const INTEGERS: usize = 13;
/// The label, the integers and 26 categories.
const FIELDS: usize = 1 + INTEGERS + 26;
const MISSING: u64 = 1 << 32;
/// The keys of words, which no number and no empty field has.
const WORDS: std::ops::Range<u64> = MISSING + 1..1 << 40;
/// What spreadsheets, databases and data frames write for an empty field.
const GAPS: [&str; 8] = ["", "NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", "\\N"];

/// Where a file has its fields.
pub(super) struct Columns {
    separator: char,
    /// The field in each column; none for a column such as `Id`.
    fields: Vec<Option<usize>>,
    /// The header's cells, if there is one.
    header: Option<Vec<String>>,
}

impl Columns {
    /// The layout that a file's header or first sample shows.
    pub(super) fn of(line: &str, declared: Option<char>) -> Result<Self> {
        let Some(separator) = separator_of(line, declared) else {
            bail!(
                "{} is neither LIBSVM (label index:value ...) nor Criteo ({FIELDS} fields between \
                 tabs or commas)",
                quote(line)
            );
        };
        let cells: Vec<_> = cells(line, separator).map(str::to_owned).collect();
        let fields: Vec<_> = cells.iter().map(|cell| field_named(cell)).collect();
        if is_header(line, separator) {
            for field in 0..FIELDS {
                let name = name(field);
                match fields.iter().filter(|&&found| found == Some(field)).count() {
                    0 => bail!("the header has no column `{name}`"),
                    1 => {}
                    _ => bail!("the header has the column `{name}` more than once"),
                }
            }
            return Ok(Self {
                separator,
                fields,
                header: Some(cells),
            });
        }
        ensure!(
            cells.len() == FIELDS
                || has_open_quote(line)
                || differs_in_trailing_tabs(line, separator),
            "expected {FIELDS} fields (a label, 13 integers and 26 categories) or a header that \
             names them Label, I1..I13 and C1..C26, but found {} fields",
            cells.len()
        );
        Ok(Self {
            separator,
            fields: (0..FIELDS).map(Some).collect(),
            header: None,
        })
    }

    pub(super) fn has_header(&self) -> bool {
        self.header.is_some()
    }

    pub(super) fn filled_cells(&self, line: &str) -> usize {
        filled_cells(line, self.separator)
    }

    /// Appends the line's features and returns its label, or nothing if the line is the header,
    /// which files that were joined have more than once.
    pub(super) fn parse<'a>(
        &self,
        line: &'a str,
        features: &mut Vec<Feature>,
    ) -> Result<Option<&'a str>> {
        let cells = || cells(line, self.separator);
        let (found, expected) = (cells().count(), self.fields.len());
        let is_ragged = || self.header.is_none() && differs_in_trailing_tabs(line, self.separator);
        if found != expected && !is_ragged() {
            ensure!(!has_open_quote(line), "a quote is not closed on this line");
            bail!("expected {expected} fields, but found {found}");
        }
        if let Some(header) = &self.header
            && cells()
                .zip(header)
                .all(|(cell, name)| cell.eq_ignore_ascii_case(name))
        {
            return Ok(None);
        }
        let mut label = "";
        for (cell, field) in cells().chain(std::iter::repeat("")).zip(&self.fields) {
            match *field {
                None => {}
                Some(0) => label = cell,
                Some(field) => {
                    let key = (field as u64) << 40 | category(field, cell)?;
                    features.push(Feature { key, value: 1.0 });
                }
            }
        }
        features.sort_unstable_by_key(|feature| feature.key);
        Ok(Some(label))
    }
}

/// Whether a line is meant as a header or a sample. A spreadsheet pads a title with empty cells.
pub(super) fn is_header_or_row(line: &str, declared: Option<char>) -> bool {
    let Some(separator) = separator_of(line, declared) else {
        return false;
    };
    let first = cells(line, separator).next().unwrap_or_default();
    let is_long = cells(line, separator).count() > 1 + INTEGERS;
    is_header(line, separator)
        || filled_cells(line, separator) > INTEGERS
        || is_long && (is_label(first) || is_gap(first) && !first.is_empty())
}

/// A title may have a word such as `label`, and a category may be called `c1`.
fn is_header(line: &str, separator: char) -> bool {
    let fields = cells(line, separator).filter_map(field_named);
    fields.filter(|&field| field <= INTEGERS).count() >= 3
}

fn separator_of(line: &str, declared: Option<char>) -> Option<char> {
    let candidates = SEPARATORS.into_iter().chain(declared);
    let separator = candidates.max_by_key(|&c| cells(line, c).count())?;
    line.contains(separator).then_some(separator)
}

fn filled_cells(line: &str, separator: char) -> usize {
    let cells = cells(line, separator);
    cells.filter(|cell| !cell.is_empty()).count()
}

/// Splits at separators outside quotes, and drops the quotes and the spaces around a cell.
fn cells(line: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let ends_cell = move |c| {
        quoted ^= c == '"';
        c == separator && !quoted
    };
    line.split(ends_cell)
        .map(|cell| cell.trim_matches(|c: char| c == '"' || c.is_whitespace()))
}

/// Whether a native line has spare empty cells at its end, or lacks empty categories there. Copies
/// of the data set that went through a tool which trims lines are common. A line that is cut in one
/// of Criteo's categories, which all have 8 digits, does not pass.
fn differs_in_trailing_tabs(line: &str, separator: char) -> bool {
    let mut cells: Vec<_> = cells(line, separator).collect();
    let is_long = cells.len() > FIELDS;
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    if is_long {
        return cells.len() <= FIELDS;
    }
    let Some([others @ .., last]) = cells.get(1 + INTEGERS..) else {
        return false;
    };
    let has_words = others.iter().any(|cell| !matches!(cell.len(), 0 | 8));
    !has_open_quote(line) && (last.len() == 8 || has_words)
}

fn has_open_quote(line: &str) -> bool {
    line.matches('"').count() % 2 == 1
}

fn name(field: usize) -> String {
    match field {
        0 => "Label".into(),
        1..=INTEGERS => format!("I{field}"),
        _ => format!("C{}", field - INTEGERS),
    }
}

fn field_named(cell: &str) -> Option<usize> {
    (0..FIELDS).find(|&field| name(field).eq_ignore_ascii_case(cell))
}

fn is_gap(cell: &str) -> bool {
    GAPS.iter().any(|gap| gap.eq_ignore_ascii_case(cell))
}

fn category(field: usize, cell: &str) -> Result<u64> {
    if is_gap(cell) {
        return Ok(MISSING);
    }
    if field <= INTEGERS {
        // A data frame with gaps writes its integers as `5.0`.
        return match cell.parse::<f64>() {
            Ok(number) if number.fract() == 0.0 => Ok(bucket(number).into()),
            _ => bail!(
                "{} must be empty or a whole number, not {}",
                name(field),
                quote(cell)
            ),
        };
    }
    if let Ok(number) = u32::from_str_radix(cell, 16) {
        return Ok(number.into());
    }
    // That is what a spreadsheet makes of a category such as `12e45678`, and digits are lost.
    ensure!(
        !(cell.contains("E+") && cell.replace(',', ".").parse::<f64>().is_ok()),
        "{} is {}, a category that a spreadsheet has rounded: import the column as text",
        name(field),
        quote(cell)
    );
    let word: String = cell.nfc().collect();
    Ok(WORDS.start + xxh3_64(word.as_bytes()) % (WORDS.end - WORDS.start))
}

/// Integers up to 2 stand for themselves, and larger ones share buckets by their squared log.
fn bucket(integer: f64) -> u32 {
    let bucket = if integer > 2.0 {
        2.0 + integer.ln().powi(2)
    } else {
        integer
    };
    bucket as i32 as u32
}
