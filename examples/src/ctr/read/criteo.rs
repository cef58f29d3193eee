//! Criteo's click logs: Kaggle's form, with commas and a header, and the native one, with tabs.
//!
//! Every field becomes one category. Its key has the field's number above bit 40, and below it the
//! category, the integer's bucket, or a mark for an empty field.

use anyhow::{Result, bail, ensure};

use super::quote;
use crate::ctr::Feature;

pub(super) const SEPARATORS: [char; 4] = ['\t', ',', ';', '|'];

const INTEGERS: usize = 13;
/// The label, the integers and 26 categories.
const FIELDS: usize = 1 + INTEGERS + 26;
const MISSING: u64 = 1 << 32;

/// Where a file has its fields.
pub(super) struct Columns {
    separator: char,
    /// The field in each column; none for a column such as `Id`.
    fields: Vec<Option<usize>>,
    /// The header's cells, if there is one.
    header: Option<Vec<String>>,
}

impl Columns {
    /// The layout that a file's first line shows.
    pub(super) fn of(line: &str) -> Result<Self> {
        let separator = SEPARATORS
            .into_iter()
            .max_by_key(|&c| line.matches(c).count());
        let Some(separator) = separator.filter(|&c| line.contains(c)) else {
            bail!(
                "{} is neither LIBSVM (label index:value ...) nor Criteo ({FIELDS} fields between \
                 tabs or commas)",
                quote(line)
            );
        };
        let cells: Vec<_> = cells(line, separator).map(str::to_owned).collect();
        let names: Vec<_> = (0..FIELDS).map(name).collect();
        let field_of = |cell: &String| {
            names
                .iter()
                .position(|name| name.eq_ignore_ascii_case(cell))
        };
        let fields: Vec<_> = cells.iter().map(field_of).collect();
        // A category such as `c1` is no header yet.
        if fields.iter().flatten().any(|&field| field <= INTEGERS) {
            for (field, name) in names.iter().enumerate() {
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
            cells.len() == FIELDS || lost_trailing_tabs(line, separator),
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

    /// Appends the line's features and returns its label, or nothing if the line is the header,
    /// which files that were joined have more than once.
    pub(super) fn parse<'a>(
        &self,
        line: &'a str,
        features: &mut Vec<Feature>,
    ) -> Result<Option<&'a str>> {
        let cells = || cells(line, self.separator);
        let (found, expected) = (cells().count(), self.fields.len());
        let trimmed = || self.header.is_none() && lost_trailing_tabs(line, self.separator);
        ensure!(
            found == expected || trimmed(),
            "expected {expected} fields, but found {found}"
        );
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

/// Whether a line has enough cells to be meant as a sample.
pub(super) fn is_row(line: &str) -> bool {
    line.matches(SEPARATORS).count() > INTEGERS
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

/// Whether a native line is short only of empty categories at its end. Copies of the data set
/// that went through a tool which trims lines are common. A line cut in a field does not pass.
fn lost_trailing_tabs(line: &str, separator: char) -> bool {
    separator == '\t'
        && (INTEGERS + 2..FIELDS).contains(&cells(line, separator).count())
        && cells(line, separator)
            .last()
            .is_some_and(|category| category.len() == 8)
}

fn name(field: usize) -> String {
    match field {
        0 => "Label".into(),
        1..=INTEGERS => format!("I{field}"),
        _ => format!("C{}", field - INTEGERS),
    }
}

fn category(field: usize, cell: &str) -> Result<u64> {
    if cell.is_empty() {
        return Ok(MISSING);
    }
    let (category, wanted) = if field <= INTEGERS {
        // A data frame with gaps writes its integers as `5.0`.
        let integer = cell
            .parse::<f64>()
            .ok()
            .filter(|number| number.fract() == 0.0);
        (integer.map(bucket), "a whole number")
    } else {
        (
            u32::from_str_radix(cell, 16).ok(),
            "up to 8 hexadecimal digits",
        )
    };
    match category {
        Some(category) => Ok(category.into()),
        None => bail!(
            "{} must be empty or {wanted}, not {}",
            name(field),
            quote(cell)
        ),
    }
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
