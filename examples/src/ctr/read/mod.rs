//! Reads samples from LIBSVM and Criteo files. The content decides the format.

mod criteo;
mod libsvm;
mod lines;
mod preamble;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use self::lines::Lines;
use self::preamble::Preamble;
use super::{Feature, Samples, Share};

/// A kind of file. The two kinds number their features differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `label index:value ...`
    Libsvm,
    /// A label, 13 integers and 26 categories, with a header or without.
    Criteo,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Libsvm => "LIBSVM",
            Self::Criteo => "Criteo",
        })
    }
}

/// Checks a whole file and keeps `share` of it. An error gives the file, the line and the cause.
pub fn file(path: &Path, share: Share) -> Result<(Samples, Format)> {
    let name = path.display().to_string();
    let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
    stream(file, &name, share)
}

/// Like [`file()`], from any source. Errors call it `name`.
///
/// ```
/// use sparsewire_examples::ctr::{Share, read};
///
/// let (samples, format) = read::stream(&b"+1 3:1 7:0.5\n-1 2:1\n"[..], "text", Share::ALL)?;
/// assert_eq!((samples.labels(), format), (&[true, false][..], read::Format::Libsvm));
/// # anyhow::Ok(())
/// ```
pub fn stream(source: impl Read, name: &str, share: Share) -> Result<(Samples, Format)> {
    let mut lines = Lines::new(source, name)?;
    let (mut preamble, mut reader) = (Preamble::default(), None);
    let (mut samples, mut seen) = (Samples::default(), 0);
    let at = |(number, cause): Fault| anyhow!("{name}:{number}: {cause}");
    while let Some((number, line)) = lines.next()? {
        if is_comment(line, reader.as_ref()) || line.chars().all(is_padding) {
            continue;
        }
        let reader = match &mut reader {
            Some(reader) => reader,
            None if preamble.take(number, line) => continue,
            None => reader.insert(Reader::below(&preamble, number, line).map_err(at)?),
        };
        if let Some(clicked) = reader.line(line).map_err(|cause| at((number, cause)))? {
            if share.has(seen) {
                samples.push(clicked, &reader.features);
            }
            seen += 1;
        }
    }
    match (reader.map(|reader| reader.layout), preamble.titles.first()) {
        (Some(Layout::Libsvm), _) if seen > 0 => Ok((samples, Format::Libsvm)),
        (Some(Layout::Criteo(_)), _) if seen > 0 => Ok((samples, Format::Criteo)),
        (None, Some((number, line))) => Err(at((*number, why_no_sample(line, &preamble)))),
        _ => bail!("{name} has no samples"),
    }
}

/// A line's number, and what is wrong with it.
type Fault = (u64, anyhow::Error);

enum Layout {
    Libsvm,
    Criteo(criteo::Columns),
}

struct Reader {
    layout: Layout,
    /// Which of 0 and -1 this file uses for no click.
    negative_label: Option<f32>,
    features: Vec<Feature>,
}

impl Reader {
    /// For a file that starts with this header or sample.
    fn new(line: &str, separator: Option<char>) -> Result<Self> {
        let layout = if libsvm::recognises(line) && !criteo::is_header_or_row(line, separator) {
            Layout::Libsvm
        } else {
            Layout::Criteo(criteo::Columns::of(line, separator)?)
        };
        Ok(Self {
            layout,
            negative_label: None,
            features: Vec::new(),
        })
    }

    /// Like [`new`](Self::new), and it checks that no sample is lost in the preamble.
    fn below(preamble: &Preamble, number: u64, line: &str) -> Result<Self, Fault> {
        let reader = Self::new(line, preamble.separator).map_err(|cause| (number, cause))?;
        let Some((number, line)) = preamble.doubtful(&reader.layout) else {
            return Ok(reader);
        };
        let cause = why_no_sample(line, preamble);
        let remedy = "If the line is a title, start it with #";
        Err((*number, anyhow!("{cause}. {remedy}")))
    }

    /// The label of the sample on this line, if there is one. It leaves the features in `self`.
    fn line(&mut self, line: &str) -> Result<Option<bool>> {
        self.features.clear();
        let label = match &self.layout {
            Layout::Libsvm => Some(libsvm::parse(line, &mut self.features)?),
            Layout::Criteo(columns) => columns.parse(line, &mut self.features)?,
        };
        label.map(|label| self.label(label)).transpose()
    }

    fn label(&mut self, text: &str) -> Result<bool> {
        match text.parse::<f32>() {
            Ok(1.0) => Ok(true),
            Ok(label @ (0.0 | -1.0)) => {
                let usual = *self.negative_label.get_or_insert(label);
                ensure!(
                    label == usual,
                    "label {label} after label {usual}: use 0 and 1, or -1 and +1"
                );
                Ok(false)
            }
            _ => bail!("the label must be 0 or 1, or -1 or +1, not {}", quote(text)),
        }
    }
}

/// What blank lines and a spreadsheet's empty rows consist of.
fn is_padding(c: char) -> bool {
    c.is_whitespace() || c == '"' || criteo::SEPARATORS.contains(&c)
}

fn is_label(text: &str) -> bool {
    matches!(text.parse::<f32>(), Ok(-1.0 | 0.0 | 1.0))
}

/// A Criteo row that starts with a spreadsheet's `#N/A` is an error, not a comment.
fn is_comment(line: &str, reader: Option<&Reader>) -> bool {
    let is_libsvm = reader.is_some_and(|reader| matches!(reader.layout, Layout::Libsvm));
    line.trim_start().starts_with('#') && (is_libsvm || !criteo::is_header_or_row(line, None))
}

/// What is wrong with a line of the preamble, taken as a file's first sample.
fn why_no_sample(line: &str, preamble: &Preamble) -> anyhow::Error {
    match Reader::new(line, preamble.separator).and_then(|mut reader| reader.line(line)) {
        Err(cause) => cause,
        Ok(_) => anyhow!("{} is not a sample", quote(line)),
    }
}

/// The start of a piece of input, for an error.
fn quote(text: &str) -> String {
    let start: String = text.chars().take(40).flat_map(char::escape_debug).collect();
    format!(
        "`{start}{}`",
        if text.chars().nth(40).is_some() {
            "..."
        } else {
            ""
        }
    )
}
