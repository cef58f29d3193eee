//! What the readers accept, and what they say about the rest.

use sparsewire_examples::ctr::read::{self, Format};
use sparsewire_examples::ctr::{Feature, Samples, Share};

use crate::files::{kaggle, libsvm, native};

fn samples(text: &str) -> Samples {
    read::stream(text.as_bytes(), "data", Share::ALL).unwrap().0
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn libsvm_gives_its_indices_and_values() {
    let text = "# about\n1.0 qid:4 9:2.5e-1\t0:1 5:0 # why\n0\n";
    let (samples, format) = read::stream(text.as_bytes(), "data", Share::ALL).unwrap();
    let features = [
        Feature { key: 0, value: 1.0 },
        Feature {
            key: 9,
            value: 0.25,
        },
    ];
    assert_eq!(
        [samples.get(0), samples.get(1)],
        [(true, &features[..]), (false, &[])]
    );
    assert_eq!((samples.len(), format), (2, Format::Libsvm));
}

#[test]
fn criteo_gives_one_key_a_field_in_both_forms() {
    let (read, format) = read::stream(native(50).as_bytes(), "data", Share::ALL).unwrap();
    assert_eq!((&read, format), (&samples(&kaggle(50)), Format::Criteo));
    assert_eq!(read.labels()[..4], [true, false, false, true]);
    assert!(
        read.get(0)
            .1
            .iter()
            .map(|feature| feature.key >> 40)
            .eq(1..=39)
    );
    let key = |sample: usize, field: usize| read.get(sample).1[field].key & ((1 << 40) - 1);
    assert_eq!([key(0, 13), key(1, 13)], [0x0a1b_2c31, 0x0a1b_2c30]);
    // The first integer is the sample's number: ln(n)^2 rounds down to 1 for 3, and to 14 for 43 to 48.
    assert_eq!(
        [0, 2, 3, 42, 43, 48, 49].map(|n| key(n, 0)),
        [0, 2, 3, 15, 16, 16, 17]
    );
    assert!(
        key(0, 1) != key(0, 0) && key(0, 2) != key(0, 0),
        "empty, -1 and 0 differ"
    );
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    for clean in [libsvm(6), native(6), kaggle(6)] {
        for variant in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            format!("Clicks of the week\n\n{clean}"),
            format!("\n \n{}", clean.replace('\n', "\n\r\n")),
            clean.trim_end_matches('\n').to_owned(),
            clean.to_uppercase(),
            clean.to_lowercase(),
        ] {
            assert_eq!(samples(&variant), samples(&clean), "{variant:?}");
        }
    }
}

#[test]
fn native_lines_may_have_lost_their_trailing_tabs_but_not_half_a_field() {
    let trimmed = native(6).replace("\t\n", "\n");
    assert_eq!(samples(&trimmed), samples(&native(6)));
    let cut = &trimmed.as_bytes()[..trimmed.len() - 4];
    let error = read::stream(cut, "data", Share::ALL).unwrap_err();
    assert_eq!(
        error.to_string(),
        "data:6: expected 40 fields, but found 39"
    );
}

#[test]
fn labels_may_be_zero_and_one_or_signed() {
    assert_eq!(
        samples(&libsvm(6).replace("-1", "0").replace("+1", "1")),
        samples(&libsvm(6))
    );
    let signed = each_line(&native(6), |line| match line.strip_prefix('0') {
        Some(rest) => format!("-1{rest}"),
        None => format!("+{line}"),
    });
    assert_eq!(samples(&signed), samples(&native(6)));
}

#[test]
fn what_spreadsheets_do_to_criteo_changes_nothing() {
    let clean = kaggle(6);
    for variant in [
        clean.replace(',', ";"),
        clean.replace(',', ", "),
        clean.replace(",7,", ",7.0,").replace(",0a1b", ",a1b"),
        format!("{clean},,,,\n"),
        each_line(&clean, |line| {
            format!("\"{}\",\"a, note\"", line.replace(',', "\",\""))
        }),
        each_line(&clean, |line| {
            line.rsplit(',').collect::<Vec<_>>().join(",")
        }),
        each_line(&clean, |line| line.split_once(',').unwrap().1.to_owned()),
    ] {
        assert_eq!(samples(&variant), samples(&clean), "{variant}");
    }
    assert_eq!(samples(&clean.repeat(2)), samples(&native(6).repeat(2)));
}

#[test]
fn a_share_counts_samples_and_not_lines() {
    let text = kaggle(5).replace('\n', "\n\n");
    let (odd, _) = read::stream(
        text.as_bytes(),
        "data",
        Share {
            rank: 1,
            workers: 2,
        },
    )
    .unwrap();
    let all = samples(&text);
    assert_eq!(
        (odd.len(), odd.get(0), odd.get(1)),
        (2, all.get(1), all.get(3))
    );
}

#[test]
fn a_bad_line_is_an_error_with_file_line_and_cause() {
    let utf16 = libsvm(1)
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let cases: [(Vec<u8>, &str); 19] = [
        (
            "1 1:1\n\n2 1:1".into(),
            "data:3: the label must be 0 or 1, or -1 or +1, not `2`",
        ),
        ("3:1 4:1".into(), "data:1: the label must be"),
        ("0 1:1\n-1 1:1".into(), "data:2: label -1 after label 0"),
        (
            "1 1:1 7".into(),
            "data:1: `7` is not of the form index:value",
        ),
        ("1 -3:1".into(), "data:1: the index in `-3:1`"),
        (
            "1 3:nan".into(),
            "data:1: the value in `3:nan` is not a finite",
        ),
        ("1 3:1 4:1 3:1".into(), "data:1: index 3 appears twice"),
        (
            "1 3:1\r\r\n0 4:1\r2 4:1".into(),
            "data:4: the label must be",
        ),
        (
            "hello world".into(),
            "data:1: `hello world` is neither LIBSVM",
        ),
        (
            format!("#N/A{}", &native(1)[1..]).into(),
            "data:1: the label must be",
        ),
        ("a,b,c".into(), "data:1: expected 40 fields"),
        (
            (native(2) + "1\t5").into(),
            "data:3: expected 40 fields, but found 2",
        ),
        (
            kaggle(1).replace("Label,", "").into(),
            "data:1: the header has no column `Label`",
        ),
        (
            kaggle(1).replace(",-1,", ",1.5,").into(),
            "data:2: I3 must be empty or a whole number",
        ),
        (
            kaggle(1).replace("0a1b2c31", "1.2E+07").into(),
            "data:2: C1 is `1.2E+07`, a category that a spreadsheet has rounded",
        ),
        (kaggle(0).into(), "data has no samples"),
        (b"1 1:1\n0 \xe9:1".into(), "data:2: the line is not UTF-8"),
        (b"\xfd7zXZ\0".into(), "data is compressed with xz or zstd"),
        (utf16, "data:1: the line is not UTF-8"),
    ];
    for (bytes, want) in cases {
        // A worker also checks the lines of the others.
        let error = read::stream(
            &bytes[..],
            "data",
            Share {
                rank: 5,
                workers: 9,
            },
        )
        .unwrap_err();
        assert!(error.to_string().starts_with(want), "{error}");
    }
}

#[test]
fn an_endless_line_is_refused() {
    let endless = std::io::BufReader::new(std::io::repeat(b'1'));
    let error = read::stream(endless, "data", Share::ALL).unwrap_err();
    assert_eq!(error.to_string(), "data:1: the line is longer than 64 MiB");
}

#[test]
fn damaged_files_are_read_or_refused_without_a_panic() {
    let mut rng = fastrand::Rng::with_seed(2);
    for clean in [libsvm(3), native(3), kaggle(3)] {
        for _ in 0..1000 {
            let mut bytes = clean.clone().into_bytes();
            for _ in 0..3 {
                let place = rng.usize(..bytes.len());
                bytes[place] = *rng.choice(b"\0\t\n\r \"#,-.09:;e\xc3\xff").unwrap();
            }
            match read::stream(&bytes[..], "data", Share::ALL) {
                Ok((samples, _)) => assert!(!samples.is_empty()),
                Err(error) => assert!(error.to_string().starts_with("data"), "{error}"),
            }
        }
    }
}
