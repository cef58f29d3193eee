//! The numbers that name things, each as a type of its own.

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($int:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

/// An id that counts from 0, and so indexes vectors.
macro_rules! position {
    ($name:ident($int:ty)) => {
        impl $name {
            /// The first `count`, in order.
            #[inline]
            pub fn all(count: usize) -> impl ExactSizeIterator<Item = Self> + Clone {
                (0..count as $int).map(Self)
            }

            /// Its place among them.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl<T> Index<$name> for Vec<T> {
            type Output = T;

            #[inline]
            fn index(&self, id: $name) -> &T {
                &self[id.index()]
            }
        }

        impl<T> IndexMut<$name> for Vec<T> {
            #[inline]
            fn index_mut(&mut self, id: $name) -> &mut T {
                &mut self[id.index()]
            }
        }
    };
}

id! {
    /// A server's position in its list, or a shard's in its cluster.
    ServerId(u32)
}
position!(ServerId(u32));

id! {
    /// A worker's number in its job.
    Rank(u32)
}
position!(Rank(u32));

id! {
    /// Names a table on all its servers. A table that is dropped and created again has another.
    TableId(u64)
}

id! {
    /// Names a client to all servers, across its connections. The client draws it.
    ClientId(u64)
}

id! {
    /// Names a [change](crate::Change). The client that leads it draws it.
    ChangeId(u64)
}

id! {
    /// Names a server process in its cluster. The process draws it.
    MemberId(u64)
}

impl ServerId {
    /// The server that orders changes.
    pub const FIRST: Self = Self(0);
}

/// Names a write in the whole cluster, whichever connection it comes by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OperationId {
    /// Who made it.
    pub client: ClientId,
    /// The [`id`](crate::Header::id) of its request.
    pub number: u64,
}

/// Names a round of a synchronous table. Later rounds compare as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Round {
    /// Rises when the table's rounds start again, as after a clear.
    pub generation: u64,
    /// Counts from 1 within the generation.
    pub number: u64,
}
