//! The `ctr` program and its readers.

mod files;
mod program;
mod published;
mod readers;
