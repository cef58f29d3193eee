//! Packs what a pull needs from the servers into requests of a good size.

use sparsewire_protocol::ServerId;
use std::ops::Range;
use std::sync::Arc;

use super::part::Part;
use crate::Session;
use crate::call::Call;
use crate::network::Abilities;
use crate::recycle::Recycled;
use sparsewire_protocol::{HEADER_BYTES, Op, Target, WireBags, padded};

/// A pull is cut into requests with replies of about this size, so that the server gathers one
/// piece while the client copies out the last. A network's pieces cost system calls or credits.
const SHM_PIECE_BYTES: usize = 32 << 10;
const NETWORK_PIECE_BYTES: usize = 256 << 10;
const SMALLEST_PIECE_BYTES: usize = 4 << 10;

/// A piece fits one of the transport's records, where it is written and read in place.
pub(crate) fn piece_bytes(abilities: &Abilities) -> usize {
    let wanted = if abilities.shares_memory {
        SHM_PIECE_BYTES
    } else {
        NETWORK_PIECE_BYTES
    };
    let in_place = abilities
        .in_place_bytes
        .map_or(wanted, |bytes| bytes.saturating_sub(HEADER_BYTES));
    in_place.clamp(SMALLEST_PIECE_BYTES, wanted)
}

/// One section of a request: some slots of a part, or some of its asked bags if the servers pool.
pub(super) struct Piece {
    pub request: usize,
    pub part: usize,
    pub slots: Range<usize>,
}

/// The requests of a pull, as they are built.
pub(super) struct Requests<'a> {
    pub session: &'a Session,
    pub call: Option<Recycled<Call>>,
    pub pieces: &'a mut Vec<Piece>,
    pub open: &'a mut Vec<Option<(usize, usize)>>,
}

impl Requests<'_> {
    pub fn add(
        &mut self,
        server: ServerId,
        index: usize,
        part: &Part,
        slots: Range<usize>,
        flags: u16,
        pooled: Option<(&[u64], WireBags<'_>)>,
    ) {
        let (table, piece_bytes) = (part.table(), self.session.piece_bytes[server]);
        let call = self.call.get_or_insert_with(Recycled::new);
        if !call
            .tables
            .last()
            .is_some_and(|last| Arc::ptr_eq(last, table))
        {
            call.tables.push(table.clone());
        }
        self.open.resize(self.session.servers(), None);
        let target = Target {
            element: part.element(),
            ..table.target()
        };
        let reply_bytes = padded(slots.len() * target.element.words(part.dim) * 4);
        let open = self.open[server]
            .filter(|&(_, bytes)| bytes == 0 || bytes + reply_bytes <= piece_bytes);
        let (number, bytes) = open.unwrap_or_else(|| (call.add(server, Op::Pull), 0));
        self.open[server] = Some((number, bytes + reply_bytes));
        call.reply_bytes += reply_bytes;
        let request = &mut call.requests_mut()[number];
        let (keys, bags) = match pooled {
            Some((keys, bags)) => (keys, Some(bags)),
            None => (&part.route.keys[slots.clone()], None),
        };
        request.frame.append_section(target, flags, keys, bags);
        if table.spec.kind.fixed_rows() > Some(1) && table.spec.kind.is_dense() {
            request.bulk_bytes += reply_bytes;
        }
        self.pieces.push(Piece {
            request: number,
            part: index,
            slots,
        });
    }
}
