//! Seeded properties of the encoding.

use fastrand::Rng;

use super::*;
use crate::tensor::{ALIGN, Pool};
use crate::{DType, Tensor};

const LIMIT: usize = 1 << 20;

fn random_tensor(rng: &mut Rng, index: usize) -> Tensor {
    let dtype = rng.choice(DType::ALL).unwrap();
    let shape: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(..7)).collect();
    let len = shape.iter().product::<usize>() * dtype.size_bytes();
    let largest = if dtype == DType::Bool { 1 } else { 255 };
    let data: Vec<_> = (0..len).map(|_| rng.u8(..=largest)).collect();
    let mut levels = Vec::new();
    let mut end = shape.first().copied().unwrap_or(0) as i64;
    for _ in 0..if shape.is_empty() { 0 } else { rng.usize(..3) } {
        let mut level: Vec<_> = (0..rng.usize(..4))
            .map(|_| rng.i64(0..=end))
            .chain([0, end])
            .collect();
        level.sort_unstable();
        end = level.len() as i64 - 1;
        levels.insert(0, level);
    }
    let tensor = Tensor::new(&format!("tensör {index}"), dtype, &shape, data.into());
    tensor.unwrap().with_offsets(levels).unwrap()
}

fn random_frame(rng: &mut Rng) -> Frame {
    let tensors: Vec<_> = (0..rng.usize(..5))
        .map(|index| random_tensor(rng, index))
        .collect();
    let frame = Frame::new(
        Op::Push,
        [rng.u64(..), rng.u64(..), rng.u64(..), rng.u64(..)],
    );
    frame
        .text("é".repeat(rng.usize(..3)))
        .tensors(Tensors::new(tensors).unwrap())
}

fn chunks(frame: &Frame, chunk_bytes: usize) -> Vec<Vec<u8>> {
    let mut outgoing = Outgoing::new(9, frame.clone(), LIMIT).unwrap();
    std::iter::from_fn(|| {
        let mut chunk = vec![0xaa; outgoing.next_len(chunk_bytes)?];
        outgoing.fill(&mut chunk);
        Some(chunk)
    })
    .collect()
}

fn join(chunks: &[Vec<u8>]) -> Result<Vec<Frame>> {
    let (mut incoming, mut pool) = (Incoming::default(), Pool::default());
    let frames = chunks
        .iter()
        .filter_map(|chunk| incoming.accept(chunk, LIMIT, &mut pool).transpose());
    frames.map(|frame| Ok(frame?.1)).collect()
}

#[test]
fn a_frame_survives_any_chunk_size_and_arrives_aligned_and_writable_in_place() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..3000 {
        let (abandoned, frame) = (random_frame(&mut rng), random_frame(&mut rng));
        let mut sent = chunks(&abandoned, 64);
        sent.truncate(rng.usize(..sent.len()));
        sent.extend(chunks(&frame, rng.usize(56..600)));
        let mut got = join(&sent).unwrap();
        assert_eq!(got, [frame]);
        for mut tensor in got.remove(0).tensors {
            let place = tensor.data().as_ptr();
            assert!(place.addr().is_multiple_of(ALIGN));
            assert_eq!(tensor.data_mut().unwrap().as_ptr(), place);
        }
    }
}

#[test]
fn damaged_bytes_are_refused_or_give_tensors_that_keep_every_rule() {
    let mut rng = Rng::with_seed(2);
    let (mut refused, mut accepted) = (0, 0);
    for _ in 0..30_000 {
        let mut sent = chunks(&random_frame(&mut rng), rng.usize(56..2000));
        for _ in 0..rng.usize(1..4) {
            let chunk = rng.choice(&mut sent).unwrap();
            let at = rng.usize(..=chunk.len().min(250));
            match rng.u8(..8) {
                0 => chunk.truncate(at),
                1 => chunk.insert(at, rng.u8(..)),
                2 => chunk
                    .iter_mut()
                    .skip(at)
                    .take(8)
                    .for_each(|byte| *byte = 0xff),
                _ => chunk
                    .iter_mut()
                    .skip(at)
                    .take(1)
                    .for_each(|byte| *byte ^= 1 << rng.u8(..8)),
            }
        }
        let Ok(frames) = join(&sent) else {
            refused += 1;
            continue;
        };
        for tensor in frames.iter().flat_map(|frame| frame.tensors.iter()) {
            accepted += 1;
            let values: usize = tensor.shape().iter().product();
            assert_eq!(tensor.data().len(), values * tensor.dtype().size_bytes());
            assert_eq!(
                tensor.values::<bool>().is_ok(),
                tensor.dtype() == DType::Bool
            );
            let mut end = tensor.shape().first().map(|&rows| rows as i64);
            for level in tensor.offsets().iter().rev() {
                assert!(level[0] == 0 && level.is_sorted() && level.last() == end.as_ref());
                end = Some(level.len() as i64 - 1);
            }
        }
    }
    assert!(
        refused > 5000 && accepted > 5000,
        "{refused} and {accepted}"
    );
}

#[test]
fn a_header_that_claims_too_much_is_refused_before_memory_is_taken() {
    let mut sent = chunks(&Frame::done(), 64);
    sent[0][16..24].copy_from_slice(&(LIMIT as u64 + 1).to_le_bytes());
    assert_eq!(join(&sent).unwrap_err().kind(), ErrorKind::TooLarge);
}
