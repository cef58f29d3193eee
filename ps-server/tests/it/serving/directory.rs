//! Followers of a checkpoint directory.

use sparsewire::CheckpointOptions;

use super::*;
use crate::churn::Churn;

#[test]
fn it_switches_to_each_new_checkpoint_and_keeps_the_last_good_one() {
    let disk = tempfile::tempdir().unwrap();
    let (saving, served) = (disk.path().join("saving"), disk.path().join("served"));
    std::fs::create_dir(&served).unwrap();
    let args = ["--workers=1", "--checkpoint-dir", saving.to_str().unwrap()];
    let source = Cluster::with_args("shm", 2, &args);
    let mut churn = Churn::start(source.worker(0), 6);
    let follower = follower_of("shm", served.to_str().unwrap(), &[]);
    let client = follower.client();
    assert!(client.list_tables().unwrap().is_empty() && progress(&client).lag_ms.is_none());
    let loaded = || client.loaded_checkpoint().unwrap().unwrap().name;

    // The order is that of saving, not of names.
    for (name, base) in [("z", "z"), ("m", "z"), ("m", "m")] {
        churn.change(30);
        let options = CheckpointOptions::default().base(base);
        churn.client.save_with(name, options).unwrap();
        _ = std::fs::remove_dir_all(served.join(name));
        copy(&saving.join(name), &served.join(name), |_| {});
        assert_catches_up(&client, &churn.client);
        assert_eq!(loaded(), name);
    }

    let good = contents(&client, false);
    churn.change(30);
    churn.client.save("damaged").unwrap();
    copy(&saving.join("damaged"), &served.join("damaged"), |bytes| {
        bytes.truncate(20)
    });
    eventually(|| {
        progress(&client)
            .error
            .is_some_and(|it| it.contains("\"damaged\""))
    });
    assert!(loaded() == "m" && contents(&client, false) == good);
    let late = follower_of("shm", served.to_str().unwrap(), &[]);
    assert!(contents(&late.client(), false) == good);

    churn.client.save("a").unwrap();
    copy(&saving.join("a"), &served.join("a"), |_| {});
    assert_catches_up(&client, &churn.client);
    assert!(loaded() == "a" && progress(&client).error.is_none());

    // A bad replacement of the served one is no reason to go back to an older one.
    churn.client.save("a").unwrap();
    copy(&saving.join("a"), &served.join("new"), |bytes| {
        bytes.truncate(20)
    });
    std::fs::remove_dir_all(served.join("a")).unwrap();
    eventually(|| progress(&client).error.is_some() && progress(&client).lag_ms > Some(1200));
    assert_eq!(loaded(), "a");
}

/// Copies a checkpoint so that it appears at once, with `change` done to its parts.
fn copy(from: &std::path::Path, to: &std::path::Path, change: impl Fn(&mut Vec<u8>)) {
    let staging = tempfile::tempdir_in(from.parent().unwrap().parent().unwrap())
        .unwrap()
        .keep();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(entry.path()).unwrap();
        if entry.file_name() != "manifest.json" {
            change(&mut bytes);
        }
        std::fs::write(staging.join(entry.file_name()), bytes).unwrap();
    }
    std::fs::rename(staging, to).unwrap();
}
