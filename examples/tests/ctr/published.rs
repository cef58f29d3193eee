//! Files as they are published and passed on: compressed, under titles, and with words.

use std::collections::{HashMap, HashSet};
use std::io::Write;

use niffler::{Format as Compression, Level};
use sparsewire_examples::ctr::{Samples, Share, read};

use crate::files::{kaggle, libsvm, native};

fn samples(bytes: impl AsRef<[u8]>) -> Samples {
    read::stream(bytes.as_ref(), "data", Share::ALL).unwrap().0
}

fn error(bytes: impl AsRef<[u8]>) -> String {
    let result = read::stream(bytes.as_ref(), "data", Share::ALL);
    result.unwrap_err().to_string()
}

fn packed(text: &str, compression: Compression) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = niffler::get_writer(Box::new(&mut bytes), compression, Level::One).unwrap();
    writer.write_all(text.as_bytes()).unwrap();
    drop(writer);
    bytes
}

#[test]
fn gzip_and_bzip2_give_the_clean_result_in_one_member_or_several() {
    for clean in [libsvm(50), native(50), kaggle(50)] {
        for compression in [Compression::Gzip, Compression::Bzip] {
            assert_eq!(samples(packed(&clean, compression)), samples(&clean));
            // Parallel compressors end a member anywhere in a line.
            let (head, tail) = clean.split_at(clean.len() / 2 + 3);
            let members = [head, "", tail].map(|text| packed(text, compression));
            assert_eq!(samples(members.concat()), samples(&clean));
        }
    }
}

#[test]
fn an_archive_that_is_cut_anywhere_is_refused_as_such() {
    for compression in [Compression::Gzip, Compression::Bzip] {
        let member = packed(&libsvm(20), compression);
        let whole = member.repeat(2);
        for len in (5..whole.len()).filter(|&len| len != member.len()) {
            let error = error(&whole[..len]);
            assert!(error.contains("cut short or damaged"), "{len}: {error}");
        }
    }
}

#[test]
fn a_tar_file_is_not_taken_for_a_title() {
    let tar = format!("train.txt{}\n{}", "\0".repeat(503), kaggle(3));
    assert!(error(packed(&tar, Compression::Gzip)).ends_with("unpack it if it is tar or zip"));
}

#[test]
fn a_spreadsheets_unicode_text_gives_the_clean_result() {
    let text = format!("\u{feff}{}", kaggle(6).replace(',', "\t"));
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(to_bytes).collect();
        assert_eq!(samples(bytes), samples(kaggle(6)));
    }
}

#[test]
fn any_title_may_stand_above_a_header() {
    let padded = format!("# Clicks,2024{}", ",".repeat(39));
    for title in [
        "Clicks",
        "2024",
        "Exported 12:30, label: click",
        "\"Clicks, by day\"\r\rLabel,what was clicked",
        "sep=,",
        "\u{feff}\"sep=,\"\nClicks",
        &padded,
        &padded[2..],
    ] {
        let titled = format!("{title}\n{}", kaggle(6));
        assert_eq!(samples(titled), samples(kaggle(6)), "{title}");
    }
    for separator in [";", "\t", ":"] {
        let declared = format!("sep=,\n{}", kaggle(6)).replace(',', separator);
        assert_eq!(samples(declared), samples(kaggle(6)), "{separator}");
    }
}

#[test]
fn a_damaged_first_sample_is_not_taken_for_a_title() {
    for clean in [
        libsvm(3),
        native(3),
        native(3).replace("68fd1e64", "dark red"),
    ] {
        let (first, rest) = clean.split_once('\n').unwrap();
        let mut damaged = vec![format!("yes {}", &first[2..]), format!("x{first}")];
        // Its start is lost, as after `split -b`, as long as more than one field is left.
        damaged.extend((3..first.len() - 10).map(|cut| first[cut..].to_owned()));
        for line in damaged {
            // A cut can leave a valid sample, which must then be there.
            match read::stream(format!("{line}\n{rest}").as_bytes(), "data", Share::ALL) {
                Ok((samples, _)) => assert_eq!(samples.len(), 3, "{line:?}"),
                Err(error) => assert!(error.to_string().starts_with("data:1: "), "{error}"),
            }
        }
    }
    for line in ["1\t5\t0", "68fd1e64", "Clicks"] {
        let error = error(format!("{line}\n{}", native(3)));
        assert!(error.starts_with("data:1: "), "{error}");
        assert!(error.ends_with("If the line is a title, start it with #"));
    }
    let below_header = kaggle(3).replacen("\n", "\nnot a row\n", 1);
    assert_eq!(
        error(below_header),
        "data:2: expected 41 fields, but found 1"
    );
}

#[test]
fn words_tell_categories_apart_as_numbers_do() {
    let clean = kaggle(6);
    let worded = clean
        .replace("0a1b2c30", "New York")
        .replace("0a1b2c31", "\"Zürich, 12:30\"")
        .replace("68fd1e64", "c1");
    let (clean, worded) = (samples(clean), samples(worded));
    assert_eq!(clean.labels(), worded.labels());
    let mut renamed = HashMap::new();
    for sample in 0..clean.len() {
        for (old, new) in clean.get(sample).1.iter().zip(worded.get(sample).1) {
            assert_eq!(old.key >> 40, new.key >> 40);
            assert_eq!(*renamed.entry(old.key).or_insert(new.key), new.key);
        }
    }
    assert_eq!(
        renamed.values().collect::<HashSet<_>>().len(),
        renamed.len()
    );
}

#[test]
fn a_mark_for_a_missing_value_is_an_empty_field() {
    for gap in ["NA", "#N/A", "nan", "NULL", "\\N"] {
        let marked = native(6)
            .replace("\t\t", &format!("\t{gap}\t"))
            .replace("\t\n", &format!("\t{gap}\n"));
        assert_eq!(samples(marked), samples(native(6)), "{gap}");
    }
}

#[test]
fn words_are_the_same_in_both_unicode_forms_and_on_ragged_lines() {
    let clean = native(6).replace("68fd1e64", "caf\u{e9}");
    for variant in [
        clean.replace('\u{e9}', "e\u{301}"),
        clean.replace("\t\n", "\n").replace('\t', ";"),
        clean.replace('\n', "\t\n"),
    ] {
        assert_eq!(samples(&variant), samples(&clean), "{variant}");
    }
    let short = native(6).replace("68fd1e64\t\n", "\t\n");
    assert_eq!(samples(short.replace("\t\n", "\n")), samples(&short));
    let broken = clean.replacen("caf", "\"two\nlines", 1);
    assert!(error(broken).starts_with("data:1: a quote is not closed"));
}
