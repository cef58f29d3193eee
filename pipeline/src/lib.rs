//! Tensor messages, pipeline stages and batch queues between processes.
