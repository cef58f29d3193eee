//! What stands above the samples: titles, and a spreadsheet's `sep=` line.
//!
//! A header shows where the samples start, so any title may stand above one. Without a header, a
//! line is a title only if it reads as words. Anything else may be a damaged sample.

use super::{Layout, criteo, is_label, libsvm};

/// Beyond these, the file is of another kind.
const MAX_TITLES: usize = 50;
const MAX_TITLE_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Preamble {
    /// From a `sep=` line.
    pub(super) separator: Option<char>,
    /// Each with its line's number.
    pub(super) titles: Vec<(u64, String)>,
}

impl Preamble {
    /// Takes the line, unless it is meant as a header or a sample.
    pub(super) fn take(&mut self, number: u64, line: &str) -> bool {
        if let Some(separator) = declared_separator(line) {
            self.separator = Some(separator);
            return true;
        }
        let is_content = libsvm::is_sample(line) || criteo::is_header_or_row(line, self.separator);
        if is_content || self.titles.len() == MAX_TITLES || line.len() > MAX_TITLE_BYTES {
            return false;
        }
        self.titles.push((number, line.to_owned()));
        true
    }

    /// The first line that may be a damaged sample of a file with this layout.
    pub(super) fn doubtful(&self, layout: &Layout) -> Option<&(u64, String)> {
        self.titles.iter().find(|(_, line)| match layout {
            Layout::Libsvm => !is_prose(line) || libsvm::has_feature(line),
            Layout::Criteo(columns) if columns.has_header() => false,
            Layout::Criteo(columns) => !is_prose(line) || columns.filled_cells(line) > 1,
        })
    }
}

fn declared_separator(line: &str) -> Option<char> {
    let (key, value) = line.trim_start_matches([' ', '"']).split_once('=')?;
    let mut value = value.chars();
    let separator = value.next().filter(|_| key.eq_ignore_ascii_case("sep"))?;
    value.all(super::is_padding).then_some(separator)
}

fn is_prose(line: &str) -> bool {
    let words = || {
        line.split(super::is_padding)
            .filter(|word| !word.is_empty())
    };
    let is_alphabetic = |word: &&str| {
        let word = word.trim_matches(|c: char| c.is_ascii_punctuation());
        !word.is_empty() && word.chars().all(char::is_alphabetic)
    };
    !words().next().is_some_and(is_label) && words().filter(is_alphabetic).count() >= 2
}
