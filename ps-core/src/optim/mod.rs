//! Update rules, schedules and initialisers.
