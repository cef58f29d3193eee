//! The parameter server as its users see it: real server processes, over every transport.

#[macro_use]
mod support;

mod bench;
mod checkpoint;
mod dense;
mod doctor;
mod faults;
mod jobs;
mod kvstore;
mod limits;
mod lookup;
mod proxy;
mod raw;
mod rounds;
mod sparse;
mod tables;
mod training;
