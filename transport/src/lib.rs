//! Low-latency messages between processes over shared memory, RDMA and TCP.
