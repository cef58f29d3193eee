//! The parameter server as its users see it: real server processes, over every transport.

#[macro_use]
mod support;

mod access;
mod bench;
mod catalog;
mod changes;
mod chaos;
mod checkpoint;
mod churn;
mod deadlock;
mod dense;
mod doctor;
mod endurance;
mod exits;
mod faults;
mod gradients;
mod in_guest;
mod jobs;
mod kvstore;
mod limits;
mod lookup;
mod memory;
mod metrics;
mod proxy;
mod raw;
mod reconnect;
mod replication;
mod rounds;
mod serving;
mod sparse;
mod stage;
mod storage;
mod streaming;
mod surroundings;
mod tables;
mod threads;
mod training;
mod workers;
