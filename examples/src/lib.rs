//! Runnable Sparsewire programs.
