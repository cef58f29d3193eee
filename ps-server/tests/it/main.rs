//! The parameter server as its users see it: real server processes, over every transport.

#[macro_use]
mod support;

mod bench;
mod sparse;
