//! Small data sets in each format, in which one feature gives the label away.

/// `count` LIBSVM lines.
pub fn libsvm(count: usize) -> String {
    let line = |n: usize| {
        let (label, telling) = if n.is_multiple_of(3) {
            ("+1", 1)
        } else {
            ("-1", 2)
        };
        format!(
            "{label} {telling}:1 {}:0.5 {}:1200\n",
            10 + n % 7,
            20 + n % 5
        )
    };
    (0..count).map(line).collect()
}

/// `count` lines in Criteo's own form.
pub fn native(count: usize) -> String {
    let line = |n: usize| {
        let label = usize::from(n.is_multiple_of(3));
        let integers = format!("{}\t\t-1{}", n % 50, "\t7".repeat(10));
        format!(
            "{label}\t{integers}\t0a1b2c3{label}{}\t\n",
            "\t68fd1e64".repeat(24)
        )
    };
    (0..count).map(line).collect()
}

/// The samples of [`native`] in Kaggle's form.
pub fn kaggle(count: usize) -> String {
    let mut text = String::from("Id,Label");
    text.extend(
        (1..=13)
            .map(|n| format!(",I{n}"))
            .chain((1..=26).map(|n| format!(",C{n}"))),
    );
    for (id, line) in (1000..).zip(native(count).lines()) {
        text += &format!("\n{id},{}", line.replace('\t', ","));
    }
    text + "\n"
}
