//! Optimizers, schedules and initialisers through the public interface.

mod init;
mod reference;
mod rules;
mod schedules;
mod settings;
