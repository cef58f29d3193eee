//! What makes a tensor and a message valid.

use sparsewire_pipeline::{Bytes, DType, ErrorKind::*, Tensor, Tensors};

use crate::support::assert_fails;

fn five_rows(levels: &[&[i64]]) -> sparsewire_pipeline::Result<Tensor> {
    Tensor::from_slice("x", &[5, 2], &[0.0f32; 10])?
        .with_offsets(levels.iter().map(|level| level.to_vec()).collect())
}

#[test]
fn offsets_may_nest_and_hold_empty_sequences() {
    assert_eq!(
        five_rows(&[&[0, 0, 5, 5]]).unwrap().offsets(),
        [[0, 0, 5, 5]]
    );
    assert_eq!(
        five_rows(&[&[0, 2], &[0, 1, 3], &[0, 2, 2, 5]])
            .unwrap()
            .offsets()
            .len(),
        3
    );
}

#[test]
fn bad_offsets_are_refused_with_the_cause() {
    let cases: [(&[&[i64]], &str); 7] = [
        (&[&[]], "level 0 of its offsets is empty"),
        (&[&[0, 1], &[]], "level 1 of its offsets is empty"),
        (&[&[1, 5]], "starts at 1"),
        (&[&[0, 4, 3, 5]], "decreases from 4 to 3 at index 2"),
        (&[&[0, -1, 5]], "decreases from 0 to -1"),
        (&[&[0, 4]], "ends at 4, not at 5, the number of rows"),
        (
            &[&[0, 3], &[0, 2, 5]],
            "ends at 3, not at 2, the number of sequences",
        ),
    ];
    for (levels, cause) in cases {
        assert_fails(five_rows(levels), Invalid, cause);
    }
    let scalar = Tensor::from_slice("x", &[], &[1u8]).unwrap();
    assert_fails(scalar.with_offsets(vec![vec![0, 1]]), Invalid, "scalar");
}

#[test]
fn bad_shapes_types_and_names_are_refused_with_the_cause() {
    let new = |name, dtype, shape: &[usize], data: &'static [u8]| {
        Tensor::new(name, dtype, shape, data.into())
    };
    assert_fails(
        new("x", DType::Bf16, &[3], &[0; 4]),
        Invalid,
        "needs 6 bytes, not 4",
    );
    assert_fails(
        new("x", DType::U8, &[0, usize::MAX], &[]),
        Invalid,
        "too large",
    );
    assert_fails(new("x", DType::U8, &[1; 33], &[0]), Invalid, "over 32");
    assert_fails(new("x", DType::Bool, &[1], &[2]), Invalid, "0 or 1");
    assert_fails(new("", DType::U8, &[], &[0]), Invalid, "name");
    assert_fails("u16".parse::<DType>(), Invalid, "f32, f64");
    let x = new("x", DType::U8, &[], &[0]).unwrap();
    assert_fails(x.values::<f32>(), Invalid, "holds u8, not f32");
    for count in [2, 100] {
        assert_fails(
            Tensors::new(vec![x.clone(); count]),
            Invalid,
            "two tensors are named \"x\"",
        );
    }
    assert_fails(Tensors::new([x]).unwrap().get("y"), NotFound, "[\"x\"]");
}

#[test]
fn bytes_are_shared_unless_misaligned_or_written() {
    let bytes = Tensor::from_slice("x", &[3], &[1i32, 2, 3])
        .unwrap()
        .into_bytes();
    let whole = Tensor::new("x", DType::I32, &[3], bytes.clone()).unwrap();
    assert_eq!(whole.data().as_ptr(), bytes.as_ptr());
    let shifted = Tensor::new("x", DType::I32, &[1], bytes.slice(3..7)).unwrap();
    assert_eq!(shifted.values::<i32>().unwrap(), [2 << 8]);
    let mut copy = whole.clone();
    copy.data_mut().unwrap()[0] = 9;
    assert_eq!((copy.data()[0], whole.data()[0]), (9, 1));
    assert_eq!(
        Tensor::new("x", DType::F64, &[0], Bytes::new())
            .unwrap()
            .values::<f64>()
            .unwrap(),
        [0.0; 0]
    );
}
