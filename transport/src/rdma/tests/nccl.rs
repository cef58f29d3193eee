//! NCCL's variables stand in for ours.

use super::*;

/// Three InfiniBand cards and one for RoCE.
fn host(fabric: &Fabric, host: u16, settings: &[(&str, &str)]) -> Rdma {
    let infiniband = |n: u16| {
        let port = PortSpec {
            pkeys: vec![0xffff, 0x8007, 0],
            ..PortSpec::infiniband(10 * host + n)
        };
        Card::new(&format!("mlx5_{n}"), [port])
    };
    let [first, second] = ["192.0.2", "198.51.100"].map(|subnet| format!("{subnet}.{host}"));
    let roce = Card::new(
        "mlx5_3",
        [PortSpec::roce(&[(1, &first, 2), (3, &second, 2)])],
    );
    fabric.host(
        &[infiniband(0), infiniband(1), infiniband(2), roce],
        settings,
    )
}

/// The card, partition index, GID index, service level and traffic class that both ends get.
fn path(settings: &[(&str, &str)]) -> (String, u16, u8, u8, u8) {
    let fabric = Fabric::new(0);
    let [client, server] = [1, 2].map(|n| config(host(&fabric, n, settings)));
    let _pair = try_pair(&client, &server).unwrap();
    let mut ends = fabric.queue_pairs().into_iter().map(|(card, attr)| {
        let route = attr.ah_attr;
        (
            card,
            attr.pkey_index,
            route.grh.sgid_index,
            route.sl,
            route.grh.traffic_class,
        )
    });
    let first = ends.next().unwrap();
    assert_eq!(ends.next().unwrap(), first);
    first
}

const FABRIC: [(&str, &str); 4] = [
    ("NCCL_IB_GID_INDEX", "3"),
    ("NCCL_IB_SL", "5"),
    ("NCCL_IB_TC", "106"),
    ("NCCL_IB_PKEY", "1"),
];

#[test]
fn they_reach_the_queue_pair_with_the_meaning_that_nccl_gives_them() {
    let on = |cards| path(&[&FABRIC[..], &[("NCCL_IB_HCA", cards)]].concat());
    assert_eq!(on("=mlx5_1:1:0:2,,"), ("mlx5_1".into(), 1, 0, 5, 0));
    assert_eq!(
        on("^mlx5_0,mlx5_1::1,mlx5_2"),
        ("mlx5_3".into(), 0, 3, 5, 106)
    );
}

#[test]
fn ours_go_first_and_the_report_lists_the_rest() {
    let ours = [
        ("NCCL_IB_HCA", "mlx5_0"),
        ("HCA", "mlx5_3"),
        ("GID_INDEX", "1"),
        ("SL", "0"),
    ];
    let settings = [&FABRIC[..], &ours].concat();
    assert_eq!(path(&settings), ("mlx5_3".into(), 0, 1, 0, 106));
    let fabric = Fabric::manual(0);
    let report = host(&fabric, 1, &settings).report(None);
    assert_eq!(report.followed, ["NCCL_IB_TC=106", "NCCL_IB_PKEY=1"]);

    let unset = ["NCCL_IB_GID_INDEX", "NCCL_IB_SL", "NCCL_IB_TC"].map(|name| (name, "-1"));
    let report = host(&fabric, 2, &unset).report(None);
    assert_eq!((report.problem, report.followed), (None, vec![]));
}

#[test]
fn a_port_that_they_rule_out_names_the_variable() {
    let fabric = Fabric::manual(0);
    let settings = [
        ("NCCL_IB_HCA", "^mlx5_0"),
        ("NCCL_IB_PKEY", "2"),
        ("NCCL_IB_GID_INDEX", "7"),
    ];
    assert_mentions(
        host(&fabric, 1, &settings).report(None).problem.unwrap(),
        &[
            "mlx5_0:1: NCCL_IB_HCA leaves it out",
            "mlx5_1:1: NCCL_IB_PKEY is 2",
            "mlx5_3:1: NCCL_IB_GID_INDEX is 7",
        ],
    );
}

#[test]
fn a_bad_one_rules_out_rdma_alone_and_only_if_it_would_be_followed() {
    let fabric = Fabric::new(0);
    let transport = |n, settings| {
        let config = config(host(&fabric, n, settings))
            .transports("rdma,tcp")
            .unwrap();
        let (client, _server) = try_pair(&config, &config).unwrap();
        (client.transport().to_owned(), client.skipped().to_vec())
    };
    let (name, skipped) = transport(1, &[("NCCL_IB_TC", "high")]);
    assert_eq!(name, "tcp");
    assert_mentions(
        &skipped[0],
        &["NCCL_IB_TC is \"high\"", "or set SPARSEWIRE_IB_TC"],
    );
    assert_eq!(
        transport(2, &[("NCCL_IB_TC", "high"), ("TC", "0")]).0,
        "rdma"
    );
}
