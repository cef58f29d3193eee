use super::*;

fn member(number: u64, hosts: u64) -> Member {
    Member {
        id: MemberId(number),
        address: format!("server-{number:02}"),
        host: format!("host-{}", number % hosts),
        health: Health::Up,
        is_draining: false,
    }
}

fn cluster(servers: u64, hosts: u64, replicas: usize) -> ClusterMap {
    let settings = Settings {
        id: MemberId(0),
        address: String::new(),
        host: String::new(),
        servers: servers as usize,
        replicas: Some(replicas),
        shards: None,
        copy_rate: 0,
    };
    let members = (0..servers).map(|number| member(number, hosts));
    found(members.collect(), &settings, None)
}

fn shapes() -> impl Iterator<Item = (u64, usize)> {
    (1..=3).flat_map(|replicas| (replicas as u64..10).map(move |servers| (servers, replicas)))
}

/// Takes all steps, with the moves that may run together ending one by one. Returns the moves.
fn settle(map: &mut ClusterMap) -> Vec<Move> {
    let mut moves = Vec::new();
    for _ in 0..10_000 {
        map.check().unwrap();
        if let Some(step) = advance(map) {
            step.apply(map);
        } else if let Some(copies) = map.shards.iter_mut().find(|it| it.joining.is_some()) {
            moves.extend(copies.joining);
            finish_move(copies);
        } else {
            return moves;
        }
    }
    panic!("the plan never ends: {map:?}");
}

fn held_by(map: &ClusterMap, id: u64) -> usize {
    let shards = map.shards.iter();
    shards.filter(|it| it.involves(MemberId(id))).count()
}

#[track_caller]
fn assert_even(map: &ClusterMap) {
    let view = View::new(map);
    let spread = |count: fn(&Server<'_>) -> usize| {
        let counts = view.by_load.iter().map(|id| count(&view.servers[id]));
        counts.clone().max().unwrap() - counts.min().unwrap()
    };
    assert!(spread(|it| it.shards.len()) <= 1, "{map:?}");
    assert!(spread(|it| it.leads.len()) <= 1, "{map:?}");
    let copies = map.replicas.min(view.by_load.len());
    assert!(map.shards.iter().all(|it| it.holders().count() == copies));
}

fn hosts_of(map: &ClusterMap, copies: &Copies) -> usize {
    let hosts = copies.holders().map(|id| &map.member(id).unwrap().host);
    std::collections::BTreeSet::from_iter(hosts).len()
}

#[test]
fn a_first_map_is_even_and_needs_no_move() {
    for (servers, replicas) in shapes() {
        let map = cluster(servers, servers, replicas);
        assert_even(&map);
        assert_eq!(next_step(&map), None);
        let slots = ServerId::all(map.shards.len()).map(|shard| map.slots(shard));
        assert_eq!(slots.sum::<u64>(), 65_536);
    }
}

#[test]
fn a_new_server_takes_its_share_and_nothing_else_moves() {
    for (servers, replicas) in shapes() {
        let mut map = cluster(servers, 99, replicas);
        map.servers.push(member(servers, 99));
        let moves = settle(&mut map);
        assert_even(&map);
        assert!(moves.iter().all(|it| it.to == MemberId(servers)));
        let share = map.shards.len() * replicas / (servers as usize + 1);
        assert_eq!(moves.len(), share, "{servers} servers, {replicas} replicas");
    }
}

#[test]
fn a_drain_moves_what_the_server_held_and_at_most_one_copy_more() {
    for (servers, replicas) in shapes().filter(|&(servers, _)| servers > 1) {
        let mut map = cluster(servers, 99, replicas);
        let held = held_by(&map, 0);
        map.servers[0].is_draining = true;
        let moves = settle(&mut map);
        assert_even(&map);
        assert_eq!(held_by(&map, 0), 0);
        assert!(
            moves.len() <= held + 1,
            "{servers} servers, {replicas} replicas: {moves:?}"
        );
    }
}

#[test]
fn a_drain_never_leaves_a_shard_a_copy_short() {
    let mut map = cluster(4, 99, 2);
    map.servers[0].is_draining = true;
    while held_by(&map, 0) > 0 {
        advance(&mut map).inspect(|step| step.apply(&mut map));
        assert!(map.shards.iter().all(|it| it.holders().count() == 2));
        map.shards.iter_mut().for_each(finish_move);
    }
}

#[test]
fn copies_go_to_different_hosts_as_soon_as_there_are_several() {
    for (servers, replicas) in shapes() {
        for hosts in 1..=servers {
            let map = cluster(servers, hosts, replicas);
            let expected = replicas.min(hosts as usize);
            assert!(map.shards.iter().all(|it| hosts_of(&map, it) == expected));
        }
    }
    let mut map = cluster(3, 1, 2);
    map.servers.push(member(3, 99));
    settle(&mut map);
    assert!(map.shards.iter().all(|it| hosts_of(&map, it) == 2));
}

#[test]
fn the_number_of_copies_follows_the_setting() {
    let mut map = cluster(4, 99, 2);
    for replicas in [3, 1, 2] {
        map.replicas = replicas;
        settle(&mut map);
        assert_even(&map);
    }
}
