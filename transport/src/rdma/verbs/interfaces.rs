//! Which RoCE GIDs belong to this network namespace.
//!
//! A card that containers share has one GID table for them all. An entry tells the index and the
//! name of its interface, but those repeat from one namespace to the next. Its address does not.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;

use super::check;

/// The GIDs that the kernel derives from this namespace's interfaces: one for each IP address, and
/// one for each MAC address.
pub(crate) fn interface_gids() -> io::Result<Vec<Ipv6Addr>> {
    let mut list = null_mut();
    // SAFETY: `list` is a valid place for the result.
    check("getifaddrs", unsafe { libc::getifaddrs(&mut list) })?;
    let (mut gids, mut next) = (Vec::new(), list);
    // SAFETY: each link is null or points to an entry, and the list is freed only below.
    while let Some(entry) = unsafe { next.as_ref() } {
        if !entry.ifa_addr.is_null() {
            // SAFETY: the C library allocates as much as the address's family needs.
            gids.extend(unsafe { gid_of(entry.ifa_addr) });
        }
        next = entry.ifa_next;
    }
    // SAFETY: the list came from `getifaddrs`, and nothing points into it any more.
    unsafe { libc::freeifaddrs(list) };
    Ok(gids)
}

/// # Safety
/// `address` points to a whole socket address of the family that it states.
unsafe fn gid_of(address: *const libc::sockaddr) -> Option<Ipv6Addr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from((*address).sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).to_ipv6_mapped())
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(address.sin6_addr.s6_addr.into())
            }
            libc::AF_PACKET => {
                let address = address.cast::<libc::sockaddr_ll>().read_unaligned();
                let [mac @ .., _, _] = address.sll_addr;
                (address.sll_halen == 6).then(|| default_gid(mac))
            }
            _ => None,
        }
    }
}

/// The link-local GID that a port has even with IPv6 switched off: its MAC address as an EUI-64.
fn default_gid([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    [
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        a ^ 2,
        b,
        c,
        0xff,
        0xfe,
        d,
        e,
        f,
    ]
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loopback_interface_gives_a_gid_for_its_address_and_one_for_its_mac() {
        let gids = interface_gids().unwrap();
        for gid in ["::ffff:127.0.0.1", "fe80::200:ff:fe00:0"] {
            assert!(gids.contains(&gid.parse().unwrap()), "{gids:?}");
        }
    }

    #[test]
    fn a_default_gid_is_the_mac_address_with_its_local_bit_flipped() {
        let gid = default_gid([0xb8, 0x3f, 0xd2, 1, 2, 3]);
        assert_eq!(gid.to_string(), "fe80::ba3f:d2ff:fe01:203");
    }
}
