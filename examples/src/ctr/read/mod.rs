//! Reads samples from LIBSVM and Criteo files. The content decides the format.

mod criteo;
mod libsvm;

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Feature, Samples, Share};

/// A longer line is an error, which bounds the memory that a file of another kind can take.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// A kind of file. The two kinds number their features differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `label index:value ...`
    Libsvm,
    /// A label, 13 integers and 26 hexadecimal categories, with a header or without.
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
    stream(BufReader::new(file), &name, share)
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
pub fn stream(mut source: impl BufRead, name: &str, share: Share) -> Result<(Samples, Format)> {
    let mut reader = Reader::default();
    let (mut samples, mut seen) = (Samples::default(), 0);
    let mut bytes = Vec::new();
    for number in 1u64.. {
        bytes.clear();
        let read = source
            .by_ref()
            .take(MAX_LINE_BYTES + 1)
            .read_until(b'\n', &mut bytes);
        if read.with_context(|| format!("cannot read {name}"))? == 0 {
            break;
        }
        let label = reader
            .line(&bytes)
            .map_err(|cause| anyhow!("{name}:{number}: {cause}"))?;
        if let Some(clicked) = label {
            if share.has(seen) {
                samples.push(clicked, &reader.features);
            }
            seen += 1;
        }
    }
    ensure!(seen > 0, "{name} has no samples");
    Ok(match reader.layout {
        Some(Layout::Criteo(_)) => (samples, Format::Criteo),
        _ => (samples, Format::Libsvm),
    })
}

enum Layout {
    Libsvm,
    Criteo(criteo::Columns),
}

#[derive(Default)]
struct Reader {
    /// Known from the first line with content.
    layout: Option<Layout>,
    /// Which of 0 and -1 this file uses for no click.
    negative_label: Option<f32>,
    features: Vec<Feature>,
}

impl Reader {
    /// The label of the sample on this line, if there is one. It leaves the features in `self`.
    fn line(&mut self, bytes: &[u8]) -> Result<Option<bool>> {
        let line = text(bytes)?;
        if self.is_comment(line) || line.chars().all(is_padding) {
            return Ok(None);
        }
        self.features.clear();
        let label = match &self.layout {
            Some(Layout::Libsvm) => Some(libsvm::parse(line, &mut self.features)?),
            Some(Layout::Criteo(columns)) => columns.parse(line, &mut self.features)?,
            None => {
                self.layout = Some(if libsvm::recognises(line) {
                    Layout::Libsvm
                } else {
                    Layout::Criteo(criteo::Columns::of(line)?)
                });
                return self.line(bytes);
            }
        };
        label.map(|label| self.label(label)).transpose()
    }

    /// A Criteo row that starts with a spreadsheet's `#N/A` is an error, not a comment.
    fn is_comment(&self, line: &str) -> bool {
        line.trim_start().starts_with('#')
            && (matches!(self.layout, Some(Layout::Libsvm)) || !criteo::is_row(line))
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

/// A line without its byte-order mark and its end.
fn text(bytes: &[u8]) -> Result<&str> {
    match bytes {
        [0x1f, 0x8b, ..]
        | [b'B', b'Z', b'h', ..]
        | [b'P', b'K', 3, 4, ..]
        | [0xfd, b'7', b'z', ..] => {
            bail!("the file is compressed: unpack it first")
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0, ..] => {
            bail!("the file is UTF-16: save it as UTF-8")
        }
        _ => ensure!(
            bytes.len() as u64 <= MAX_LINE_BYTES,
            "the line is longer than 64 MiB"
        ),
    }
    let line = str::from_utf8(bytes).map_err(|_| anyhow!("the line is not UTF-8 text"))?;
    let line = line
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\n', '\r', '\x1a']);
    ensure!(
        !line.contains('\r'),
        "lines end in a carriage return alone: save with LF or CRLF"
    );
    Ok(line)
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
