//! The convertor against a naive model: a list of the offset of every byte.

use std::io::{IoSlice, IoSliceMut};

use byway_btl::{Convertor, LayoutError, Nested, Source, Strided, Target};
use proptest::prelude::*;

fn offsets(block: usize, levels: &[(usize, usize)]) -> Vec<usize> {
    levels.iter().fold((0..block).collect(), |inner: Vec<usize>, &(count, stride)| {
        (0..count).flat_map(|i| inner.iter().map(move |offset| offset + i * stride)).collect()
    })
}

/// A block, and levels that each step over the one below, sometimes with no gap.
fn layouts() -> impl Strategy<Value = (usize, Vec<(usize, usize)>)> {
    let block = prop_oneof![prop::sample::select(vec![1, 2, 4, 8, 16, 32, 64]), 0..70_usize];
    (block, prop::collection::vec((0..12_usize, 0..3_usize), 0..=3)).prop_map(|(block, levels)| {
        let mut span = block;
        let levels = levels.into_iter().map(|(count, gap)| {
            let stride = span + gap * 3;
            span = stride * count.max(1);
            (count, stride)
        });
        (block, levels.collect())
    })
}

/// A nested layout, and the offset of each of its bytes.
fn nests() -> impl Strategy<Value = (Nested, Vec<isize>)> {
    let blocks =
        (0..20_isize).prop_map(|len| (Nested::block(len as usize), Vec::from_iter(0..len)));
    blocks.prop_recursive(4, 12, 3, |inner| {
        let repeated = (inner.clone(), 0..7_isize, -20..40_isize);
        let repeated = repeated.prop_map(|((layout, model), count, stride)| {
            let model = (0..count).flat_map(|i| model.iter().map(move |at| at + i * stride));
            (layout.repeated(count as usize, stride).unwrap(), model.collect())
        });
        let joined = prop::collection::vec((inner, -20..20_isize), 0..4).prop_map(|parts| {
            let model =
                parts.iter().flat_map(|((_, model), by)| model.iter().map(move |at| at + by));
            let layouts = parts.iter().map(|((layout, _), by)| layout.clone().shifted(*by));
            (Nested::joined(layouts).unwrap(), model.collect())
        });
        prop_oneof![repeated, joined]
    })
}

fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8 + 1).collect()
}

/// Copies `from` to `to` in pieces, last piece first.
fn copy_backwards(mut from: Convertor, mut to: Convertor, piece: usize) {
    for offset in (0..from.remaining()).step_by(piece).rev() {
        let mut packed = vec![0; piece];
        // SAFETY: the callers keep both sides and their descriptions alive, and apart.
        unsafe {
            let len = Source::from_convertor(from.slice(offset, piece)).pack(&mut packed);
            to.slice(offset, len).unpack(&packed[..len]);
        }
    }
}

proptest! {
    #[test]
    fn strided_layouts_pack_and_unpack_from_any_offset(
        (block, mut levels) in layouts(), piece in 1..300_usize, transpose: bool,
    ) {
        if transpose {
            levels.reverse();
        }
        let (layout, model) = (Strided::of::<u8>(block, &levels).unwrap(), offsets(block, &levels));
        prop_assert_eq!(layout.len(), model.len());
        prop_assert_eq!(layout.extent(), model.iter().max().map_or(0, |last| last + 1));

        let (spread, mut packed) = (bytes(layout.extent()), vec![0_u8; layout.len()]);
        let source = Source::strided(&spread, &layout).unwrap();
        copy_backwards(source.convertor(), Target::from(&mut packed).into_convertor(), piece);
        prop_assert_eq!(&packed, &model.iter().map(|&at| spread[at]).collect::<Vec<_>>());

        let (mut unpacked, mut expected) = (vec![0_u8; spread.len()], vec![0; spread.len()]);
        let target = Target::strided(&mut unpacked, &layout).unwrap();
        copy_backwards(Source::from(&packed).convertor(), target.into_convertor(), piece);
        model.iter().for_each(|&at| expected[at] = spread[at]);
        prop_assert_eq!(unpacked, expected);
    }

    #[test]
    fn nested_layouts_pack_zip_and_list_their_blocks((layout, model) in nests(), piece in 1..300_usize) {
        let (mut spread, mut packed) = (bytes(4000), vec![0_u8; model.len()]);
        let expected = Vec::from_iter(model.iter().map(|at| spread[(2000 + at) as usize]));
        let source = Convertor::nested(spread.as_mut_ptr().wrapping_add(2000), &layout, model.len());
        copy_backwards(source, Target::from(&mut packed).into_convertor(), piece);
        prop_assert_eq!(&packed, &expected);

        packed.fill(0);
        let mut scatter: Vec<_> = packed.chunks_mut(piece).map(IoSliceMut::new).collect();
        // SAFETY: both sides and their descriptions are alive, and as long as each other.
        unsafe { Target::scatter(&mut scatter).unwrap().into_convertor().copy_from(source) };
        prop_assert_eq!(packed, expected);

        let runs = model.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len()));
        prop_assert!(layout.clone().into_blocks().eq(runs));
        if let Some((first, strided)) = layout.strided(model.len()) {
            let [block, a, a_stride, b, b_stride, c, c_stride] = strided.describe();
            let found = offsets(block, &[(a, a_stride), (b, b_stride), (c, c_stride)]);
            prop_assert!(found.into_iter().map(|at| first + at as isize).eq(model));
        }
    }

    #[test]
    fn regular_blocks_are_found_to_be_strided_however_they_were_given((block, levels) in layouts()) {
        prop_assume!(block > 0 && levels.iter().all(|level| level.0 > 0));
        let expected = Strided::of::<u8>(block, &levels).unwrap();
        let repeat = |inner: Nested, &(count, stride)| inner.repeated(count, stride as isize).unwrap();
        let starts = offsets(1, &levels).into_iter();
        let listed = Nested::joined(starts.map(|at| Nested::block(block).shifted(at as isize)));
        for layout in [levels.iter().fold(Nested::block(block), repeat), listed.unwrap()] {
            prop_assert_eq!(layout.strided(expected.len()), Some((0, expected)));
        }
    }

    #[test]
    fn iovecs_copy_between_different_cuts(
        lengths in prop::collection::vec(0..40_usize, 0..12), cut in 1..50_usize, piece in 1..90_usize,
    ) {
        let parts: Vec<Vec<u8>> = lengths.into_iter().map(bytes).collect();
        let mut whole = vec![0; parts.concat().len()];
        let gather: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut scatter: Vec<_> = whole.chunks_mut(cut).map(IoSliceMut::new).collect();
        let (from, to) = (Source::gather(&gather).unwrap(), Target::scatter(&mut scatter).unwrap());
        copy_backwards(from.convertor(), to.into_convertor(), piece);
        prop_assert_eq!(whole, parts.concat());
    }
}

#[test]
fn impossible_layouts_are_refused_with_the_cause() {
    assert_eq!(Strided::of::<u8>(1, &[(2, 2); 4]), Err(LayoutError::TooDeep(4)));
    assert_eq!(Strided::of::<u64>(usize::MAX / 4, &[]), Err(LayoutError::Overflow));
    assert_eq!(Strided::of::<u8>(1, &[(3, usize::MAX / 2)]), Err(LayoutError::Overflow));
    assert_eq!(Strided::of::<u8>(8, &[(usize::MAX / 2, 0)]), Err(LayoutError::Overflow));

    let mut data = [0_u32; 10];
    let long = Strided::of::<u32>(1, &[(2, 10)]).unwrap();
    let past_end = LayoutError::PastEnd { extent: 44, len: 40 };
    assert_eq!(Source::strided(&data, &long).unwrap_err(), past_end);
    assert_eq!(Target::strided(&mut data, &long).unwrap_err(), past_end);

    let overlapping = Strided::of::<u32>(3, &[(2, 2)]).unwrap();
    assert_eq!(Source::strided(&data, &overlapping).unwrap().len(), 24);
    assert_eq!(Target::strided(&mut data, &overlapping).unwrap_err(), LayoutError::Overlap);
}
