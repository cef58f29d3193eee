//! The Sparsewire parameter server and the sparsewire command.
