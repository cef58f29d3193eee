//! What is saved comes back.

use sparsewire::{DenseTensor, Mode, Schedule, Shrink};

use super::*;

on_every_transport!(saved_on_two_servers_it_goes_on_with_the_same_bits_on_one_and_three);

/// A table of every kind, with every sort of state that affects the next step.
pub(super) struct Model {
    client: Client,
    tables: Vec<Table>,
    tensors: Vec<DenseTensor>,
}

impl Model {
    /// `large` is the shape of the larger dense tensor.
    pub(super) fn create(client: Client, large: &[usize]) -> Self {
        let init = Init::uniform(-1.0, 1.0, 3);
        let with = |optimizer| TableOptions::new(optimizer).init(init.clone());
        let sync = |optimizer| with(optimizer).mode(Mode::Sync).scheduled(true);
        let momentum = Optimizer::sgd(0.1).momentum(0.9);
        client.set_default_optimizer(&momentum).unwrap();
        client.set_schedule(&Schedule::exponential(0.9)).unwrap();
        let adam = client.sparse_table("adam", 3, &sync(Optimizer::adam(0.1)));
        let changed = Optimizer::adam(0.02).beta1(0.8);
        adam.unwrap().set_optimizer(&changed).unwrap();
        let lazy = with(Optimizer::lazy_adam(0.1)).admit_at(3);
        client.sparse_table("../lazy\n", 2, &lazy).unwrap();
        let follower = TableOptions::default().scheduled(true);
        client.sparse_table("follower", 1, &follower).unwrap();
        let row_wise = with(Optimizer::row_wise_adagrad(0.1));
        client.bounded_table("ids", 41, 5, &row_wise).unwrap();
        let large = client.dense_tensor("large", large, &sync(Optimizer::adamw(0.1)));
        let values = vec![0.5; large.as_ref().unwrap().size()];
        assert!(large.unwrap().init(&values).unwrap());
        (client.dense_tensor("small", &[2], &sync(Optimizer::ftrl(0.1)))).unwrap();
        client.sparse_table("empty", 2, &items_options()).unwrap();
        Self::open(client)
    }

    pub(super) fn open(client: Client) -> Self {
        let tables = ["adam", "../lazy\n", "follower", "ids"];
        Self {
            tables: tables.map(|name| client.open_table(name).unwrap()).into(),
            tensors: (["large", "small"].map(|name| client.open_tensor(name).unwrap())).into(),
            client,
        }
    }

    fn key(table: &Table, id: u64) -> u64 {
        match table.name() {
            "ids" => id,
            _ => u64::MAX.wrapping_sub(id.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
        }
    }

    /// Its inputs come from no library, so that they never change.
    pub(super) fn train(&self, batches: std::ops::Range<u64>) {
        for batch in batches {
            let grads = |len: usize| -> Vec<f32> {
                let grad = |i| ((i * 37 + batch * 11) % 17) as f32 / 8.0 - 1.0;
                (0..len as u64).map(grad).collect()
            };
            self.client.advance_step(1).unwrap();
            for table in &self.tables {
                let id = |i| (i * (batch + 2) + batch) % 41;
                let keys: Vec<_> = (0..20).map(|i| Self::key(table, id(i))).collect();
                table.push(&keys, &grads(20 * table.dim())).unwrap();
            }
            for tensor in &self.tensors {
                tensor.push(&grads(tensor.size())).unwrap();
            }
        }
    }

    /// All that can be seen of it, rows that were never pushed included.
    pub(super) fn state(&self) -> Vec<Vec<u32>> {
        let mut state = vec![vec![self.client.step().unwrap() as u32]];
        for table in &self.tables {
            let keys: Vec<_> = (0..41).map(|id| Self::key(table, id)).collect();
            state.push(bits(&pull(table, &keys)));
            state.push(vec![table.len().unwrap() as u32]);
        }
        for tensor in &self.tensors {
            let mut values = vec![0.0; tensor.size()];
            tensor.pull(&mut values).unwrap();
            state.push(bits(&values));
        }
        state
    }
}

fn saved_on_two_servers_it_goes_on_with_the_same_bits_on_one_and_three(transport: &str) {
    let go_on = |model: &Model| {
        let mut seen = vec![model.state()];
        assert!(!model.tensors[0].init(&vec![9.0; 40_003]).unwrap());
        model.train(4..6);
        seen.push(model.state());
        for which in [
            Shrink::default().idle_for(3),
            Shrink::default().pushed_fewer_than(3),
        ] {
            assert!(model.tables[0].shrink(which).unwrap() > 0);
            seen.push(model.state());
        }
        (seen, model.client.list_tables().unwrap())
    };
    let disk = Disk::new();
    let cluster = disk.cluster(transport, 2, &["--workers", "1"]);
    let model = Model::create(cluster.worker(0), &[109, 367]);
    model.train(0..4);
    model.client.save("step-4").unwrap();
    assert!(disk.is_tidy("step-4"));
    let expected = go_on(&model);
    assert_ne!(expected.0[0], expected.0[1]);

    // Back in time, through the same handles.
    model.client.load("step-4").unwrap();
    assert!(go_on(&model) == expected);

    for servers in [1, 3] {
        let cluster = disk.cluster(transport, servers, &["--workers", "1"]);
        cluster.client().load("step-4").unwrap();
        let model = Model::open(cluster.worker(0));
        assert!(go_on(&model) == expected, "on {servers} servers");
        let first = TableOptions::new(Optimizer::adam(0.1)).init(Init::uniform(-1.0, 1.0, 3));
        let first = first.mode(Mode::Sync).scheduled(true);
        model.client.sparse_table("adam", 3, &first).unwrap();
        let late = model
            .client
            .sparse_table("late", 1, &TableOptions::default());
        late.unwrap().push(&[1], &[1.0]).unwrap();
    }
}

#[test]
fn another_clients_handle_and_mapping_show_the_loaded_rows() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &[]);
    let (saver, other) = (cluster.client(), cluster.client());
    let items = train_items(&other, 100, 1);
    let saved = contents(&items);
    saver.save("a").unwrap();
    train_items(&other, 200, 2);
    assert_ne!(contents(&items), saved);

    saver.load("a").unwrap();
    let mapped_reads = other.stats().mapped_reads;
    assert_eq!(contents(&items), saved);
    assert!(other.stats().mapped_reads > mapped_reads);
    items.push(&[500], &[1.0; 4]).unwrap();
    assert_eq!(items.len().unwrap(), 101);
}

#[test]
fn only_the_selected_tables_are_saved_or_loaded() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &[]);
    let client = cluster.client();
    let only = |name| CheckpointOptions::default().tables([name]);
    client.advance_step(100).unwrap();
    let items = train_items(&client, 50, 1);
    let users = client.sparse_table("users", 1, &items_options()).unwrap();
    users.assign(&[1], &[1.0]).unwrap();
    let saved = contents(&items);
    client.save("all").unwrap();
    client.save_with("some", only("users")).unwrap();
    assert!(disk.parts("some").iter().all(|(table, _)| table == "users"));

    client.advance_step(1000).unwrap();
    train_items(&client, 60, 2);
    users.assign(&[1], &[2.0]).unwrap();
    client.load_with("all", only("items")).unwrap();
    assert_eq!(contents(&items), saved);
    assert_eq!(
        (pull(&users, &[1]), client.step().unwrap()),
        (vec![2.0], 1100)
    );
    assert_eq!(items.shrink(Shrink::default().idle_for(1)).unwrap(), 0);

    client.load("some").unwrap();
    assert_eq!(
        (pull(&users, &[1]), client.step().unwrap()),
        (vec![1.0], 100)
    );
    assert_eq!(contents(&items), saved);

    let error = client.save_with("none", only("nobody")).unwrap_err();
    assert_error(error, ErrorKind::NotFound, &["nobody"]);
    let error = client.load_with("some", only("items")).unwrap_err();
    assert_error(error, ErrorKind::NotFound, &["items", "manifest.json"]);
    assert_eq!(disk.files(""), ["all", "some"]);
}

#[test]
fn saving_under_a_name_again_replaces_it_and_spares_other_files() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &[]);
    let client = cluster.client();
    train_items(&client, 50, 1);
    client.save("latest").unwrap();
    let (first, notes) = (disk.parts("latest"), disk.path("latest/model.safetensors"));
    std::fs::write(&notes, "mine").unwrap();

    let items = train_items(&client, 80, 2);
    let saved = contents(&items);
    client.save("latest").unwrap();
    std::fs::remove_file(notes).unwrap();
    assert!(disk.is_tidy("latest"));
    assert!(
        disk.parts("latest")
            .iter()
            .all(|part| !first.contains(part))
    );
    items.clear().unwrap();
    client.load("latest").unwrap();
    assert_eq!(contents(&items), saved);
}

#[test]
fn a_worker_that_joins_after_a_load_opens_the_table_as_its_program_defines_it() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 1, &[]);
    let client = cluster.client();
    train_items(&client, 5, 1);
    client.save("a").unwrap();
    client.drop_table("items").unwrap();

    let mut edited = items_options();
    edited.optimizer = Some(Optimizer::sgd(1.0));
    client.sparse_table("items", 4, &edited).unwrap();
    client.load("a").unwrap();
    let items = cluster.client().sparse_table("items", 4, &edited).unwrap();
    assert_eq!(items.optimizer().unwrap(), items_options().optimizer);
}

#[test]
fn saves_and_loads_from_several_clients_take_turns() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 3, &[]);
    let client = cluster.client();
    let items = train_items(&client, 1000, 1);
    let saved = contents(&items);
    client.save("same").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let client = cluster.client();
                for _ in 0..4 {
                    client.save("same").unwrap();
                    client.load("same").unwrap();
                }
            });
        }
    });
    assert_eq!(contents(&items), saved);
    assert!(disk.is_tidy("same"));
}

#[test]
fn the_packages_scratch_tables_are_saved_only_by_name() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 1, &[]);
    let client = cluster.client();
    train_items(&client, 1, 1);
    let scratch = client
        .sparse_table("sparsewire.x", 1, &TableOptions::default())
        .unwrap();
    scratch.assign(&[1], &[1.0]).unwrap();
    client.save("all").unwrap();
    client
        .save_with(
            "named",
            CheckpointOptions::default().tables(["sparsewire.x"]),
        )
        .unwrap();
    for (name, table) in [("all", "items"), ("named", "sparsewire.x")] {
        assert_eq!(
            Vec::from_iter(disk.parts(name).into_iter().map(|part| part.0)),
            [table]
        );
    }
}
