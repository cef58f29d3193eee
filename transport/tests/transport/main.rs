//! The transport through its public interface. RDMA has tests of its own.
#![cfg(not(loom))]

mod conformance;
