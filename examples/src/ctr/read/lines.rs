//! A file's lines, whatever its compression, byte-order mark and line ends.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use niffler::Format as Compression;

/// A longer line is an error, which bounds the memory that a file of another kind can take.
const MAX_LINE_BYTES: usize = 64 << 20;

pub(super) struct Lines<'a> {
    source: Box<dyn BufRead + 'a>,
    name: &'a str,
    is_compressed: bool,
    line: Vec<u8>,
    number: u64,
    /// Whether the last line ended in a carriage return, to which a line feed would belong.
    is_after_return: bool,
}

impl<'a> Lines<'a> {
    /// Errors call the source `name`.
    pub(super) fn new(source: impl Read + 'a, name: &'a str) -> Result<Self> {
        let (bytes, compression) =
            niffler::get_reader(Box::new(source)).map_err(|error| match error {
                niffler::Error::FileTooShort => anyhow!("{name} has no samples"),
                niffler::Error::FeatureDisabled => {
                    anyhow!("{name} is compressed with xz or zstd: unpack it, or use gzip or bzip2")
                }
                error => anyhow!("cannot read {name}: {error}"),
            })?;
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .build(bytes);
        Ok(Self {
            source: Box::new(BufReader::with_capacity(64 << 10, text)),
            name,
            is_compressed: compression != Compression::No,
            line: Vec::new(),
            number: 0,
            is_after_return: false,
        })
    }

    /// The next line's number and text.
    pub(super) fn next(&mut self) -> Result<Option<(u64, &str)>> {
        let name = self.name;
        match self.fill() {
            Ok(true) => self.number += 1,
            Ok(false) => return Ok(None),
            Err(error) if self.is_compressed => {
                bail!("cannot unpack {name}, which is cut short or damaged: {error}")
            }
            Err(error) => bail!("cannot read {name}: {error}"),
        }
        let line = text(&self.line).map_err(|cause| anyhow!("{name}:{}: {cause}", self.number))?;
        Ok(Some((self.number, line)))
    }

    /// Reads up to LF, CRLF or CR, and returns whether there was a line.
    fn fill(&mut self) -> io::Result<bool> {
        self.line.clear();
        if std::mem::take(&mut self.is_after_return) && self.source.fill_buf()?.starts_with(b"\n") {
            self.source.consume(1);
        }
        while self.line.len() <= MAX_LINE_BYTES {
            let bytes = self.source.fill_buf()?;
            let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let len = end.unwrap_or(bytes.len());
            self.line.extend_from_slice(&bytes[..len]);
            if end.is_some() {
                self.is_after_return = bytes[len] == b'\r';
                self.source.consume(len + 1);
                return Ok(true);
            }
            if len == 0 {
                break;
            }
            self.source.consume(len);
        }
        Ok(!self.line.is_empty())
    }
}

/// Files that were joined have a byte-order mark at the start of each, and DOS's end in Ctrl-Z.
fn text(bytes: &[u8]) -> Result<&str> {
    ensure!(
        bytes.len() <= MAX_LINE_BYTES,
        "the line is longer than 64 MiB"
    );
    match str::from_utf8(bytes) {
        Ok(line) if !line.contains('\0') => {
            Ok(line.trim_start_matches('\u{feff}').trim_end_matches('\x1a'))
        }
        _ => {
            bail!("the line is not UTF-8 text: save it as UTF-8, or unpack it if it is tar or zip")
        }
    }
}
