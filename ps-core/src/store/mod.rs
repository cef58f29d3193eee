//! Rows in shared memory.
