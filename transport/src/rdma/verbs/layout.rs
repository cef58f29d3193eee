//! Checks the checked-in bindings against the C compiler's view of the installed `verbs.h`.

use std::mem::offset_of;
use std::process::Command;

use super::sys::*;

/// Pairs of a C expression and the value that the bindings give it.
macro_rules! layouts {
    ($($name:ident { $($($field:ident).+ $(as $c_field:literal)?),* })*) => {
        vec![$(
            (format!("sizeof(struct {})", stringify!($name)), size_of::<$name>()),
            $((
                format!("offsetof(struct {}, {})", stringify!($name), [$($c_field,)? stringify!($($field).+)][0]),
                offset_of!($name, $($field).+),
            ),)*
        )*]
    };
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev; scripts/test-rdma runs it"]
fn bindings_match_the_installed_header() {
    // Structures that the library allocates, or fills only in part, may have grown at the end.
    let may_grow = ["sizeof(struct ibv_port_attr)"];
    let mut facts = layouts! {
        ibv_device { transport_type, name, ibdev_path }
        ibv_context { ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv, cmd_fd, async_fd, num_comp_vectors }
        ibv_device_attr { vendor_id, max_qp_wr, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, phys_port_cnt }
        ibv_port_attr { state, active_mtu, gid_tbl_len, pkey_tbl_len, lid, sm_lid, active_width, active_speed, link_layer, flags }
        ibv_gid_entry { gid, gid_index, port_num, gid_type }
        ibv_async_event { element, event_type }
        ibv_mr { lkey, rkey }
        ibv_comp_channel { fd }
        ibv_cq { cqe }
        ibv_qp { recv_cq, qp_num }
        ibv_wc { wr_id, status, opcode, vendor_err, byte_len, __bindgen_anon_1 as "imm_data", qp_num }
        ibv_sge { addr, length, lkey }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, __bindgen_anon_1 as "imm_data",
            wr.rdma.remote_addr, wr.rdma.rkey
        }
        ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, sq_sig_all }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_ah_attr { grh.dgid, grh.sgid_index, grh.hop_limit, grh.traffic_class, dlid, sl, is_global, port_num }
        ibv_qp_attr {
            qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
        }
    };
    facts.push((
        "IBV_FORK_UNNEEDED".into(),
        super::library::FORK_UNNEEDED as usize,
    ));

    let mut program = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    let mut assert = |claim: String| program += &format!("_Static_assert({claim}, \"{claim}\");\n");
    for (expression, value) in facts {
        let relation = if may_grow.contains(&expression.as_str()) {
            ">="
        } else {
            "=="
        };
        assert(format!("{expression} {relation} {value}"));
    }
    let constants = include_str!("sys.rs").lines().filter_map(|line| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        Some(format!(
            "{name} == {}",
            rest.split_once("= ")?.1.strip_suffix(';')?
        ))
    });
    assert!(constants.map(&mut assert).count() > 100);

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("layout.c");
    std::fs::write(&file, program).unwrap();
    let output = Command::new("cc")
        .arg("-fsyntax-only")
        .arg(&file)
        .output()
        .expect("cannot run cc");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
